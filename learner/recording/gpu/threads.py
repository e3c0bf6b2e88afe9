"""Generates the code of one launch: a thread for each position that each of its kernels keeps."""

import math
from collections.abc import Iterator, Sequence

from repertory.learner.recording.compiler.fusion import Kernel
from repertory.learner.recording.compiler.ir import Function, Index
from repertory.learner.recording.compiler.lanes import Lanes
from repertory.learner.recording.compiler.loops import (
    flattened,
    identity,
    is_running,
    run_statement,
)
from repertory.learner.recording.compiler.views import View

BLOCK_THREADS = 128
# The threads of a warp take one path together, so each warp has one kernel.
_WARP_THREADS = 32


class ThreadFunction(Function):
    """`void kernel(ptr, …)`, which takes the address of each of `arguments`. An index out of range
    stops the GPU, as in torch's own kernels."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        super().__init__()
        block, lane = (self._register(name) for name in ("ctaid", "tid"))
        first = self.emit(f"mul nuw nsw i64 {block}, {BLOCK_THREADS}")
        thread, start = self.emit(f"add nuw nsw i64 {first}, {lane}"), 0
        for kernel in map(flattened, kernels):
            shape = kernel.statements[0].shape
            count = math.prod(n for axis, n in enumerate(shape) if axis not in kernel.reduced)
            own = self.emit(f"sub i64 {thread}, {start}")
            for _ in self.when(self.emit(f"icmp ult i64 {own}, {count}")):
                self._write(kernel, own)
            start += math.ceil(count / _WARP_THREADS) * _WARP_THREADS
        self.blocks_needed = math.ceil(start / BLOCK_THREADS)

    def text(self) -> str:
        for _ in self.when(self.emit(f"extractelement {self.get(self._fault)}, i32 0")):
            self.call("void", "trap")
        parameters = ", ".join(f"ptr %arg{place}" for place in range(len(self.arguments)))
        heading = f"define ptx_kernel void @kernel({parameters}) nounwind {{"
        return "\n".join([*self._declarations, heading, *self._entry, *self._body, "ret void\n}"])

    def argument(self, view: View) -> str:
        if view.start not in self.arguments:
            self.arguments.append(view.start)
        return f"%arg{self.arguments.index(view.start)}"

    def _register(self, name: str) -> str:
        return self.emit(f"zext i32 {self.call('i32', f'nvvm.read.ptx.sreg.{name}.x')} to i64")

    def _write(self, kernel: Kernel, thread: str) -> None:
        """The thread's number gives its position along the kept axes. It loops over the others."""
        shape, reduced = kernel.statements[0].shape, sorted(kernel.reduced)
        position = [Index()] * len(shape)
        for axis in reversed(range(len(shape))):
            if axis not in reduced and shape[axis] > 1:
                position[axis] = Index((self.emit(f"urem i64 {thread}, {shape[axis]}"),))
                thread = self.emit(f"udiv i64 {thread}, {shape[axis]}")

        def nest(axes: list[int]) -> Iterator[None]:
            if not axes:
                yield
                return
            for index in self.loop(shape[axes[0]]):
                position[axes[0]] = index
                yield from nest(axes[1:])
            position[axes[0]] = Index()

        totals = {s: self.variable(identity(s, 1)) for s in kernel.statements if s.reduced}
        for _ in nest(reduced):
            element = Lanes(self, position, -1, 1, 1)
            for statement in kernel.statements:
                run_statement(statement, self, element, totals.get(statement))
            element.flush(kernel.stored)
        element = Lanes(self, position, -1, 1, 1)
        for statement, total in totals.items():
            if not is_running(statement):
                element.assign(statement.target, self.get(total))
        element.flush(kernel.stored)
