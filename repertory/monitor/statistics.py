"""Running statistics of the workers' reports. They are for show: no decision reads them."""

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from repertory.actors.envs.episodes import NO_EPISODES, Episodes, TaskReport, task_scores
from repertory.actors.evaluator import Evaluation
from repertory.diagnosis.history import NEW_SCORED_TASK, NEW_TRAINING_TASK
from repertory.monitor.status import WAITS, Measures, Moment, Record
from repertory.protos.replay_pb2 import ShardStats
from repertory.result import EvaluationReport
from repertory.roles.messages import LearningReport, RolloutReport
from repertory.store.changes import Change

RATE_WINDOW_S = 5.0
RECENT_EPISODES, RECENT_OF_A_TASK = 50, 20
# Episodes are recorded when the run has grown by this share, so that short runs get curves too.
EPISODE_RECORD_GROWTH = 0.005
# Of the episodes, records and latencies that may gather between two statuses.
_MAX_PENDING = 65_536


class _Mark(NamedTuple):
    at: Moment
    waited_s: dict[tuple[str, str], float]


class Statistics:
    """Takes each report as it comes, and gives `Measures` and records on demand."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm, self._batch_size = algorithm, 0
        self._rows_per_env_step = 1.0
        self._rollout = RolloutReport()
        self._learning: LearningReport | None = None
        self._shards: Mapping[int, ShardStats | None] = {}
        self._recent = NO_EPISODES
        self._recent_means: tuple[float | None, float | None, TaskReport] | None = None
        self._waited_s = dict.fromkeys(WAITS, 0.0)
        self._marks: deque[_Mark] = deque()
        self._policy_lag_updates = self._dropped_episodes = self._lost_rows = 0
        self._unrecorded = NO_EPISODES
        self._episodes_recorded_at = 0
        self._reports_success = False
        self._tasks: Collection[str] = ()
        self._recent_by_task: dict[str, Episodes] = {}
        self._task_scores: dict[str, dict[str, float]] = {}
        self._realized = self._realized_steps = 0.0
        self._changes: dict[str, Any] = {}
        self._change_counts: dict[str, int] = {}
        self._records: deque[Record] = deque(maxlen=_MAX_PENDING)
        self._latencies: deque[tuple[str, float]] = deque(maxlen=_MAX_PENDING)

    def note_algorithm(self, name: str, batch_size: int, rows_per_env_step: float) -> None:
        self._algorithm, self._batch_size = name, batch_size
        self._rows_per_env_step = rows_per_env_step

    @property
    def realized_q(self) -> float | None:
        return self._realized / self._realized_steps if self._realized_steps else None

    def note_rollout(
        self, report: RolloutReport, actors: int, now: Moment, tasks: Collection[str] = ()
    ) -> None:
        self._rollout, self._tasks = report, tasks
        if report.realized[1]:  # Over about as many steps as a learner's batches cover.
            fading = 0.5 ** (report.realized[1] / max(now.env_steps / 10, 1))
            self._realized = fading * self._realized + report.realized[0]
            self._realized_steps = fading * self._realized_steps + report.realized[1]
        self._latencies += report.latencies
        self._waited_s["actor", "replay"] += report.waited_s / max(1, actors)
        self._lost_rows += report.lost_rows
        self._dropped_episodes += len(report.faults)
        if report.policy_updates is not None:
            self._policy_lag_updates = now.updates - report.policy_updates
        if episodes := report.episodes:
            self._recent = Episodes.join([self._recent, episodes])[-RECENT_EPISODES:]
            self._unrecorded = Episodes.join([self._unrecorded, episodes])[-_MAX_PENDING:]
            self._recent_means = None
        if now.env_steps - self._episodes_recorded_at >= EPISODE_RECORD_GROWTH * now.env_steps:
            self.record_episodes(now)

    def note_learning(self, report: LearningReport) -> None:
        self._learning = report
        self._latencies += report.latencies
        self._waited_s["learner", "replay"] += report.waited_s

    def note_shards(self, stats: Mapping[int, ShardStats | None]) -> None:
        self._shards = dict(stats)

    def note_evaluation(self, report: EvaluationReport, evaluation: Evaluation) -> None:
        values = {"eval_return": report.mean_return, "eval_std_return": report.std_return}
        values |= {"eval_episodes": len(evaluation.returns), "eval_env_steps": evaluation.env_steps}
        values |= {"eval_saturation": round(evaluation.saturation, 4)}
        values |= _reported("eval", TaskReport(report.success_rate, report.info), report.tasks)
        self.record(Moment(report.env_steps, report.updates, report.wall_s), values)

    def note_changes(self, changes: Mapping[str, Change], now: Moment) -> None:
        """Each is recorded as `set/KEY`: its new value if that is a number, and else 1."""
        self.record_episodes(now)
        values = {}
        for key, change in changes.items():
            self._change_counts[key] = self._change_counts.get(key, 0) + 1
            self._changes[key] = "(hidden)" if change.is_secret else change.new
            values[f"set/{key}"] = float(change.new) if isinstance(change.new, int | float) else 1.0
        if any(change.shapes_returns for change in changes.values()):
            values[NEW_SCORED_TASK] = 1.0
        if any(
            k == "env.attributes" or (k.startswith("env.") and c.shapes_returns)
            for k, c in changes.items()
        ):
            values[NEW_TRAINING_TASK] = 1.0
        self.record(now, values)

    def note_wait(self, role: str, cause: str, duration_s: float) -> None:
        self._waited_s[role, cause] += duration_s

    def note_lost_rows(self, rows: int) -> None:
        self._lost_rows += rows

    def record(self, at: Moment, values: Mapping[str, float]) -> None:
        self._records.append(Record(at, values))

    def record_episodes(self, now: Moment) -> None:
        """Records the mean of the episodes that have ended since the last such record."""
        if episodes := self._unrecorded:
            values = {
                "episode_return": float(episodes.returns.mean()),
                "episode_length": float(episodes.lengths.mean()),
                "episode_std_return": float(episodes.returns.std()),
                "episode_count": len(episodes),
                "episode_terminated": float(episodes.terminated.mean()),
            }
            by_task = episodes.by_task(self._tasks)
            scores = task_scores(by_task)
            self.record(now, values | _reported("episode", self._task_report(episodes), scores))
            for task, own in by_task.items():
                earlier = self._recent_by_task.get(task, NO_EPISODES)
                self._recent_by_task[task] = Episodes.join([earlier, own])[-RECENT_OF_A_TASK:]
            self._task_scores = task_scores(dict(sorted(self._recent_by_task.items())))
            self._unrecorded, self._episodes_recorded_at = NO_EPISODES, now.env_steps

    def take_records(self) -> tuple[Record, ...]:
        records = tuple(self._records)
        self._records.clear()
        return records

    def take_latencies(self) -> tuple[tuple[str, float], ...]:
        latencies = tuple(self._latencies)
        self._latencies.clear()
        return latencies

    def measure(self, now: Moment) -> Measures:
        marks, waited_s, learning = self._marks, dict(self._waited_s), self._learning
        if not marks or now.wall_s > marks[-1].at.wall_s:  # In a pause, time stands still.
            marks.append(_Mark(now, waited_s))
        while len(marks) > 2 and now.wall_s - marks[1].at.wall_s >= RATE_WINDOW_S:
            marks.popleft()
        then = marks[0]
        span_s = max(now.wall_s - then.at.wall_s, 1e-9)
        mean_return, mean_length, task = self._recent_means = self._recent_means or self._means()
        figures = dict(learning.metrics) if learning else {}
        if "q_bound" in figures and self.realized_q is not None:
            figures["realized_q"] = self.realized_q
        return Measures(
            algorithm=self._algorithm,
            batch_size=self._batch_size,
            rows_per_env_step=self._rows_per_env_step,
            device=learning.device if learning else None,
            env_steps_per_s=(now.env_steps - then.at.env_steps) / span_s,
            updates_per_s=(now.updates - then.at.updates) / span_s,
            episode_return=mean_return,
            episode_length=mean_length,
            episode_success_rate=task.success_rate,
            episode_info=task.info,
            episode_tasks=self._task_scores,
            learning=figures,
            changes=dict(self._changes),
            change_counts=dict(self._change_counts),
            gpu=learning.gpu if learning else {},
            shards=self._shards,
            waited_s=waited_s,
            wait_shares={k: min(1, (waited_s[k] - then.waited_s[k]) / span_s) for k in WAITS},
            noise_scale=self._rollout.noise_scale,
            policy_lag_updates=self._policy_lag_updates,
            dropped_episodes=self._dropped_episodes,
            lost_rows=self._lost_rows,
        )

    def _means(self) -> tuple[float | None, float | None, TaskReport]:
        if not (recent := self._recent):
            return None, None, TaskReport(None, {})
        return float(recent.returns.mean()), float(recent.lengths.mean()), self._task_report(recent)

    def _task_report(self, episodes: Episodes) -> TaskReport:
        """Once a task has spoken of success, its silence means failure."""
        report = TaskReport.of(episodes)
        self._reports_success = self._reports_success or report.success_rate is not None
        is_silent = self._reports_success and report.success_rate is None
        return report._replace(success_rate=0.0) if is_silent else report


def _reported(
    phase: str, report: TaskReport, tasks: Mapping[str, Mapping[str, float]]
) -> dict[str, float]:
    """Under the journal's keys."""
    values = {} if report.success_rate is None else {f"{phase}_success_rate": report.success_rate}
    for task, own in tasks.items():
        values |= {f"{phase}_task/{task}/{k}": v for k, v in own.items() if k != "episodes"}
    return values | {f"{phase}_info/{key}": value for key, value in report.info.items()}
