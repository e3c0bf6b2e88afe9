"""Converts between internal actions, which protos/actions.py describes, and an environment's."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from repertory.actors.envs.encoding import as_array, reach
from repertory.protos.actions import (
    ActionPart,
    Actions,
    BoxActions,
    ChoiceActions,
    DiscreteActions,
    NestedActions,
    action_columns,
    subscripts,
)
from repertory.protos.support.errors import InputError


class ActionCodec:
    """Actions reach an environment in its own structure, bounds, shapes, dtypes and offsets."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        self._columns = list(action_columns(actions))
        self._decoders = [_decoder(part, columns) for _, part, columns in self._columns]

    def decode_batch(self, actions: np.ndarray) -> Any:
        """With a first axis of N on every array, as a `VectorEnv` takes them."""
        table = actions.reshape(len(actions), -1)
        return _nest(self._actions, (decode(table) for decode in self._decoders))

    def decode_each(self, actions: np.ndarray) -> list[Any]:
        """N single actions."""
        table = actions.reshape(len(actions), -1)
        parts = [
            _singles(part, decode(table))
            for (_, part, _), decode in zip(self._columns, self._decoders, strict=True)
        ]
        if not isinstance(self._actions, NestedActions):
            return parts[0]
        return [_nest(self._actions, iter(values)) for values in zip(*parts, strict=True)]

    def encode(self, action: Any, root: str = "action") -> np.ndarray:
        """One of the environment's actions → a batch of one internal action."""
        return self.encode_batch(action, 1, root)

    def encode_batch(self, batch: Any, count: int, root: str = "action") -> np.ndarray:
        """The reverse of `decode_batch`, for `count` actions."""
        actions = self._actions
        table = np.zeros((count, actions.amounts + len(actions.choices)))
        for path, part, columns in self._columns:
            name, own = subscripts(root, path), table[:, columns]
            values = as_array(reach(batch, path, root), np.dtype(np.float64), name)
            if values.size != own.size:
                raise InputError(f"{name} has {values.size // count} elements, not {own.shape[1]}")
            if not (is_inside := _contains(part, values := values.reshape(own.shape))).all():
                row = int(is_inside.argmin())
                place = f" at step {row}" * (count > 1)
                raise InputError(
                    f"{name} is {values[row].tolist()}{place}, which is outside its space"
                )
            if isinstance(part, BoxActions):
                middle, radius = middle_and_radius(part)
                own[:] = (values - middle) / np.where(radius, radius, 1)
            else:
                own[:] = values - part.starts
        table = table[:, 0] if isinstance(actions, DiscreteActions) else table
        return table.astype(np.float32 if actions.amounts else np.int64)


def middle_and_radius(box: BoxActions) -> tuple[np.ndarray, np.ndarray]:
    """Of the range that [-1, 1] maps to. Rounding gives each whole number an equal share."""
    low, high = np.array(box.low), np.array(box.high)
    return (high + low) / 2, (high - low + box.is_rounded) / 2


def _decoder(part: ActionPart, columns: slice) -> Callable[[np.ndarray], np.ndarray]:
    """[N, A + P] → [N, *part.shape]."""
    dtype = np.int64 if isinstance(part, DiscreteActions) else part.dtype
    if isinstance(part, DiscreteActions | ChoiceActions):
        starts = np.array(part.starts, np.int64)
        return lambda table: (
            (table[:, columns] + starts).astype(dtype).reshape(len(table), *part.shape)
        )
    low, high, is_rounded = np.array(part.low), np.array(part.high), part.is_rounded
    middle, radius = middle_and_radius(part)

    if (low == -1).all() and (high == 1).all() and not is_rounded:  # The usual case, and cheaper.
        return lambda table: np.minimum(np.maximum(table[:, columns], -1), 1, dtype=dtype).reshape(
            len(table), *part.shape
        )

    def decode(table: np.ndarray) -> np.ndarray:
        scaled = np.minimum(np.maximum(middle + radius * table[:, columns], low), high)
        scaled = np.rint(scaled) if is_rounded else scaled
        return scaled.astype(dtype).reshape(len(table), *part.shape)

    return decode


def _singles(part: ActionPart, batch: np.ndarray) -> list[Any]:
    # A Discrete's go as plain ints. Indexing with an ellipsis keeps a 0-d Box an array.
    if isinstance(part, DiscreteActions):
        return batch.tolist()
    return list(batch) if batch.ndim > 1 else [batch[i, ...] for i in range(len(batch))]


def _nest(actions: Actions, values: Iterator[Any]) -> Any:
    if not isinstance(actions, NestedActions):
        return next(values)
    items = {key: _nest(child, values) for key, child in actions.children}
    return items if actions.container == "dict" else tuple(items.values())


def _contains(part: ActionPart, values: np.ndarray) -> np.ndarray:
    """[N, elements] → [N]."""
    if isinstance(part, BoxActions):
        slack = 1e-6 * np.maximum(1, abs(values))
        return ((values + slack >= part.low) & (values - slack <= part.high)).all(1)
    indices = values - part.starts
    return ((indices >= 0) & (indices < part.choices) & (indices % 1 == 0)).all(1)
