"""The present state of a run. The loop writes it, and displays and servers read it."""

import itertools
import time
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from protos.replay_pb2 import ShardStats
from repertory.store.checkpoints import Totals

SUMMARY_FORMAT = 1
RATE_WINDOW_S = 5.0
RECENT_EPISODES = 50
# A role that waits for this share of its time is being held up.
HELD_UP = 0.15

# (role, cause). `pacing` is a pause for the other side, `replay` a wait for a shard, and `cpu` a
# wait for a core.
WAITS = tuple(itertools.product(("actor", "learner"), ("pacing", "replay", "cpu")))


class _Mark(NamedTuple):
    at: float
    env_steps: int
    updates: int
    waited_s: dict[tuple[str, str], float]


@dataclass
class Progress:
    totals: Totals
    status: str = "starting"
    reason: str | None = None
    algorithm: str = "auto"
    device: str | None = None
    batch_size: int = 0
    actors: int = 0
    pending_actors: int = 0
    starting_workers: int = 0
    shard_addresses: list[str] = field(default_factory=list)
    workers: list[dict[str, Any]] = field(default_factory=list)
    # None for a shard that does not answer.
    shards: dict[int, ShardStats | None] = field(default_factory=dict)
    learning: dict[str, float] = field(default_factory=dict)
    gpu: dict[str, float] = field(default_factory=dict)
    returns: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    lengths: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    # Of one actor on average, and of the learner.
    waited_s: dict[tuple[str, str], float] = field(
        default_factory=lambda: dict.fromkeys(WAITS, 0.0)
    )
    noise_scale: float = 0.0
    noise_multiplier: float = 1.0
    policy_lag: int = 0
    dropped_episodes: int = 0
    lost_rows: int = 0
    checkpoint_age_s: float = 0.0
    time_left_s: float | None = None
    metrics_url: str | None = None
    control_address: str | None = None

    # Over the last `RATE_WINDOW_S`.
    env_steps_per_s: float = 0.0
    updates_per_s: float = 0.0
    wait_shares: dict[tuple[str, str], float] = field(
        default_factory=lambda: dict.fromkeys(WAITS, 0.0)
    )
    _marks: deque[_Mark] = field(default_factory=deque)

    def measure_rates(self) -> None:
        now = _Mark(
            time.monotonic(), self.totals.env_steps, self.totals.updates, dict(self.waited_s)
        )
        self._marks.append(now)
        while len(self._marks) > 2 and now.at - self._marks[1].at >= RATE_WINDOW_S:
            self._marks.popleft()
        then = self._marks[0]
        if span := now.at - then.at:
            self.env_steps_per_s = (now.env_steps - then.env_steps) / span
            self.updates_per_s = (now.updates - then.updates) / span
            self.wait_shares = {
                k: min(1, (now.waited_s[k] - then.waited_s[k]) / span) for k in WAITS
            }

    @property
    def replay_size(self) -> int:
        return sum(stats.size for stats in list(self.shards.values()) if stats)

    @property
    def episode_return(self) -> float | None:
        return fmean(returns) if (returns := list(self.returns)) else None

    @property
    def episode_length(self) -> float | None:
        return fmean(lengths) if (lengths := list(self.lengths)) else None

    @property
    def samples_per_insert(self) -> float | None:
        rate = self.env_steps_per_s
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

    def summary(self) -> dict[str, Any]:
        totals = self.totals
        return {
            "format": SUMMARY_FORMAT,
            "status": self.status,
            "reason": self.reason,
            "algo": self.algorithm,
            "env_steps": totals.env_steps,
            "updates": totals.updates,
            "wall_s": round(totals.wall_s, 3),
            "eval_return": totals.eval_return,
            "episode_return": self.episode_return,
            "env_steps_per_s": round(self.env_steps_per_s, 1),
            "updates_per_s": round(self.updates_per_s, 1),
            "bottleneck": self.bottleneck,
            "actors": self.actors,
            "pending_actors": self.pending_actors,
            "replay_size": self.replay_size,
            "lost_rows": self.lost_rows,
            "weights_version": totals.weights_version,
            "noise_multiplier": self.noise_multiplier,
            "device": self.device,
            "restarts": dict(totals.restarts),
            "workers": self.workers,
            "starting_workers": self.starting_workers,
            "shard_addresses": self.shard_addresses,
            "metrics_url": self.metrics_url,
            "control_address": self.control_address,
        }
