"""Replays a tape on the CPU.

That leaves out the Python of the modules, autograd, views and allocation, and runs compiled kernels
in place of most operations.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch

from repertory.learner.recording.compiler.targets import Target, host_targets
from repertory.learner.recording.operations import (
    Call,
    Operation,
    in_sequence,
    tensors,
    torch_steps,
)
from repertory.learner.recording.tape import Tape
from repertory.protos.support.errors import InputError

T = TypeVar("T")

MAX_AHEAD = 16
MAX_DRAWN_ELEMENTS = 2**16
_FILLS = ("normal_", "uniform_", "bernoulli_")


class NotReplayableError(RuntimeError):
    """Repeating the function's operations would not do what the function does."""


class DrawQueue:
    """The random numbers of up to `MAX_AHEAD` replays, which `operations` copy from here.

    They stay torch's own, in the same order. But after an update has filled the CPU's caches, one
    call into torch costs several times what it does among others, so they are drawn together.
    """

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
            and each.args[0].numel() <= MAX_DRAWN_ELEMENTS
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


class Replay(Generic[T]):
    """Repeats a recorded function on the same memory. The tensors of its result are the same
    objects each time, with new values."""

    def __init__(
        self, steps: list[Call], result: T, draws: DrawQueue | None = None, memory: object = None
    ) -> None:
        self.steps = steps
        self.result = result
        self.draws = draws
        self._memory = memory  # What the steps know only by its addresses.

    def __call__(self) -> T:
        if self.draws:
            self.draws.pop()
        for step in self.steps:
            step()
        return self.result


def compile_tape(tape: Tape, result: T, target: Target | None) -> Replay[T]:
    """With no target, torch repeats every operation, to the bit."""
    if tape.obstacle:
        raise NotReplayableError(tape.obstacle)
    if target is None:
        return Replay([in_sequence(torch_steps(tape.operations))], result)
    from repertory.learner.recording.compiler.program import compile_steps

    draws = DrawQueue(tape.operations) if DrawQueue.suits(tape.operations) else None
    operations = draws.operations if draws else tape.operations
    return Replay(compile_steps(operations, tensors(result), target), result, draws)


def record(function: Callable[[], T], target: Target | None) -> Replay[T]:
    """Runs the function once, and compiles it with no check. A run uses `Recorded`."""
    with Tape() as tape:
        result = function()
    return compile_tape(tape, result, target)


def find_target() -> tuple[Target | None, str]:
    """What this process can compile for, if anything, and a phrase that tells the user."""
    wanted = os.environ.get("REPERTORY_KERNELS", "").strip().lower()
    if wanted == "torch":
        return None, "torch's kernels, as REPERTORY_KERNELS asks"
    try:
        import llvmlite.binding as llvm

        llvm.check_jit_execution()
        targets = host_targets()
    except (ImportError, OSError, RuntimeError) as error:
        return None, f"torch's kernels, which are slower: LLVM is not usable here ({error})"
    for target in targets:
        if wanted in ("", target.name.lower()):
            return target, f"kernels compiled for {target.name}"
    choices = ", ".join(target.name for target in targets)
    raise InputError(f"REPERTORY_KERNELS is {wanted!r}. On this CPU it can be {choices} or torch")
