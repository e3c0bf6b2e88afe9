"""A compiled tape: runs of native kernels, with torch's own steps between them."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from learner.recording.compiler.arena import place_scratch
from learner.recording.compiler.expressions import UnsupportedError
from learner.recording.compiler.fusion import Kernel, TorchStep, fuse
from learner.recording.compiler.ir import Function
from learner.recording.compiler.jit import Jit, jit_for
from learner.recording.compiler.loops import generate_loops
from learner.recording.compiler.lowering import Lowering
from learner.recording.compiler.products import generate_product
from learner.recording.compiler.statements import Statement
from learner.recording.compiler.targets import Target
from learner.recording.operations import Operation, address, addresses, tensors
from learner.recording.torch_calls import in_sequence, repeat_in_torch

# Calls each kernel of a list of [code, table length, table...] that ends in a null pointer.
_RUNNER = """
define zeroext i1 @kernel(ptr %first) nounwind {
entry:
  br label %next
next:
  %call = phi ptr [%first, %entry], [%following, %next]
  %earlier = phi i1 [false, %entry], [%faulted, %next]
  %code = load ptr, ptr %call
  %length.at = getelementptr i64, ptr %call, i64 1
  %length = load i64, ptr %length.at
  %table = getelementptr i64, ptr %call, i64 2
  %fault = call i1 %code(ptr %table)
  %faulted = or i1 %earlier, %fault
  %following = getelementptr i64, ptr %table, i64 %length
  %more = load ptr, ptr %following
  %goes.on = icmp ne ptr %more, null
  br i1 %goes.on, label %next, label %done
done:
  ret i1 %faulted
}
"""


class NativeRun:
    """Kernels that run one after another in a single call, without the GIL."""

    def __init__(self, functions: Sequence[Function], jit: Jit, memory: object) -> None:
        words = []
        for function in functions:
            addresses = [view.address for view in function.arguments]
            words += [jit.load(function.text()), len(addresses), *addresses]
        self._calls = np.array([*words, 0], np.uint64)
        self._first = ctypes.c_void_p(self._calls.ctypes.data)
        self._run = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)(jit.load(_RUNNER))
        self._memory = memory  # The code has only its addresses.

    def __call__(self) -> None:
        if self._run(self._first):
            raise IndexError("an index was out of range, or an integer was divided by 0")


def compile_steps(
    operations: Sequence[Operation], results: Sequence[Tensor], target: Target
) -> list[Callable[[], Any]]:
    """What to call, in order, to repeat the operations. Of the tensors that they made, only
    `results` are then sure to be refreshed."""
    plan, memory = plan_kernels(operations, results)
    steps = [generate(step, target) if isinstance(step, Kernel) else step for step in plan]
    arguments = [step.arguments for step in steps if isinstance(step, Function)]
    arena = place_scratch(
        [[v.buffer for v in views if v.buffer and v.buffer.is_scratch] for views in arguments]
    )
    calls: list[Callable[[], Any]] = []
    for is_native, run in groupby(steps, lambda step: isinstance(step, Function)):
        same: list[Any] = list(run)
        if is_native:
            calls.append(NativeRun(same, jit_for(target), (memory, arena)))
        else:
            calls.append(in_sequence([repeat_in_torch(step.operation) for step in same]))
    return calls


def generate(kernel: Kernel, target: Target) -> Function:
    return (generate_product if kernel.statements[0].factors else generate_loops)(kernel, target)


def plan_kernels(
    operations: Sequence[Operation], results: Sequence[Tensor]
) -> tuple[list[Kernel | TorchStep], list[Tensor]]:
    """The fused kernels and torch's steps in running order, and the tensors that they use."""
    lowering = Lowering()
    steps: list[Statement | TorchStep] = []
    made: set[int] = set()
    visible = list(results)
    for operation in operations:
        inputs = operation.inputs
        visible += [tensor for tensor in inputs if address(tensor) not in made]
        made |= addresses(operation.outputs) - addresses(inputs)
        if not operation.computes:
            continue
        try:
            steps += lowering.lower(operation)
        except UnsupportedError:
            visible += tensors((inputs, operation.outputs))
            reads, writes = ([*map(lowering.view, each)] for each in (inputs, operation.written))
            steps.append(TorchStep(operation, reads, writes))
    for tensor in visible:
        lowering.buffer(tensor).is_scratch = False
    return fuse(steps), visible
