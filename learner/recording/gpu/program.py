"""A tape for a GPU: launches of fused kernels, with torch's own steps between them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from repertory.learner.recording.compiler.fusion import TorchStep
from repertory.learner.recording.compiler.planning import plan_kernels
from repertory.learner.recording.compiler.views import View, place_scratch
from repertory.learner.recording.gpu.driver import Launch
from repertory.learner.recording.gpu.launches import pack
from repertory.learner.recording.gpu.lowering import GpuLowering, prepared
from repertory.learner.recording.gpu.threads import BLOCK_THREADS, ThreadFunction
from repertory.learner.recording.operations import (
    Call,
    Operation,
    address,
    repeat_in_torch,
    tensors,
)


class FusedProgram:
    """Repeats the operations on the same memory. Of the tensors that they made, only `results` are
    then sure to be refreshed. It must outlive any graph that has captured it."""

    def __init__(self, operations: Sequence[Operation], results: Sequence[Tensor]) -> None:
        operations = prepared(operations, results)
        order = pack(plan_kernels(operations, results, GpuLowering()))
        functions = {id(s): ThreadFunction(s) for s in order if not isinstance(s, TorchStep)}
        buffers = [[v.buffer for v in each.arguments if v.buffer] for each in functions.values()]
        starts, size_bytes = place_scratch([[b for b in own if b.is_scratch] for own in buffers])
        scratch = torch.empty(size_bytes, dtype=torch.uint8, device="cuda")
        used = {buffer.address for own in buffers for buffer in own if not buffer.is_scratch}
        # The kernels have only its addresses.
        self._memory = scratch, [t for t in tensors([operations, results]) if address(t) in used]

        def locate(view: View) -> int:
            buffer = view.buffer
            assert buffer
            start = scratch.data_ptr() + starts[buffer] if buffer.is_scratch else buffer.address
            return start + view.offset * view.dtype.itemsize

        def launch(function: ThreadFunction) -> Launch:
            addresses = [*map(locate, function.arguments)]
            return Launch(function.text(), function.blocks_needed, BLOCK_THREADS, addresses)

        self.steps: list[Call] = [
            repeat_in_torch(s.operation) if isinstance(s, TorchStep) else launch(functions[id(s)])
            for s in order
        ]

    @torch.no_grad()
    def __call__(self) -> None:
        for step in self.steps:
            step()
