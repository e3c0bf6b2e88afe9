"""The `replay` section of the config."""

from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from protos.support.settings import AsList, Count, Section, Share

Address = Annotated[str, StringConstraints(pattern=r"^[\w.:\[\]-]+:\d{1,5}$")]


class ReplaySettings(Section):
    """The size of replay, its shards, and how it is sampled and saved."""

    shards: Annotated[Count, Field(le=256)] = 1
    """Shard processes to start."""
    addresses: Annotated[tuple[Address, ...], AsList] = ()
    """`HOST:PORT` of shards that already run (`repertory replay-server`), to use instead."""
    capacity: Count = 1_000_000
    """Rows kept, over all shards."""
    warmup_rows: Count = 5_000
    """Rows needed before the first update."""
    prioritized: bool = False
    """Draw rows by their last error, not uniformly."""
    alpha: Share = 0.5
    """Exponent on priorities."""
    save: bool | None = None
    """Save replay with checkpoints. Unset means true."""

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
    def shard_capacity(self) -> int:
        return -(-self.capacity // self.shards)
