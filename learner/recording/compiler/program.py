"""A compiled tape: runs of native kernels, with torch's own steps between them."""

import ctypes
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from repertory.learner.recording.compiler.fusion import Kernel
from repertory.learner.recording.compiler.ir import Division, Function
from repertory.learner.recording.compiler.jit import Jit, jit_for
from repertory.learner.recording.compiler.listing import TimedSteps, describe, wanted_listing
from repertory.learner.recording.compiler.loops import generate_loops
from repertory.learner.recording.compiler.planning import plan_kernels
from repertory.learner.recording.compiler.products import generate_product
from repertory.learner.recording.compiler.runner import RUNNER
from repertory.learner.recording.compiler.signature import kernel_signature, tape_signature
from repertory.learner.recording.compiler.targets import Target
from repertory.learner.recording.compiler.team import current_team
from repertory.learner.recording.compiler.views import View, aligned_zeros, place_scratch
from repertory.learner.recording.operations import (
    Operation,
    address,
    in_sequence,
    repeat_in_torch,
    tensors,
)

MAX_REMEMBERED_PROGRAMS = 256
_RUN = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p)


class KernelCall(NamedTuple):
    """A kernel's machine code, how it can be divided, and each argument's storage
    number and offset in bytes."""

    code_address: int
    division: Division
    arguments: list[tuple[int, int]]


class Program(NamedTuple):
    """A compiled tape that suits any memory. A step that is a number is the place on the tape of
    an operation that torch runs. Scratch is one more storage, after those of the tape."""

    steps: list[KernelCall | int]
    scratch_bytes: int


# Actors in one process, and runs one after another, record the same tapes on other memory.
_programs: dict[tuple[bytes, Target], Program] = {}
# The tapes of one learner have most of their kernels in common. For each: its code's address,
# its division, and each argument as a number from its signature, or else as scratch of its own.
_kernels: dict[tuple[bytes, Target], tuple[int, Division, list[int | View]]] = {}


class NativeRun:
    """Kernels that run one after another in a single call, without the GIL."""

    def __init__(
        self, kernels: Sequence[KernelCall], storages: Sequence[int], jit: Jit, memory: object
    ) -> None:
        words = []
        for code_address, division, arguments in kernels:
            table = [storages[number] + offset for number, offset in arguments]
            words += [code_address, *division, len(table), *table]
        self._calls = np.array([*words, 0], np.uint64)
        self._first = ctypes.c_void_p(self._calls.ctypes.data)
        self._run = _RUN(jit.load(RUNNER))
        self._jit, self._most_parts = jit, max(kernel.division.most_parts for kernel in kernels)
        self._memory = memory  # The code has only its addresses.

    def __call__(self) -> None:
        if team := current_team.get() if self._most_parts > 1 else None:
            team.call_helpers(self._jit, self._most_parts)
        if self._run(self._first, team and team.board):
            raise IndexError("an index was out of range, or an integer was divided by 0")


def compile_steps(
    operations: Sequence[Operation], results: Sequence[Tensor], target: Target
) -> list[Callable[[], Any]]:
    """What to call, in order, to repeat the operations. Of the tensors that they made, only
    `results` are then sure to be refreshed."""
    digest, storages = tape_signature(operations, results)
    if (program := _programs.get((digest, target))) is None:
        if len(_programs) >= MAX_REMEMBERED_PROGRAMS:
            _programs.clear()
        program = _programs[digest, target] = _compile(operations, results, storages, target)
    scratch = aligned_zeros(program.scratch_bytes)
    storages.append(scratch.ctypes.data)
    kernels = [step for step in program.steps if isinstance(step, KernelCall)]
    used = {storages[number] for kernel in kernels for number, _ in kernel.arguments}
    on_tape = tensors([operations, results])
    memory = scratch, [tensor for tensor in on_tape if address(tensor) in used]

    def call(steps: list[Any]) -> Callable[[], Any]:
        if isinstance(steps[0], KernelCall):
            return NativeRun(steps, storages, jit_for(target), memory)
        return in_sequence([repeat_in_torch(operations[place]) for place in steps])

    if listing := wanted_listing():
        sources = describe(plan := plan_kernels(operations, results))
        for place, step in enumerate(plan):
            if listing == "llvm" and isinstance(step, Kernel):
                sources[place] += "\n" + generate(step, target).text()
        return [TimedSteps([call([step]) for step in program.steps], sources)]
    return [call(list(run)) for _, run in groupby(program.steps, type)]


def _compile(
    operations: Sequence[Operation], results: Sequence[Tensor], storages: list[int], target: Target
) -> Program:
    plan = plan_kernels(operations, results)
    loaded = {id(step): _load(step, target) for step in plan if isinstance(step, Kernel)}
    arguments = [views for *_, views in loaded.values()]
    scratch_starts, scratch_bytes = place_scratch(
        [[v.buffer for v in views if v.buffer and v.buffer.is_scratch] for views in arguments]
    )
    numbers = {start: number for number, start in enumerate(storages)}
    places = {id(operation): place for place, operation in enumerate(operations)}

    def locate(view: View) -> tuple[int, int]:
        assert view.buffer
        offset = view.offset * view.dtype.itemsize
        if view.buffer.is_scratch:
            return len(storages), scratch_starts[view.buffer] + offset
        return numbers[view.buffer.address], offset

    def call(code_address: int, division: Division, views: list[View]) -> KernelCall:
        return KernelCall(code_address, division, [*map(locate, views)])

    steps = [
        call(*loaded[id(s)]) if isinstance(s, Kernel) else places[id(s.operation)] for s in plan
    ]
    return Program(steps, scratch_bytes)


def _load(kernel: Kernel, target: Target) -> tuple[int, Division, list[View]]:
    """The address of its code, its division, and the views whose addresses it takes."""
    digest, starts = kernel_signature(kernel)
    if (digest, target) not in _kernels:
        function = generate(kernel, target)
        places = [starts.index(view) if view in starts else view for view in function.arguments]
        _kernels[digest, target] = (
            jit_for(target).load(function.text()),
            function.division,
            places,
        )
    code_address, division, places = _kernels[digest, target]
    views = [starts[at] if isinstance(at, int) else deepcopy(at) for at in places]
    return code_address, division, views


def generate(kernel: Kernel, target: Target) -> Function:
    return (generate_product if kernel.statements[0].factors else generate_loops)(kernel, target)
