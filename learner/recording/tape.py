"""Records the operations that a function runs, with its backward passes and optimiser steps."""

import math
import sys
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from repertory.learner.recording.operations import (
    Operation,
    tensors,
)

CPU = torch.device("cpu")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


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
