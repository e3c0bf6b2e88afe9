"""Which numbers of actors a run can take, at its start and from `repertory scale`."""

from typing import Literal

from repertory.config.plan import Setup
from repertory.protos.support.errors import InputError
from repertory.replay_server.memory import available_bytes

# Memory of its own that an actor takes with the smallest environment.
LEAST_ACTOR_BYTES = 50e6


class ScaleLimits:
    """The control service calls `check` from its own thread. `is_local` is for one machine."""

    def __init__(self, setup: Setup, is_local: bool) -> None:
        self._setup = setup
        self._is_local = is_local
        self._actor_bytes = LEAST_ACTOR_BYTES
        self._live_actors = 0

    def note_fleet(self, live_actors: int) -> None:
        self._live_actors = live_actors

    def note_actor_memory(self, size_bytes: int) -> None:
        self._actor_bytes = max(LEAST_ACTOR_BYTES, size_bytes)

    def most(self) -> float:
        """On a cluster there is no limit, since actors that do not fit wait for a node."""
        if not self._is_local:
            return float("inf")
        return self._live_actors + available_bytes() // self._actor_bytes

    def check(self, actors: int | Literal["auto"]) -> None:
        if self._setup.run.inline:
            raise InputError("an inline run cannot be scaled")
        if self._setup.is_remote:
            raise InputError("a run with --env remote starts no actors. Use `repertory actor`")
        if actors == "auto":
            if not self._setup.is_paced:
                raise InputError("auto needs a pacing.samples_per_insert to follow")
        elif actors > (most := self.most()):
            needed_gb = (actors - self._live_actors) * self._actor_bytes / 1e9
            raise InputError(
                f"{actors:,} actors need at least {needed_gb:,.1f} GB more, and this machine has "
                f"{available_bytes() / 1e9:,.1f} GB available: {most:,.0f} would fill it"
            )
