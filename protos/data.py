"""The NumPy forms of what passes between the roles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from protos.spec import EnvSpec

Arrays = dict[str, np.ndarray]

# Transitions as named columns: `action`, `reward`, `discount`, `obs.PART` and `next_obs.PART`.
# `reward` is the k-step sum and `discount` the whole bootstrap factor.
Rows = Arrays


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
    dtypes = {name: leaf.dtype for name, leaf in spec.images.items()}
    obs = {
        name: np.zeros((count, *shape), dtypes.get(name, "float32"))
        for name, shape in spec.shapes.items()
    }
    action = (
        np.zeros(count, np.int64)
        if spec.actions.kind == "discrete"
        else np.zeros((count, spec.actions.size), np.float32)
    )
    return to_rows(obs, action, np.zeros(count, np.float32), np.zeros(count, np.float32), obs)


def count_rows(rows: Rows) -> int:
    return len(next(iter(rows.values()))) if rows else 0


def count_bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class Sample(NamedTuple):
    rows: Rows
    keys: np.ndarray  # [N, 3] int64: shard, its incarnation, insert number
    probabilities: np.ndarray  # [N] of each row in one draw, over all shards


@dataclass(frozen=True)
class Weights:
    """A published policy: the Polyak average and the observation statistics."""

    version: int
    updates: int
    arrays: Arrays
