"""The status: a frozen picture of a run at one moment, which is all that any sink sees."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from repertory.diagnosis.case import Finding
from repertory.protos.replay_pb2 import ShardStats
from repertory.store.checkpoints import Totals
from repertory.store.directory import LIVE_STATUSES

SUMMARY_FORMAT = 1
# A role that waits for this share of its time is being held up.
HELD_UP = 0.15

# (role, cause). `pacing` is a pause for the other side, `replay` a wait for a shard, and `cpu` a
# wait for a core.
WAITS = tuple(itertools.product(("actor", "learner"), ("pacing", "replay", "cpu")))

ByWait = Mapping[tuple[str, str], float]


def _no_waits() -> dict[tuple[str, str], float]:
    return dict.fromkeys(WAITS, 0.0)


class Moment(NamedTuple):
    """A point in a run, counted across resumes."""

    env_steps: int
    updates: int
    wall_s: float


class Record(NamedTuple):
    """One line of the run's history."""

    at: Moment
    values: Mapping[str, float]


class WorkerStatus(NamedTuple):
    role: str
    host: str
    pid: int


class OutsideStatus(NamedTuple):
    """An actor or evaluator outside Ray."""

    role: str
    host: str
    pid: int
    env_steps: int
    # How far the weights of its latest transitions trail the learner. None while it acts at random.
    lag_updates: int | None
    # The age of the oldest transition that it still holds, and how many it holds.
    lag_s: float
    queued_rows: int


class FleetStatus(NamedTuple):
    """The run's workers."""

    actors: int = 0
    pending_actors: int = 0
    starting_workers: int = 0
    workers: tuple[WorkerStatus, ...] = ()
    shard_addresses: tuple[str, ...] = ()
    outside: tuple[OutsideStatus, ...] = ()
    refusals: int = 0


class SaveStatus(NamedTuple):
    """How old each kind of save is. None for a kind that this run does not make."""

    checkpoint_age_s: float = 0.0
    replay_age_s: float | None = None
    mirror_age_s: float | None = None
    mirror_failures: int | None = None
    # The transitions for which the last save of the replay buffer found no room on the disk.
    unsaved_rows: int = 0


class Endpoints(NamedTuple):
    """Where the run can be reached."""

    metrics_url: str | None = None
    control_address: str | None = None


@dataclass(frozen=True)
class Measures:
    """What the workers' reports add up to. Rates and shares are over the last few seconds."""

    algorithm: str = "auto"
    batch_size: int = 0
    rows_per_env_step: float = 1.0
    device: str | None = None
    env_steps_per_s: float = 0.0
    updates_per_s: float = 0.0
    episode_return: float | None = None
    episode_length: float | None = None
    episode_success_rate: float | None = None
    episode_info: Mapping[str, float] = field(default_factory=dict)
    episode_tasks: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    learning: Mapping[str, float] = field(default_factory=dict)
    # The settings that this invocation has changed: their values, and how often.
    changes: Mapping[str, Any] = field(default_factory=dict)
    change_counts: Mapping[str, int] = field(default_factory=dict)
    gpu: Mapping[str, float] = field(default_factory=dict)
    # None for a shard that does not answer.
    shards: Mapping[int, ShardStats | None] = field(default_factory=dict)
    # Of one actor on average, and of the learner.
    waited_s: ByWait = field(default_factory=_no_waits)
    wait_shares: ByWait = field(default_factory=_no_waits)
    noise_scale: float = 0.0
    policy_lag_updates: int = 0
    dropped_episodes: int = 0
    lost_rows: int = 0

    @property
    def replay_size(self) -> int:
        return sum(stats.size for stats in self.shards.values() if stats)

    @property
    def samples_per_insert(self) -> float | None:
        rate = self.env_steps_per_s * self.rows_per_env_step
        return self.updates_per_s * self.batch_size / rate if rate else None

    @property
    def bottleneck(self) -> str:
        """The role that the others wait for, or else `cpu` if roles wait for cores, or `none`."""
        shares = self.wait_shares
        blame = {
            "replay": max(shares["actor", "replay"], shares["learner", "replay"]),
            "actors": shares["learner", "pacing"],
            "learner": shares["actor", "pacing"] - shares["learner", "replay"],
        }
        role = max(blame, key=blame.__getitem__)
        if blame[role] >= HELD_UP:
            return role
        return "cpu" if max(shares["actor", "cpu"], shares["learner", "cpu"]) >= HELD_UP else "none"


@dataclass(frozen=True)
class Status:
    """A snapshot of a run. `status` is `starting`, `running`, `paused`, `finished`, `stopped` or
    `failed`."""

    status: str = "starting"
    reason: str | None = None
    waiting_for: str | None = None
    totals: Totals = field(default_factory=Totals)
    fleet: FleetStatus = field(default_factory=FleetStatus)
    saves: SaveStatus = field(default_factory=SaveStatus)
    noise_multiplier: float = 1.0
    attributes: Mapping[str, Any] = field(default_factory=dict)
    time_left_s: float | None = None
    endpoints: Endpoints = field(default_factory=Endpoints)
    measures: Measures = field(default_factory=Measures)
    curves: Mapping[str, list[float]] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    # These two hold only what is new since the status before.
    records: tuple[Record, ...] = ()
    latencies: tuple[tuple[str, float], ...] = ()
    # Unix times of this invocation. The second is 0 until it has ended.
    started_at: float = 0.0
    ended_at: float = 0.0
    changed_at: Mapping[str, float] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        return self.status not in LIVE_STATUSES

    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        totals, fleet, measures = self.totals, self.fleet, self.measures
        return {
            "format": SUMMARY_FORMAT,
            "status": self.status,
            "reason": self.reason,
            "waiting_for": self.waiting_for,
            "algo": measures.algorithm,
            "env_steps": totals.env_steps,
            "rows": totals.rows,
            "updates": totals.updates,
            "wall_s": round(totals.wall_s, 3),
            "eval_return": totals.eval_return,
            "success_rate": totals.success_rate,
            "eval_info": dict(totals.eval_info),
            "eval_tasks": dict(totals.eval_tasks),
            "episode_length": measures.episode_length,
            "episode_return": measures.episode_return,
            "episode_success_rate": measures.episode_success_rate,
            "episode_info": dict(measures.episode_info),
            "episode_tasks": dict(measures.episode_tasks),
            "learning": dict(measures.learning),
            "curves": dict(self.curves),
            "findings": [asdict(each) for each in self.findings],
            "changes": dict(measures.changes),
            "time_left_s": self.time_left_s and round(self.time_left_s, 1),
            "wait_shares": {"_".join(key): round(v, 3) for key, v in measures.wait_shares.items()},
            "env_steps_per_s": round(measures.env_steps_per_s, 1),
            "updates_per_s": round(measures.updates_per_s, 1),
            "bottleneck": measures.bottleneck,
            "actors": fleet.actors,
            "pending_actors": fleet.pending_actors,
            "replay_size": measures.replay_size,
            "lost_rows": measures.lost_rows,
            "unsaved_rows": self.saves.unsaved_rows,
            "weights_version": totals.weights_version,
            "noise_multiplier": self.noise_multiplier,
            "attributes": dict(self.attributes),
            "device": measures.device,
            "restarts": dict(totals.restarts),
            "workers": [worker._asdict() for worker in fleet.workers],
            "outside_actors": [each._asdict() for each in fleet.outside],
            "starting_workers": fleet.starting_workers,
            "shard_addresses": list(fleet.shard_addresses),
            **self.endpoints._asdict(),
        }
