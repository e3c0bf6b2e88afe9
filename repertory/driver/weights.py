"""The driver's copy of what the learner has published: its weights, and a snapshot of its state."""

from typing import NamedTuple

from repertory.backends.clock import Clock
from repertory.config.plan import Plan
from repertory.driver.league import League
from repertory.driver.restore import StoredState
from repertory.driver.state import RunState
from repertory.protos.data import Arrays, Weights
from repertory.roles.messages import LearningReport

SNAPSHOT_EVERY_S = 4.0


class Version(NamedTuple):
    """Published weights, and the env steps that the run had made by then."""

    weights: Weights
    env_steps: int


class WeightStore:
    """Holds the newest weights for actors and the evaluator, and the newest snapshot for
    checkpoints and for the next learner. Both thereby outlive the learner that made them."""

    def __init__(self, plan: Plan, state: RunState, restored: StoredState, clock: Clock) -> None:
        self._state = state
        self._clock = clock
        self._has_random_warmup = plan.exploration.random_warmup
        self._has_asked_in_pause = False
        self._snapshot_asked_at = clock.now()
        self.newest: Version | None = None
        self.league = League(plan, restored.pool) if plan.spec.game else None
        self.snapshot = restored.snapshot
        self.initial_networks: Arrays | None = restored.initial_networks

    @property
    def is_untrained(self) -> bool:
        return self._state.updates == 0 and self.initial_networks is None

    @property
    def acts_at_random(self) -> bool:
        return self.is_untrained and self._has_random_warmup

    @property
    def for_acting(self) -> Weights | None:
        if self.acts_at_random or self.newest is None:
            return None
        return self.league.for_training(self.newest.weights) if self.league else self.newest.weights

    def for_evaluation(self, version: Version) -> Weights:
        return self.league.for_evaluation(version.weights) if self.league else version.weights

    def asks_for_snapshot(self, checkpoint_every_s: float) -> bool:
        """Whether the learner's next order should. It is true once in each interval, and once in a
        pause."""
        has_asked, self._has_asked_in_pause = self._has_asked_in_pause, self._state.is_paused
        if self._state.is_paused:
            return not has_asked
        now = self._clock.now()
        if is_due := now - self._snapshot_asked_at >= min(SNAPSHOT_EVERY_S, checkpoint_every_s):
            self._snapshot_asked_at = now
        return is_due

    def take(self, report: LearningReport) -> None:
        state = self._state
        if report.weights is not None and (report.updates or self.newest is None):
            weights = Weights(state.next_weights_version(), state.updates, report.weights)
            self.newest = Version(weights, state.env_steps)
        if report.snapshot is not None:
            self.snapshot = report.snapshot
