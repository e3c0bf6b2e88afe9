"""An action space, described without Gymnasium.

Inside Repertory an action has continuous dimensions (`amounts` in the code), each a real number in
[-1, 1], and discrete actions (`choices`), each an index from 0 into its options. A batch of N
actions with A continuous dimensions and P discrete actions is one array:

    a `Discrete`                    int64 [N]
    other discrete spaces           int64 [N, P]
    with any continuous dimension   float32 [N, A + P], the continuous ones first

Q-values and action masks are [N, S]: every option of each discrete action, side by side.
"""

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

Key = str | int | tuple[str | int, ...]
Path = tuple[Key, ...]
ActionKind = Literal["continuous", "discrete", "mixed"]
NumberType = Literal[
    "float16", "float32", "float64", "bool",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def subscripts(root: str, path: Path) -> str:
    """As in `obs['arm'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def dotted(*keys: Key) -> str:
    """As in `arm.0`."""
    return ".".join(map(str, keys))


class _Space(Frozen):
    @property
    def amounts(self) -> int:
        """The number of continuous action dimensions."""
        return 0

    @property
    def choices(self) -> tuple[int, ...]:
        """The number of options of each discrete action."""
        return ()


class BoxActions(_Space):
    """A `Box` of continuous actions. With an integer `dtype`, they are rounded."""

    kind: Literal["continuous"] = "continuous"
    shape: tuple[NonNegativeInt, ...]
    dtype: NumberType
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def amounts(self) -> int:
        return len(self.low)

    @property
    def is_rounded(self) -> bool:
        return not self.dtype.startswith("float")


class DiscreteActions(_Space):
    """A `Discrete`."""

    kind: Literal["discrete"] = "discrete"
    size: PositiveInt
    start: int = 0

    @property
    def choices(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def starts(self) -> tuple[int, ...]:
        return (self.start,)

    @property
    def shape(self) -> tuple[int, ...]:
        return ()


class ChoiceActions(_Space):
    """An array of discrete actions: a `MultiDiscrete`, `MultiBinary` or integer `Box`."""

    kind: Literal["discrete"] = "discrete"
    shape: tuple[NonNegativeInt, ...]
    dtype: NumberType
    sizes: tuple[PositiveInt, ...]
    starts: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def choices(self) -> tuple[int, ...]:
        return self.sizes


class NestedActions(_Space):
    """A `Dict` or a `Tuple`."""

    container: Literal["dict", "tuple"]
    children: "tuple[tuple[Key, Actions], ...]"

    @property
    def kind(self) -> ActionKind:
        if self.amounts and self.choices:
            return "mixed"
        return "discrete" if self.choices else "continuous"

    @property
    def size(self) -> int:
        return self.amounts + sum(self.choices)

    @property
    def amounts(self) -> int:
        return sum(child.amounts for _, child in self.children)

    @property
    def choices(self) -> tuple[int, ...]:
        return tuple(size for _, child in self.children for size in child.choices)


ActionPart = BoxActions | DiscreteActions | ChoiceActions
Actions = BoxActions | DiscreteActions | ChoiceActions | NestedActions
NestedActions.model_rebuild()


def action_parts(actions: Actions, path: Path = ()) -> Iterator[tuple[Path, ActionPart]]:
    """Each array of an action, in the space's order."""
    if isinstance(actions, NestedActions):
        for key, child in actions.children:
            yield from action_parts(child, (*path, key))
    else:
        yield path, actions


def action_columns(actions: Actions) -> Iterator[tuple[Path, ActionPart, slice]]:
    """The same, each with its columns of an internal action."""
    starts = {"continuous": 0, "discrete": actions.amounts}
    for path, part in action_parts(actions):
        start = starts[part.kind]
        starts[part.kind] += math.prod(part.shape)
        yield path, part, slice(start, starts[part.kind])
