"""The state of a run: its counters, its phase, and how it ends."""

from enum import Enum, auto
from math import inf
from typing import Literal, NamedTuple

from repertory.actors.envs.episodes import Episodes
from repertory.backends.clock import Clock
from repertory.config.plan import Setup
from repertory.monitor.status import Moment
from repertory.protos.spec import MAX_TASKS, TASK
from repertory.result import EvaluationReport
from repertory.store.checkpoints import Totals

LEAST_TURN_SHARE, GROWN_UP_S = 0.3, 25.0


class Phase(Enum):
    STARTING = auto()  # The learner has not reported yet, so there is nothing to save.
    RUNNING = auto()
    ENDED = auto()  # All that could be saved has been.


class Ending(NamedTuple):
    """Why a run ends."""

    status: Literal["finished", "stopped", "failed"]
    reason: str
    # Only a run that ends on its budget takes the time for a last evaluation.
    on_budget: bool = False


class RunState:
    """The counters and the phase of one invocation. Only its methods change them."""

    def __init__(self, setup: Setup, totals: Totals, clock: Clock) -> None:
        self.follow(setup)
        self._totals = totals
        self._clock = clock
        # `wall_s` as it last stood still, and since when it has run, if it does.
        self._earlier_s = totals.wall_s
        self._running_since: float | None = clock.now()
        totals.invocations += 1
        self.phase = Phase.STARTING
        self.ending: Ending | None = None
        self.is_paused = False
        # As `wall_s` then was.
        self.first_step_s: float | None = None

    @property
    def env_steps(self) -> int:
        return self._totals.env_steps

    @property
    def env_steps_left(self) -> float:
        return (self.budget or inf) - self._totals.env_steps

    @property
    def updates(self) -> int:
        return self._totals.updates

    @property
    def offline_updates(self) -> int:
        return self._totals.offline_updates

    @property
    def offline_updates_left(self) -> int:
        return max(0, self.offline_budget - self.updates) if self.is_offline else 0

    @property
    def is_offline(self) -> bool:
        """Whether it learns from logged data alone: at first, or for good."""
        is_over = self.env_steps or (self._goes_live and self.updates >= self.offline_budget)
        return bool(self.offline_budget and not is_over)

    @property
    def wall_s(self) -> float:
        """It stands still while the run is paused."""
        since = self._running_since
        return self._earlier_s + (0 if since is None else self._clock.now() - since)

    @property
    def tasks(self) -> tuple[str, ...]:
        return self._totals.tasks

    @property
    def turn_share(self) -> float:
        """How much of their usual length turns have. A young policy changes fast, so that old
        weights cost it more than short turns do."""
        return min(1, max(LEAST_TURN_SHARE, self.wall_s / GROWN_UP_S))

    def moment(self) -> Moment:
        return Moment(self._totals.env_steps, self._totals.updates, self.wall_s)

    def totals(self) -> Totals:
        """A copy of all counters as they are now."""
        changed = {"wall_s": self.wall_s, "restarts": dict(self._totals.restarts)}
        return self._totals.model_copy(update=changed)

    def follow(self, setup: Setup) -> None:
        """Takes the budgets. Without a limit from the user, they follow the task."""
        self.budget, self.offline_budget = setup.run.env_step_budget, setup.offline.updates or 0
        self._goes_live = setup.run.has_live_limit

    def note_first_step(self) -> None:
        """The time limit counts from the first call."""
        if self.first_step_s is None:
            self.first_step_s = self.wall_s

    def pause(self, is_paused: bool) -> None:
        self.is_paused, self._earlier_s = is_paused, self.wall_s
        self._running_since = None if is_paused else self._clock.now()

    def note_tasks(self, episodes: Episodes) -> None:
        if TASK in episodes.texts and len(known := self._totals.tasks) < MAX_TASKS:
            names = dict.fromkeys((*known, *filter(None, episodes.texts[TASK].tolist())))
            self._totals.tasks = tuple(names)[:MAX_TASKS]

    def next_episode_block(self) -> int:
        self._totals.episode_blocks += 1
        return self._totals.episode_blocks - 1

    def count_rollout(self, env_steps: int, rows: int, episodes: int) -> None:
        self._totals.env_steps += env_steps
        self._totals.rows += rows
        self._totals.episodes += episodes

    def count_updates(self, updates: int) -> None:
        self._totals.offline_updates += updates * self.is_offline
        self._totals.updates += updates

    def count_restart(self, role: str) -> None:
        self._totals.restarts[role] += 1

    def next_weights_version(self) -> int:
        self._totals.weights_version += 1
        return self._totals.weights_version

    def note_evaluation(self, report: EvaluationReport) -> None:
        totals = self._totals
        totals.eval_return, totals.eval_tasks = report.mean_return, report.tasks
        totals.success_rate, totals.eval_info = report.success_rate, dict(report.info)

    def forget_evaluation(self) -> None:
        """For a change after which returns mean something else."""
        totals = self._totals
        totals.eval_tasks = {}
        totals.eval_return, totals.success_rate, totals.eval_info = None, None, {}

    def begin(self) -> None:
        self.phase = Phase.RUNNING

    def end(self, ending: Ending) -> None:
        """The first ending stands, except that a failure overrules any other kind."""
        if self.is_paused:
            self.pause(False)
        if self.ending is None or ending.status == "failed" != self.ending.status:
            self.ending = ending

    def conclude(self) -> None:
        self.phase, self._earlier_s, self._running_since = Phase.ENDED, self.wall_s, None
