"""The schema of a transition in the replay buffer: its columns, as data.

A column is named `ROLE`, or `ROLE.PART` where the role has parts, as observations do. So a name
alone says what a column is for, on the wire and on disk. Shards, batch sources and the learner
handle whatever columns a schema lists. A new role needs a line here and a field in `Batch`.

In the code's names, a "row" is one entry of the replay buffer: a transition, or with memory, a
sequence.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from repertory.protos.actions import DiscreteActions
from repertory.protos.spec import MASK, TASK, EnvSpec

T = TypeVar("T")

# Each of these has a column for every part of the observation.
OBSERVATION_ROLES = ("obs", "next_obs")
# `reward` is the k-step sum and `discount` the whole bootstrap factor.
PLAIN_ROLES = ("action", "reward", "discount")
SEQUENCE_ROLES = (*PLAIN_ROLES, "state", "has_past", "steps")


class SequenceLayout(NamedTuple):
    """A sequence has `length` steps to learn from, after `burn_in` that only warm the state up.

    obs, action       [observations, ...]: those steps, and the next `n_step`. An image's are joined
                      along its channels
    reward, discount  [length]: each step's n-step return
    state             [state_size]: the actor's, before the first of them all
    has_past          0 at an episode's start, where the burn-in is padding
    steps             how many real ones follow the burn-in. The rest is padding
    """

    length: int
    burn_in: int
    n_step: int
    state_size: int

    @property
    def observations(self) -> int:
        return self.burn_in + self.length + self.n_step

    @property
    def stride(self) -> int:
        return stride_of(self.length)

    @property
    def overlap(self) -> int:
        return self.length - self.stride


def stride_of(sequence_length: int) -> int:
    """The steps from the start of one sequence to that of the next."""
    return sequence_length // 2


class Column(NamedTuple):
    role: str
    part: str  # empty where the role has no parts
    dtype: np.dtype
    shape: tuple[int, ...]  # in one transition

    @property
    def name(self) -> str:
        return f"{self.role}.{self.part}" if self.part else self.role

    @property
    def is_image(self) -> bool:
        """An image is [C, H, W]. The replay buffer shares its C planes, or frames, between
        transitions."""
        return len(self.shape) == 3

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape)}"


class Schema(tuple[Column, ...]):
    """The columns of a transition, or with memory, of a sequence."""

    @classmethod
    def for_env(cls, spec: EnvSpec) -> Self:
        real = np.dtype(np.float32)
        dtypes = {part: np.dtype(leaf.dtype) for part, leaf in spec.images.items()}
        shapes, actions = spec.seen.shapes | spec.critic_only.shapes, spec.actions
        if spec.mask:
            shapes[MASK], dtypes[MASK] = (sum(actions.choices),), np.dtype(np.uint8)
        if spec.has_tasks:
            shapes[TASK] = (1,)
        observations = [
            Column(role, part, dtypes.get(part, real), shape)
            for role in OBSERVATION_ROLES
            for part, shape in shapes.items()
        ]
        action = Column(
            "action",
            "",
            real if actions.amounts else np.dtype(np.int64),
            ()
            if isinstance(actions, DiscreteActions)
            else (actions.amounts + len(actions.choices),),
        )
        returns = [Column(role, "", real, ()) for role in ("reward", "discount")]
        return cls([*observations, action, *returns])

    def as_sequences(self, layout: SequenceLayout) -> "Schema":
        """Of a schema of transitions."""
        real, count = np.dtype(np.float32), layout.observations
        timed = [
            column._replace(
                shape=(count * column.shape[0], *column.shape[1:])
                if column.is_image
                else (count, *column.shape)
            )
            for column in self
            if column.role in ("obs", "action")
        ]
        shapes = {"reward": (layout.length,), "discount": (layout.length,)}
        shapes |= {"state": (layout.state_size,)}
        others = [Column(role, "", real, shape) for role, shape in shapes.items()]
        counts = [Column("has_past", "", real, ()), Column("steps", "", np.dtype(np.int64), ())]
        return Schema([*timed, *others, *counts])

    @classmethod
    def of(cls, rows: Mapping[str, np.ndarray]) -> Self:
        return cls(
            Column(*name.partition(".")[::2], values.dtype, values.shape[1:])
            for name, values in rows.items()
        )

    @property
    def images(self) -> list[Column]:
        return [column for column in self if column.is_image]

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self)

    @property
    def steps_per_row(self) -> int:
        return next(math.prod(column.shape) for column in self if column.role == "reward")

    def blank(self, count: int) -> dict[str, np.ndarray]:
        return {column.name: np.zeros((count, *column.shape), column.dtype) for column in self}

    def with_digests(self) -> "Schema":
        """The same schema with an int64 in place of each frame: images [C, H, W] become [C]."""
        return Schema(
            column._replace(dtype=np.dtype(np.int64), shape=column.shape[:1])
            if column.is_image
            else column
            for column in self
        )

    def matches(self, other: "Schema") -> bool:
        """Whether both have the same columns, in any order."""
        return set(self) == set(other)

    def __str__(self) -> str:
        return ", ".join(map(str, self))


def are_transitions(rows: Mapping[str, object]) -> bool:
    """Whether these are the columns of every role, and no others."""
    parts = {name.removeprefix("obs.") for name in rows if name.startswith("obs.")} - {""}
    observations = {f"{role}.{part}" for role in OBSERVATION_ROLES for part in parts}
    return bool(parts) and rows.keys() == observations.union(PLAIN_ROLES)


def are_sequences(rows: Mapping[str, object]) -> bool:
    observations = {name for name in rows if name.startswith("obs.")} - {"obs."}
    return bool(observations) and rows.keys() == observations.union(SEQUENCE_ROLES)


def by_role(columns: Mapping[str, T]) -> dict[str, Any]:
    """`{"obs.vector": x, "reward": r}` → `{"obs": {"vector": x}, "reward": r}`."""
    roles: dict[str, Any] = {}
    for name, values in columns.items():
        role, _, part = name.partition(".")
        roles[role] = roles.get(role, {}) | {part: values} if part else values
    return roles
