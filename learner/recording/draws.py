"""Takes the random draws out of a tape, so that several replays' draws can be made together.

Random numbers stay torch's own, in the same order. But after an update has filled the CPU's caches,
one call into torch costs several times what it does among others.
"""

from collections.abc import Sequence
from functools import partial

import torch

from repertory.learner.recording.operations import Operation, tensors
from repertory.learner.recording.torch_calls import Call

MAX_AHEAD = 16
MAX_ELEMENTS = 2**16
_FILLS = ("normal_", "uniform_", "bernoulli_")


class DrawQueue:
    """Holds the numbers of up to `MAX_AHEAD` replays. `operations` copy them from here."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._slot = torch.zeros(1, dtype=torch.int64)
        self._slot_cell = self._slot.numpy()
        self._calls: list[list[Call]] = [[] for _ in range(MAX_AHEAD)]
        self._drawn = self._used = 0
        self.operations = [self._take(each) if each.is_random else each for each in operations]

    @staticmethod
    def suits(operations: Sequence[Operation]) -> bool:
        """Whether every random operation only fills a small tensor."""
        return all(
            each.op.overloadpacket.__name__ in _FILLS
            and len(tensors(each.args)) == 1
            and each.args[0].is_contiguous()
            and each.args[0].numel() <= MAX_ELEMENTS
            for each in operations
            if each.is_random
        )

    def push(self) -> None:
        """Draws the numbers of one more replay."""
        for call in self._calls[self._drawn % MAX_AHEAD]:
            call()
        self._drawn += 1

    def pop(self) -> None:
        """Points the operations at the oldest numbers, which it draws if there are none."""
        if self._used == self._drawn:
            self.push()
        self._slot_cell[0] = self._used % MAX_AHEAD
        self._used += 1

    def _take(self, fill: Operation) -> Operation:
        target, *options = fill.args
        slots = target.new_empty(MAX_AHEAD, *target.shape)
        for calls, slot in zip(self._calls, slots, strict=True):
            method = getattr(slot, fill.op.overloadpacket.__name__)
            calls.append(partial(method, *options, **fill.kwargs))
        copy, out = torch.ops.aten.index_select.out, target[None]
        return Operation(copy, (slots, 0, self._slot), {"out": out}, [out])
