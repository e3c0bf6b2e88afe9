"""Records the operations that a function runs, and replays them on the CPU.

A tape has those of the backward passes and the optimiser steps too. Replaying it leaves out the
Python of the modules, autograd, views and allocation, and runs compiled kernels in place of most
operations.
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from repertory.learner.recording.compiler.targets import Target, host_targets
from repertory.learner.recording.operations import (
    Call,
    Operation,
    in_sequence,
    tensors,
    torch_steps,
)
from repertory.protos.support.errors import InputError

T = TypeVar("T")

CPU = torch.device("cpu")
MAX_AHEAD = 16
MAX_DRAWN_ELEMENTS = 2**16
_FILLS = ("normal_", "uniform_", "bernoulli_")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotReplayableError(RuntimeError):
    """Repeating the function's operations would not do what the function does."""


class SavedState:
    """Copies of whole storages, each beside a flat view of it, and the states of generators."""

    def __init__(self) -> None:
        self.storages: dict[int, tuple[Tensor, Tensor]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def add(self, value: Tensor | torch.Generator) -> None:
        """Only the first time counts."""
        if isinstance(value, torch.Generator):
            if (key := value._cdata) not in self._generators:  # type: ignore[attr-defined]
                self._generators[key] = value, value.get_state()
        elif _storage(value) not in self.storages:
            flat = _whole(value)
            self.storages[_storage(value)] = flat, flat.clone()

    def now(self) -> "SavedState":
        """The same storages and generators, as they are at present."""
        later = SavedState()
        for flat, _ in self.storages.values():
            later.add(flat)
        for generator, _ in self._generators.values():
            later.add(generator)
        return later

    @torch.inference_mode()
    def restore(self) -> None:
        for flat, copy in self.storages.values():
            flat.copy_(copy)
        for generator, state in self._generators.values():
            generator.set_state(state)


class Tape(TorchDispatchMode):
    """Notes what torch does while it is entered, and never gets in its way.

    `operations` keep all that they make, and are dropped once that passes `max_bytes`. `before`
    undoes them. `obstacle` says why they cannot be replayed, if they cannot.
    """

    def __init__(self, max_bytes: float = math.inf) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.before = SavedState()
        self.obstacle: str | None = None
        self._bytes_left = max_bytes
        self._numbers = count()
        self._made: dict[int, int] = {}
        # Storages that Python has filled, as by `torch.tensor(0.0)`, and has not yet changed.
        self._literals: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing torch's own compiler takes seconds.

    @property
    def is_full(self) -> bool:
        return self._bytes_left < 0

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:
            self._note_literal(args[0])
        if op is torch.ops.aten._efficientzerotensor.default:
            # It has no memory, which some of torch's kernels forget below a dispatch mode.
            self.obstacle = self.obstacle or "a gradient is a symbolic zero, as that of sgn() is"
            return torch.ops.aten.zeros.default(*args, **kwargs)
        if op.is_view or self.obstacle:
            return op(*args, **kwargs)
        given = tensors((args, kwargs))
        if _reads_values(op, args):
            self.obstacle = f"Python waits for the values in a tensor, in {op}"
        elif not all(map(_is_plain, given)):
            self.obstacle = f"{op} takes a tensor that is not a plain, dense one"
        if self.obstacle:
            return op(*args, **kwargs)
        operation = Operation(op, _aliases(args), {k: _aliases(v) for k, v in kwargs.items()}, [])
        self._prepare(operation)
        result = op(*args, **kwargs)
        if not all(map(_is_plain, made := tensors(result))):
            self.obstacle = f"{op} gives a tensor that is not a plain, dense one"
            return result
        operation.outputs.extend(_aliases(result if isinstance(result, tuple | list) else [result]))
        known = set(map(_storage, given))
        for tensor in made:
            if _storage(tensor) not in known:
                self._made[_storage(tensor)] = next(self._numbers)
                self._bytes_left -= tensor.untyped_storage().nbytes()
        self.operations.append(operation)
        if self.is_full:
            self.operations.clear()
        return result

    def _note_literal(self, tensor: Tensor) -> None:
        self._made[_storage(tensor)] = next(self._numbers)
        self._literals[_storage(tensor)] = tensor

    def _prepare(self, operation: Operation) -> None:
        """Saves what it is about to change."""
        for tensor in operation.mutated:
            if _storage(tensor) not in self._made:
                self.before.add(tensor)
            elif self._literals.pop(_storage(tensor), None) is not None:
                flat = _whole(tensor)  # Each replay must start from the value that Python gave.
                refill = Operation(torch.ops.aten.copy_.default, (flat, flat.clone()), {}, [flat])
                self.operations.insert(0, refill)
        if operation.is_random:
            self.before.add(_generator_of(operation))


class UsersTape(Tape):
    """For code that may do anything. Two calls did the same if they have one `transcript`."""

    def __init__(self, max_bytes: float, device: torch.device) -> None:
        super().__init__(max_bytes)
        self.transcript: list[str] = []
        self.has_literals = False
        self._older: set[int] = set()
        self._device = device

    def note(self, *values: Any) -> None:
        """As text, which tells 1 from 1.0 and takes NaN for NaN, as equality would not."""
        self.transcript.append(repr(self._describe(values)))

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # No user's code runs below torch's own operations, and to follow ours would be slow.
        follower = sys.getprofile()
        sys.setprofile(None if op.namespace == "aten" else follower)
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        finally:
            sys.setprofile(follower)

    def has_made(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._made

    def has_used(self, older: Tensor) -> bool:
        return _storage(older) in self._older

    def _note_literal(self, tensor: Tensor) -> None:
        super()._note_literal(tensor)
        self.has_literals = True
        self.note("torch.tensor", tensor.tolist())

    def _prepare(self, operation: Operation) -> None:
        op = operation.op
        self.note(str(op), operation.args, operation.kwargs)
        if any(self.has_made(t) and not t.untyped_storage().resizable() for t in operation.mutated):
            self.obstacle = f"{op} changes a tensor that shares its memory with NumPy"
        for tensor in operation.inputs:
            # A CUDA graph would read it once, and never change it.
            if tensor.device.type != self._device.type and _storage(tensor) not in self._literals:
                self.obstacle = f"{op} takes a tensor that is not on the learner's device"
        super()._prepare(operation)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            place: object = self._made.get(_storage(value)), value.storage_offset()
            if not self.has_made(value):
                self._older.add(_storage(value))
                place = value.data_ptr()
            return place, value.dtype, tuple(value.shape), value.stride(), value.is_neg()
        if isinstance(value, dict):
            return {name: self._describe(item) for name, item in value.items()}
        if isinstance(value, tuple | list):
            return [self._describe(item) for item in value]
        if isinstance(value, torch.Generator):
            return value._cdata  # type: ignore[attr-defined]
        return None if isinstance(value, torch.ScriptObject) else value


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

    def __init__(self, steps: list[Call], result: T, draws: DrawQueue | None = None) -> None:
        self.steps = steps
        self.result = result
        self.draws = draws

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


def _reads_values(op: OpOverload, args: tuple[Any, ...]) -> bool:
    if op is torch.ops.aten.index.Tensor:  # Only a mask decides the result's shape.
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors(args[1]))
    return not _READS_VALUES.isdisjoint(op.tags)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor._is_zerotensor() or tensor.is_nested)
    return is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _generator_of(operation: Operation) -> torch.Generator:
    for value in (*operation.args, *operation.kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
    devices = [operation.kwargs.get("device"), *(tensor.device for tensor in operation.inputs)]
    if (device := next(filter(None, devices), CPU)).type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def _storage(tensor: Tensor) -> int:
    """Tells its storage from all others that are alive, even if it is empty."""
    return tensor.untyped_storage()._cdata


def _whole(tensor: Tensor) -> Tensor:
    """Its storage, as a flat view."""
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    return tensor.detach().as_strided((length,), (1,), 0)


def _aliases(value: Any) -> Any:
    """A later operation may change a tensor's own shape in place."""
    if isinstance(value, tuple | list):
        return type(value)(map(_aliases, value))
    return value.detach() if isinstance(value, Tensor) else value
