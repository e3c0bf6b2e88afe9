"""The rate limiter: it holds the replay ratio (samples per insert) inside a band."""

import math

# Actors may lead by this many of the learner's turns, so that it never runs dry between reports.
LEAD_TURNS = 4


class RateLimiter:
    """Counts this invocation's env steps and updates, and says how many more each side may start.

    It has two stages. While the replay buffer is cold, that is, below `warmup_rows`, only actors
    work. Once it is warm, with E env steps and U updates since then, batch size B and a band
    low..high:

        the learner may go on while    U × B ≤ high × E
        actors may go on while         low × (E − in flight) ≤ (U + LEAD_TURNS × turn) × B

    "In flight" is what the actors need to stay busy, and "turn" the updates in one of the
    learner's turns. If the buffer turns cold again, E and U restart, so no loss is made up for in a
    burst.

    Where an env step makes several transitions, or a share of one, they count as the env steps that
    make them, and the band widens or narrows to match.
    """

    def __init__(
        self,
        band: tuple[float, ...] | None,
        batch_size: int,
        warmup_rows: int,
        rows_per_env_step: float = 1,
        starts_empty: bool = False,
    ) -> None:
        self._unit = batch_size / rows_per_env_step
        self._band = self._in_updates(band)
        # The env steps and the updates from which the band has held.
        self._band_from = 0, 0
        self._warmup_rows, self._rows_per_env_step = warmup_rows, rows_per_env_step
        self.env_steps = 0
        self.updates = 0
        self.is_warm = False
        self.turn_updates = 1.0
        self._origin_env_steps = self._in_env_steps(warmup_rows)
        # A late answer counts transitions whose steps are not yet reported, as if from a save.
        self._earliest_origin = math.ceil(warmup_rows / max(1, rows_per_env_step)) * starts_empty
        self._origin_updates = self._late_env_steps = 0
        self._settled_env_steps = -1
        # The env steps and the updates from which actors are held to the high end.
        self._held_from: tuple[int, int] | None = None

    def count(self, env_steps: int = 0, updates: int = 0) -> None:
        self.env_steps += env_steps
        self.updates += updates

    def set_band(self, band: tuple[float, ...] | None) -> None:
        """It holds from now on. Neither side makes up for the past."""
        if (new := self._in_updates(band)) == self._band:
            return
        self._band, self._held_from = new, None
        if self.updates:
            self._band_from = self.env_steps, self.updates
            self._origin_updates = self.updates
            self._origin_env_steps = max(self._origin_env_steps, self.env_steps)

    def cut_warmup(self, rows: int) -> None:
        """While the buffer is cold: it will be warm at this smaller size."""
        spared = self._in_env_steps(self._warmup_rows - rows)
        self._warmup_rows, self._earliest_origin = rows, max(0, self._earliest_origin - spared)

    def observe_replay(self, size: int, env_steps_then: int, unstored_rows: int = 0) -> None:
        """`env_steps_then` and `unstored_rows`, which actors held, are from when it was asked."""
        missing, held = map(self._in_env_steps, (self._warmup_rows - size, unstored_rows))
        if size < self._warmup_rows:
            self._origin_env_steps = env_steps_then + missing
            # Held transitions may have earned their updates already, before the buffer was lost.
            spent = self._env_steps_spent_on(self.updates)
            self._late_env_steps = min(held, max(0, env_steps_then - spent))
            self._origin_updates = self.updates
        elif not self.is_warm:
            # Transitions that were only held up earn their updates. Those from a save earn none.
            filled_at = env_steps_then - held + missing
            origin = max(self._origin_env_steps - self._late_env_steps, filled_at)
            self._origin_env_steps = min(self._origin_env_steps, origin, env_steps_then)
        # An old answer may be from before env steps that have earned their updates since.
        used = self._env_steps_spent_on(self._origin_updates)
        self._origin_env_steps = max(self._origin_env_steps, self._earliest_origin, used)
        self.is_warm = size >= self._warmup_rows
        # Transitions that actors still hold may yet make the buffer warm.
        self._settled_env_steps = env_steps_then if self.is_warm or not unstored_rows else -1

    def hold_high(self, is_wanted: bool) -> None:
        """Actors that were added because the learner waited must only end its wait. If they went on
        to the low end, more cores would mean fewer updates for each env step."""
        is_held = is_wanted and self.is_warm
        self._held_from = (self._held_from or (self.env_steps, self.updates)) if is_held else None

    def observe_turn(self, updates: float) -> None:
        """Takes the number of updates that the learner can make in one turn."""
        self.turn_updates = max(1.0, updates)

    def env_steps_allowed(self, in_flight: int) -> float:
        """`in_flight` is the env steps that the live actors together need in order to stay busy."""
        lead = self._origin_env_steps + in_flight - self.env_steps
        if self._band is None:
            # Free actors still wait for a learner to exist, or they could spend the whole budget.
            return math.inf if self.updates else lead
        updates = self.updates + LEAD_TURNS * self.turn_updates
        allowed = lead + (updates - self._origin_updates) / self._band[0]
        if self._held_from and self.is_warm:
            steps_then, updates_then = self._held_from
            earned = (updates - updates_then) / self._band[1]
            return min(allowed, steps_then + in_flight + earned - self.env_steps)
        return allowed

    def updates_allowed(self) -> float:
        """Further updates that keep the ratio under the band's high end."""
        if not self.is_warm:
            return 0
        return math.inf if self._band is None else self._updates_due(self._band[1])

    def updates_owed(self) -> float:
        """Further updates that the ratio needs to reach the band's low end."""
        return self._updates_due(self._band[0]) if self._band and self.is_warm else 0

    def is_settled(self) -> bool:
        """Whether the buffer has been seen since the last env step, and no update is owed."""
        return self._settled_env_steps == self.env_steps and self.updates_owed() < 1

    def _in_updates(self, band: tuple[float, ...] | None) -> tuple[float, float] | None:
        """Per env step."""
        return None if band is None else (band[0] / self._unit, band[-1] / self._unit)

    def _env_steps_spent_on(self, updates: int) -> int:
        steps_then, updates_then = self._band_from
        return steps_then + math.ceil((updates - updates_then) / self._band[1]) if self._band else 0

    def _in_env_steps(self, rows: int) -> int:
        return math.ceil(rows / self._rows_per_env_step)

    def _updates_due(self, per_env_step: float) -> float:
        earned = (self.env_steps - self._origin_env_steps) * per_env_step
        return earned - (self.updates - self._origin_updates)
