"""Kills random roles while Pendulum trains, and reports recovery times and transitions lost.

Before each kill it reads every shard, and fails if a transition is duplicated, breaks Pendulum's
physics, or has gone from a shard that held it.
"""

import argparse
import os
import random
import signal
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun, fresh_return
from repertory.protos.data import Rows, concatenate
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink

ROLES = ("actor", "shard", "learner", "evaluator")
EPISODES = 200
ARGUMENTS = (
    "--env Pendulum-v1 --algo sac --time-limit 3000 --set algo.n_step=1 "
    "--set algo.gamma=0.99 --set replay.capacity=1e7 --set checkpoint.replay_every_s=10"
)


class ReplayAudit:
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._access = Access((run.dir / "token").read_text())
        self._seen: dict[int, np.ndarray] = {}

    def check(self) -> None:
        tables = []
        for address in self._run.status()["shard_addresses"]:
            incarnation, rows = self._read(address)
            if not rows:
                continue
            _check_physics(rows)
            table = np.column_stack([rows["obs.vector"], rows["action"]])
            before = self._seen.get(incarnation, table[:0])
            if not np.array_equal(table[: len(before)], before):
                raise AssertionError("a surviving shard has lost or changed transitions")
            self._seen[incarnation] = table
            tables.append(table)
        if tables:
            keys = np.concatenate(tables).view("V16").ravel()
            if duplicates := len(keys) - len(set(keys.tolist())):
                raise AssertionError(f"{duplicates} transitions are duplicated")

    def _read(self, address: str) -> tuple[int, Rows]:
        with closing(RemoteLink(address, self._access, timeout_s=30)) as link:
            stats, start, chunks = link.stats().result(), 0, []
            while start < stats.inserted:
                rows, _, start = link.export(start, 2**20).result()
                chunks.append(rows)
        return stats.incarnation, concatenate(chunks) if chunks else {}


def _check_physics(rows: Rows) -> None:
    cos, sin, speed = rows["obs.vector"].T
    angle, torque = np.arctan2(sin, cos), 2 * rows["action"][:, 0]
    next_speed = np.clip(speed + (15 * sin + 3 * torque) * 0.05, -8, 8)
    next_angle = angle + 0.05 * next_speed
    expected = np.column_stack([np.cos(next_angle), np.sin(next_angle), next_speed])
    np.testing.assert_allclose(rows["next_obs.vector"], expected, atol=1e-4)
    cost = angle**2 + 0.1 * speed**2 + 0.001 * torque**2
    np.testing.assert_allclose(rows["reward"], -cost, atol=1e-4)
    np.testing.assert_allclose(rows["discount"], 0.99)


def kill_and_recover(run: LiveRun, role: str, pid: int, shards: int) -> float:
    """Returns the seconds until the role is replaced and the learner has made an update since."""
    restarts, started = run.status()["restarts"][role], time.monotonic()
    os.kill(pid, signal.SIGKILL)
    run.until(lambda status: status["restarts"][role] > restarts)
    run.until(
        lambda status: not status["starting_workers"] and len(status["shard_addresses"]) == shards
    )
    run.until_learning()
    return time.monotonic() - started


def chaos(run_dir: Path, shards: int, kills: int, seed: int, env_steps: int = 0) -> dict[str, Any]:
    rng = random.Random(seed)
    # Every role has its turn once before any has a second.
    victims = [role for _ in range(kills) for role in rng.sample(ROLES, len(ROLES))][:kills]
    recoveries = defaultdict(list)
    with LiveRun([*ARGUMENTS.split(), "--shards", shards, "--seed", seed], run_dir) as run:
        run.until_learning()
        audit = ReplayAudit(run)
        for role in victims:
            time.sleep(rng.uniform(0, 2))
            audit.check()
            recoveries[role].append(kill_and_recover(run, role, rng.choice(run.pids(role)), shards))
        run.until(lambda status: status["env_steps"] >= env_steps, 200)
        audit.check()
        summary = run.stop()
        if "buffer is resident" not in run.output or "drawn by the shards" in run.output:
            raise AssertionError("a learner did without its copy of the replay buffer")
    return {
        "shards": shards,
        "restarts": sum(summary["restarts"].values()),
        **{f"slowest {role}, s": max(recoveries[role]) for role in ROLES if role in recoveries},
        "env steps": summary["env_steps"],
        "transitions lost": summary["env_steps"] - summary["replay_size"],
        "fresh return": fresh_return(run_dir, EPISODES),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--shards", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rows = []
    for shards in args.shards:
        run_dir = scratch_run(f"chaos-{shards}")
        rows.append(chaos(run_dir, shards, args.kills, args.seed))
    report("chaos", rows)


if __name__ == "__main__":
    main()
