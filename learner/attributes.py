"""Saves and loads what users' code keeps in plain attributes, where no `state_dict` has it.

Only a value that has changed since it was built is stored. So a constant takes no room, and one
that comes from a setting follows that setting on a resume.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from repertory.learner.recording.reach import is_users
from repertory.protos.data import Arrays

# Ends the stored name of a value outside any `state_dict`, which may be infinite on purpose.
LOOSE = "loose"
_KINDS: dict[str, Any] = {"number": int | float | np.number, "array": np.ndarray, "tensor": Tensor}

# Objects by the start of their attributes' stored names, such as `policy.body.`.
Owners = dict[str, Any]


def modules_of(place: str, network: nn.Module) -> Owners:
    return {f"{name}.": module for name, module in network.named_modules(prefix=place)}


class FirstValues:
    """The numbers, arrays and tensors that some objects were built with."""

    def __init__(self, owners: Owners) -> None:
        self._first = {name: array.copy() for name, array in _values(owners)}

    def changed(self, owners: Owners) -> Arrays:
        def is_state(now: np.ndarray, first: np.ndarray | None) -> bool:
            if first is None:
                return True
            # One that takes a new shape holds a batch, and nothing that was learned.
            is_batch = first.size > 1 and now.shape != first.shape
            return not (is_batch or np.array_equal(now, first))

        found = _values(owners)
        return {name: now.copy() for name, now in found if is_state(now, self._first.get(name))}


def is_attribute(name: str) -> bool:
    return name.endswith(tuple(f".{kind}.{LOOSE}" for kind in _KINDS))


def set_attributes(owners: Owners, arrays: Arrays, device: torch.device) -> None:
    for stored in filter(is_attribute, arrays):
        path, kind, _ = stored.rsplit(".", 2)
        name, array = path.rpartition(".")[2], np.array(arrays[stored])
        if (owner := owners.get(path.removesuffix(name))) is None:
            continue
        held = owner.__dict__
        if kind == "tensor":
            held[name] = holding(held.get(name), torch.from_numpy(array).to(device))
        else:
            held[name] = array.item() if kind == "number" else array


def fit_buffers(owners: Owners, arrays: Arrays, device: torch.device) -> None:
    """A user's module may have replaced a buffer, or its None, by one of another shape."""
    for place, module in owners.items():
        is_theirs = isinstance(module, nn.Module) and is_users(type(module))
        for name, buffer in [*module._buffers.items()] if is_theirs else ():
            if (array := arrays.get(place + name)) is not None:
                stored = torch.from_numpy(np.array(array))
                if not _is_like(buffer, stored):
                    module._buffers[name] = stored.to(device)


def holding(tensor: Any, values: Tensor) -> Tensor:
    """The tensor with these values copied in, or a new one if they do not fit."""
    if not _is_like(tensor, values):
        return values.detach().clone()
    tensor.detach().copy_(values.detach())
    return tensor


def _is_like(tensor: Any, other: Tensor) -> bool:
    return isinstance(tensor, Tensor) and (tensor.shape, tensor.dtype) == (other.shape, other.dtype)


def _values(owners: Owners) -> Iterator[tuple[str, np.ndarray]]:
    for place, owner in owners.items():
        for name, value in [*vars(owner).items()]:
            kind = next((kind for kind, types in _KINDS.items() if isinstance(value, types)), None)
            if kind and name != "training" and (array := _storable(value)) is not None:
                yield f"{place}{name}.{kind}.{LOOSE}", array


def _storable(value: Any) -> np.ndarray | None:
    # torch refuses what is still in a graph of gradients, and dtypes that NumPy lacks.
    with suppress(RuntimeError, TypeError):
        array = np.asarray(value.cpu().numpy() if isinstance(value, Tensor) else value)
        if array.dtype.kind in "biuf":
            return array
    return None
