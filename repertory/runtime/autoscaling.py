"""Chooses the number of actors for `--actors auto`."""

import math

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


class Autoscaler:
    """Judges only windows in which the fleet did not change."""

    def __init__(self, low: int, high: int) -> None:
        self.count = low
        self._limits = low, high
        self._window: tuple[float, float, float] | None = None

    def observe(
        self, now: float, steady: bool, learner_waited_s: float, actor_paused_s: float
    ) -> None:
        """The two times are running totals."""
        if not steady or self._window is None:
            self._window = (now, learner_waited_s, actor_paused_s) if steady else None
        elif (span := now - self._window[0]) >= WINDOW_S:
            learner_wait = (learner_waited_s - self._window[1]) / span
            actor_pause = (actor_paused_s - self._window[2]) / span
            self.count = wanted_actors(self.count, learner_wait, actor_pause, *self._limits)
            self._window = None
