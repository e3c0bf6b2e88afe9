"""How many actors a run has: the number that `--actors auto` wants, and the most that fit."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from repertory.config.plan import Setup
from repertory.machine import available_bytes
from repertory.protos.support.errors import InputError

WINDOW_S = 3.0
# Grow when the learner waits for this share of its time, and by at most this factor.
STARVED, MAX_GROWTH = 0.05, 4
# Actors that pause for less of their time are at their limit.
FLAT_OUT = 0.10
# Shrink only as far as leaves the others this busy. The gap to 1 is what prevents oscillation.
TARGET_LOAD = 0.85
# New actors must add this share of what the old ones each made. If not, they share something that
# is used up, such as a server or the cores, and no more are tried for a while.
LEAST_GAIN, RETRY_AFTER_S = 0.25, 120.0
# Memory of its own that an actor takes with the smallest environment.
LEAST_ACTOR_BYTES = 50e6
# For actors that wait for their simulators. Each still costs the driver and Ray a little.
MAX_ACTORS_PER_CORE = 16


def wanted_actors(count: int, learner_wait: float, actor_pause: float) -> int:
    """The waits are shares of a window in which `count` actors were all at work."""
    if learner_wait > STARVED and actor_pause < FLAT_OUT:
        return math.ceil(count / max(1 - learner_wait, 1 / MAX_GROWTH))
    return min(count, math.ceil(count * (1 - actor_pause) / TARGET_LOAD))


class Load(NamedTuple):
    """The actors at work, which is 0 while the fleet cannot be judged, and running totals."""

    at: float
    working: int
    is_warm: bool
    env_steps: int
    learner_waited_s: float
    actor_paused_s: float


class Autoscaler:
    """Sets `count` from how long each side has waited for the other, in windows in which the
    number of actors at work did not change, and nor did the warm-up end."""

    def __init__(self, low: int, count: int) -> None:
        self.count = max(low, count)
        self._low = low
        self._start: Load | None = None
        # Before the last growth: the actors, and their env steps a second.
        self._before: tuple[int, float] | None = None
        self._retry_at = 0.0
        # One actor's env steps a second, when they were last at their limit.
        self._full_rate = 0.0

    def observe(self, load: Load, most: Callable[[], float]) -> None:
        if (start := self._start) is None or not load.working or load[1:3] != start[1:3]:
            self._start = load
        elif (span_s := load.at - start.at) >= WINDOW_S:
            self._start, (before, self._before) = load, (self._before, None)
            rate, learner_wait, actor_pause = (
                (now - then) / span_s for now, then in zip(load[3:], start[3:], strict=True)
            )
            wanted = wanted_actors(load.working, learner_wait, actor_pause)
            if actor_pause < FLAT_OUT:
                self._full_rate = rate / load.working
            elif self._full_rate:  # Actors that share a core look busier than they need be.
                wanted = min(wanted, math.ceil(rate / self._full_rate / TARGET_LOAD))
            has_grown = before and load.working > before[0] and actor_pause < FLAT_OUT
            if before and has_grown and not _has_paid(*before, load.working, rate):
                wanted, self._retry_at = before[0], load.at + RETRY_AFTER_S
            elif wanted > load.working:
                room = most() if rate and load.at >= self._retry_at else 0
                wanted = max(load.working, int(min(wanted, room)))
                self._before = (load.working, rate) if wanted > load.working else None
            self.count = max(self._low, wanted)


def _has_paid(actors_before: int, rate_before: float, actors: int, rate: float) -> bool:
    return rate - rate_before >= LEAST_GAIN * (actors - actors_before) * rate_before / actors_before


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

    def most_worth_having(self, cores: float, busy_share: float) -> float:
        """On one machine, for actors that each want a core for `busy_share` of their time. They
        leave half of the free memory to the replay buffer."""
        by_cores = round(cores / max(busy_share, 1 / MAX_ACTORS_PER_CORE))
        return min(by_cores, (self._live_actors + self.most()) // 2)

    def check(self, actors: int | Literal["auto"]) -> None:
        if self._setup.run.inline:
            raise InputError("an inline run cannot be scaled")
        if self._setup.is_remote:
            raise InputError("a run with --env remote starts no actors. Use `repertory actor`")
        if actors != "auto" and actors > (most := self.most()):
            needed_gb = (actors - self._live_actors) * self._actor_bytes / 1e9
            raise InputError(
                f"{actors:,} actors need at least {needed_gb:,.1f} GB more, and this machine has "
                f"{available_bytes() / 1e9:,.1f} GB available: {most:,.0f} would fill it"
            )
