"""The stop rule: when a signal, a command, the time limit or the budget ends the run."""

from math import inf, isfinite

from repertory.config.sections import RunSection
from repertory.driver.signals import SignalWatch
from repertory.driver.state import Ending, Phase, RunState
from repertory.driver.steering import Steering

# The clock counts only after this share of a time limit. One that is only a safeguard then leaves
# an inline run as it would be without it.
_CLOCK_GRACE = 0.1


class StopRule:
    """Decides when a run ends. It only reads, so any thread may ask it."""

    def __init__(
        self, settings: RunSection, state: RunState, signals: SignalWatch, steering: Steering
    ) -> None:
        self._state = state
        self._signals = signals
        self._steering = steering
        self._earlier_s, self._was_spent = state.wall_s, state.env_steps_left <= 0
        self.follow(settings)

    def follow(self, settings: RunSection) -> None:
        limit_s = settings.time_limit_s
        if limit_s and settings.time_limit_spans_resumes:
            limit_s = max(limit_s - self._earlier_s, 1e-3)
        self._settings, self._limit_s = settings, limit_s

    @property
    def requests(self) -> int:
        """How often the run has been asked to end. Each further request cuts one wait short."""
        return len(self._signals.received) + self._steering.stops

    @property
    def is_signalled(self) -> bool:
        """After a signal, SIGKILL may follow at any moment."""
        return bool(self._signals.received)

    @property
    def is_repeated(self) -> bool:
        return len(self._signals.received) > 1

    def interruption(self) -> Ending | None:
        """An ending that does not wait for the work under way."""
        if self._signals.received:
            return Ending("stopped", f"received {self._signals.received[0].name}")
        if self._steering.stops:
            return Ending("stopped", "asked to stop")
        if self._limit_left_s() <= 0 and self._state.phase is Phase.RUNNING:
            reason = f"reached the time limit of {self._settings.time_limit_s:g} s"
            return Ending("finished", reason, on_budget=True)
        return None

    def completion(self, is_settled: bool) -> Ending | None:
        """The budget's ending, once the learner has made the updates that it owes."""
        if (state := self._state).is_offline:
            is_over = state.phase is Phase.RUNNING and not state.offline_updates_left
            reason = f"reached {state.offline_budget:,} updates"
            return Ending("finished", reason, on_budget=True) if is_over else None
        if self._state.env_steps_left <= 0 and self._state.phase is Phase.RUNNING and is_settled:
            reason = f"reached {self._state.budget:,} env steps"
            if self._was_spent:
                reason += (
                    f" earlier: it has {self._state.env_steps:,}, and --env-steps counts them all"
                )
            return Ending("finished", reason, on_budget=True)
        return None

    def time_left_s(self, env_steps_per_s: float, updates_per_s: float) -> float | None:
        """While it is offline, that of those updates."""
        if self._state.is_offline:
            return self._state.offline_updates_left / updates_per_s if updates_per_s else None
        budget_s = self._state.env_steps_left / env_steps_per_s if env_steps_per_s else inf
        left_s = min(self._limit_left_s(), budget_s)
        return max(0, left_s) if isfinite(left_s) else None

    def share_left(self) -> float:
        """Of the whole run, earlier invocations included, from 1 to 0: by env steps or by the
        clock, whichever is lower. Offline updates have a schedule of their own."""
        if self._state.is_offline:
            return self._state.offline_updates_left / self._state.offline_budget
        shares = [1.0]
        if budget := self._state.budget:
            shares.append(self._state.env_steps_left / budget)
        if limit_s := self._limit_s:
            shares.append(self._limit_left_s() / (self._earlier_s + (1 - _CLOCK_GRACE) * limit_s))
        return max(0, min(shares))

    def has_spent(self, share: float) -> bool:
        """Whether this share of the time limit has passed."""
        return bool(self._limit_s and self._limit_left_s() <= (1 - share) * self._limit_s)

    def _limit_left_s(self) -> float:
        limit_s, began_s = self._limit_s, self._state.first_step_s
        return inf if not limit_s or began_s is None else began_s + limit_s - self._state.wall_s
