"""Lowers and fuses a whole tape, for any device."""

from collections.abc import Sequence

from torch import Tensor

from repertory.learner.recording.compiler.expressions import Statement, UnsupportedError
from repertory.learner.recording.compiler.fusion import Kernel, TorchStep, fuse
from repertory.learner.recording.compiler.lowering import Lowering
from repertory.learner.recording.compiler.staging import with_prologues
from repertory.learner.recording.operations import Operation, address, addresses, tensors


def plan_kernels(
    operations: Sequence[Operation], results: Sequence[Tensor], lowering: Lowering | None = None
) -> list[Kernel | TorchStep]:
    """The fused kernels and torch's steps, in running order."""
    lowering = lowering or Lowering()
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
    return fuse(with_prologues(steps))
