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
    """Shard processes to start."""
    addresses: Annotated[tuple[Address, ...], AsList] = ()
    """`HOST:PORT` of shards that already run (`repertory replay-server`), to use instead."""
    save: bool | None = None
    """Save replay with checkpoints. Unset means true."""


class ReplaySettings(ShardSettings):
    """Also its size, and how it is filled and sampled."""

    capacity: Count = 1_000_000
    """Rows kept, over all shards."""
    warmup_rows: Count = 5_000
    """Rows needed before the first update."""
    prioritized: bool = False
    """Draw rows by their last error, not uniformly."""
    alpha: Annotated[
        Share, IdleWhen("replay.prioritized is false", lambda plan: not plan.replay.prioritized)
    ] = 0.5
    """Exponent on priorities."""
    recent_rows: Annotated[
        Natural, IdleWhen("replay.prioritized is true", lambda plan: plan.replay.prioritized)
    ] = 0
    """Make `recent_share` of the draws among this many of the newest rows, over all shards. 0
    favours none."""
    recent_share: Annotated[
        Rate, IdleWhen("replay.recent_rows is 0", lambda plan: not plan.replay.recent_rows)
    ] = 0.75
    """The other draws are among all rows."""
    hindsight: Annotated[Natural, Field(le=64)] | None = None
    """Store each step this many more times, with a goal that its episode went on to achieve.
    Unset: 4 for a goal environment, else 0."""
    demos: Annotated[tuple[Name, ...], AsList] = ()
    """Minari data sets to learn from beside live rows: their ids, or their folders."""
    demo_share: Annotated[
        Rate, Field(lt=1), IdleWhen("replay.demos is empty", lambda plan: not plan.replay.demos)
    ] = 0.5
    """The share of each batch that comes from them."""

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
        """What a shard takes: `alpha`, or None for uniform draws."""
        return self.alpha if self.prioritized else None

    @property
    def recency(self) -> Recency | None:
        return Recency(self.recent_rows, self.recent_share) if self.recent_rows else None

    @property
    def shard_capacity(self) -> int:
        return -(-self.capacity // self.shards)
