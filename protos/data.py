"""The NumPy forms of what passes between the roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from repertory.protos.rows import Schema
from repertory.protos.spec import EnvSpec

# Every transition stays reachable, and no sum overflows.
MIN_PRIORITY, MAX_PRIORITY = 1e-8, 1e30
# Of a new transition, until any priority has been reported. After that it gets the highest so far.
FIRST_PRIORITY = 1.0

Arrays = dict[str, np.ndarray]

# A batch of transitions, column by column: one array [N, ...] for each column that protos/rows.py
# describes. With memory, each of the N is a sequence.
Rows = Arrays
# A further column [N] of logged data: whether a transition is kept from learning.
HELD_OUT = "held_out"
_PAST = "past/"


def to_rows(
    obs: Arrays, action: np.ndarray, reward: np.ndarray, discount: np.ndarray, next_obs: Arrays
) -> Rows:
    return {
        **{f"obs.{name}": part for name, part in obs.items()},
        **{f"next_obs.{name}": part for name, part in next_obs.items()},
        "action": action,
        "reward": reward,
        "discount": discount,
    }


def blank_rows(spec: EnvSpec, count: int) -> Rows:
    """Zeros in the columns that an environment with this spec produces."""
    return Schema.for_env(spec).blank(count)


def count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values()))) if rows else 0


def count_bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def with_opponents(own: Arrays, opponents: Mapping[int, Arrays]) -> Arrays:
    """A policy's arrays, with those of past ones by their updates, so that they travel as one."""
    named = opponents.items()
    return own | {f"{_PAST}{at}/{name}": a for at, each in named for name, a in each.items()}


def split_opponents(arrays: Arrays) -> tuple[Arrays, dict[int, Arrays]]:
    """The reverse of `with_opponents`."""
    opponents: dict[int, Arrays] = {}
    for whole_name in (name for name in arrays if name.startswith(_PAST)):
        updates, _, name = whole_name.removeprefix(_PAST).partition("/")
        opponents.setdefault(int(updates), {})[name] = arrays[whole_name]
    return {name: a for name, a in arrays.items() if not name.startswith(_PAST)}, opponents


class Recency(NamedTuple):
    """A bias to recent experience: `share` of the samples come from the newest `rows`."""

    rows: int
    share: float

    def of_shard(self, size: int, total: int) -> "Recency":
        """The part that falls to a shard with `size` of all `total` transitions."""
        return self._replace(rows=min(size, -(-self.rows * size // max(1, total))))


class Sample(NamedTuple):
    rows: Rows
    keys: np.ndarray  # [N, 3] int64: shard, its incarnation, insert number
    probabilities: np.ndarray  # [N] of each transition in one draw, over all shards


class Tail(NamedTuple):
    """The next transitions of one shard, for a copy of the replay buffer. They are counted by
    insert number."""

    oldest: int  # the shard has overwritten all before it
    first: int
    rows: Rows  # with a digest in place of each frame
    frames: dict[int, bytes]  # by digest: those that the copy lacks
    # Of the leading transitions, if the shard held them before the copy began. The others are new.
    priorities: np.ndarray


class ReplayCopy(Protocol):
    """What a reader of the shards' tails keeps up to date."""

    def missing_frames(self, rows: Rows) -> set[int]:
        """The digests in these transitions whose frames it does not hold."""
        ...

    def append(self, shard: int, tail: Tail) -> None: ...

    def drop(self, shard: int) -> None:
        """Forgets every transition of this shard."""
        ...


@dataclass(frozen=True)
class Weights:
    """A published policy: the Polyak average and the observation statistics."""

    version: int
    updates: int
    arrays: Arrays
