"""How many actors a run has: the number that `--actors auto` wants, and the most that fit."""

import math
from typing import Literal, NamedTuple

from repertory.config.plan import Setup
from repertory.machine import available_bytes
from repertory.protos.support.errors import InputError

WINDOW_S = 3.0
# Grow when the learner waits for this share of its time.
STARVED = 0.10
# Shrink only as far as leaves the others this busy. The gap to 1 is what prevents oscillation.
TARGET_LOAD = 0.85
# Memory of its own that an actor takes with the smallest environment.
LEAST_ACTOR_BYTES = 50e6


def wanted_actors(count: int, learner_wait: float, actor_pause: float, low: int, high: int) -> int:
    """The waits are shares of a window in which `count` actors were all at work."""
    if learner_wait > STARVED and actor_pause < STARVED:
        wanted = min(2 * count, math.ceil(count / max(1 - learner_wait, 1e-3)))
    else:
        wanted = min(count, math.ceil(count * (1 - actor_pause) / TARGET_LOAD))
    return max(low, min(high, wanted))


class _Totals(NamedTuple):
    at: float
    working: int
    learner_waited_s: float
    actor_paused_s: float


class Autoscaler:
    """Sets `count` from how long each side has waited for the other, in windows in which the
    number of actors at work did not change."""

    def __init__(self, low: int, high: int, count: int) -> None:
        self.count = max(low, min(high, count))
        self._limits = low, high
        self._start: _Totals | None = None

    def observe(
        self, now: float, working: int, learner_waited_s: float, actor_paused_s: float
    ) -> None:
        """The two times are running totals. `working` is 0 while the fleet cannot be judged."""
        end = _Totals(now, working, learner_waited_s, actor_paused_s)
        if (start := self._start) is None or not working or working != start.working:
            self._start = end
        elif (span_s := now - start.at) >= WINDOW_S:
            learner_wait = (learner_waited_s - start.learner_waited_s) / span_s
            actor_pause = (actor_paused_s - start.actor_paused_s) / span_s
            self.count = wanted_actors(working, learner_wait, actor_pause, *self._limits)
            self._start = end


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
