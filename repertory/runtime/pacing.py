"""Holds the ratio of rows learned from to rows collected inside a band."""

import math

# Actors may lead by this many of the learner's turns, so that it never runs dry between reports.
LEAD_TURNS = 4


class Pacer:
    """Counts this invocation's work, and says how much more each side may start.

    The ratio is measured from an origin: the point at which replay is warm. Whenever replay is
    seen below its warm-up size, the origin moves, so no loss is made up for in a burst.
    """

    def __init__(self, band: tuple[float, ...] | None, batch_size: int, warmup_rows: int) -> None:
        # In updates per env step.
        self._band = None if band is None else (band[0] / batch_size, band[-1] / batch_size)
        self._warmup_rows = warmup_rows
        self.env_steps = 0
        self.updates = 0
        self.is_warm = False
        self._origin_env_steps = warmup_rows
        self._origin_updates = 0
        self._observed_env_steps = -1
        self.turn_updates = 1.0

    def observe_replay(self, size: int, env_steps_then: int) -> None:
        """`env_steps_then` is `env_steps` from the moment the shards were asked."""
        self._observed_env_steps = env_steps_then
        if size < self._warmup_rows:
            self._origin_env_steps = env_steps_then + self._warmup_rows - size
            self._origin_updates = self.updates
        elif not self.is_warm:
            self._origin_env_steps = min(self._origin_env_steps, env_steps_then)
        self.is_warm = size >= self._warmup_rows

    def observe_turn(self, updates: float) -> None:
        """How many updates the learner can make in one turn."""
        self.turn_updates = max(1.0, updates)

    def env_steps_allowed(self, in_flight_rows: int) -> float:
        """`in_flight_rows` is what the live actors together need in order to stay busy."""
        lead = self._origin_env_steps + in_flight_rows - self.env_steps
        if self._band is None:
            # Free actors still wait for a learner to exist, or they could spend the whole budget.
            return math.inf if self.updates else lead
        updates = self.updates - self._origin_updates + LEAD_TURNS * self.turn_updates
        return lead + updates / self._band[0]

    def updates_allowed(self) -> float:
        if not self.is_warm:
            return 0
        return math.inf if self._band is None else self._updates_due(self._band[1])

    def updates_owed(self) -> float:
        """Those that would bring the ratio up to the band."""
        return self._updates_due(self._band[0]) if self._band and self.is_warm else 0

    def is_settled(self) -> bool:
        """Whether every collected row has been seen in replay and learned from as it should be."""
        return self._observed_env_steps == self.env_steps and self.updates_owed() < 1

    def _updates_due(self, per_env_step: float) -> float:
        earned = (self.env_steps - self._origin_env_steps) * per_env_step
        return earned - (self.updates - self._origin_updates)
