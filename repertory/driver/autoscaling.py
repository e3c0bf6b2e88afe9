"""The autoscaler: it chooses the number of actors for `--actors auto`."""

import math
from typing import NamedTuple

WINDOW_S = 3.0
# Grow when the learner waits for this share of its time.
STARVED = 0.10
# Shrink only as far as leaves the others this busy. The gap to 1 is what prevents oscillation.
TARGET_LOAD = 0.85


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
