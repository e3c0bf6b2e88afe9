"""The `replay` section of the config."""

import os
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from repertory.protos.data import Recency
from repertory.protos.support.settings import AsList, Count, IdleWhen, Natural, Rate, Section, Share

Address = Annotated[str, StringConstraints(pattern=r"^[\w.:\[\]-]+:\d{1,5}$")]
Name = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name),
]


class ShardSettings(Section):
    """Where the replay buffer lives."""

    shards: Annotated[Count, Field(le=256)] = 1
    """The number of processes over which the replay buffer is sharded."""
    addresses: Annotated[tuple[Address, ...], AsList] = ()
    """The `HOST:PORT` of replay shards that already run (`repertory replay-server`), to use in
    place of starting any."""
    save: bool | None = None
    """Save the replay buffer with checkpoints. Unset means true."""


class ReplaySettings(ShardSettings):
    """Where the replay buffer lives, its size, and how it is filled and sampled."""

    capacity: Count = 1_000_000
    """The replay buffer's size over all shards, in transitions (sequences, with `algo.memory`)."""
    warmup_rows: Count = 5_000
    """The number of transitions that the replay buffer must hold before the first update."""
    prioritized: bool = False
    """Prioritised experience replay: sample transitions by their last error, not uniformly."""
    alpha: Annotated[
        Share, IdleWhen("replay.prioritized is false", lambda plan: not plan.replay.prioritized)
    ] = 0.5
    """The exponent on priorities in prioritised replay. 0 samples uniformly."""
    recent_rows: Annotated[
        Natural, IdleWhen("replay.prioritized is true", lambda plan: plan.replay.prioritized)
    ] = 0
    """Take `recent_share` of the samples from this many of the newest transitions, over all shards.
    0 favours none."""
    recent_share: Annotated[
        Rate, IdleWhen("replay.recent_rows is 0", lambda plan: not plan.replay.recent_rows)
    ] = 0.75
    """The share of samples that is taken from the newest `recent_rows` transitions. The rest come
    from the whole replay buffer."""
    hindsight: Annotated[Natural, Field(le=64)] | None = None
    """Hindsight experience replay (HER): store each transition this many more times, with a goal
    that its episode went on to achieve. Unset: 4 for a goal environment, else 0."""
    demos: Annotated[tuple[Name, ...], AsList] = ()
    """Minari data sets of demonstrations to learn from beside live transitions: their ids, or their
    folders."""
    demo_share: Annotated[
        Rate, Field(lt=1), IdleWhen("there is no data set", lambda plan: not plan.datasets)
    ] = 0.5
    """The share of each batch that comes from the demonstrations, or in a run that has gone live,
    from `offline.datasets`."""

    @model_validator(mode="after")
    def _can_warm_up(self) -> Self:
        if self.warmup_rows > self.capacity:
            raise ValueError(
                f"replay.warmup_rows ({self.warmup_rows}) is above replay.capacity "
                f"({self.capacity}), so learning could never start"
            )
        if len(set(self.addresses)) < len(self.addresses):
            raise ValueError("replay.addresses names a shard twice")
        return self

    @property
    def exponent(self) -> float | None:
        """What a shard takes: `alpha`, or None for uniform sampling."""
        return self.alpha if self.prioritized else None

    @property
    def recency(self) -> Recency | None:
        return Recency(self.recent_rows, self.recent_share) if self.recent_rows else None

    @property
    def shard_capacity(self) -> int:
        return -(-self.capacity // self.shards)
