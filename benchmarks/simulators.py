"""Whole runs on very fast and very slow simulators: env steps a second, and who takes the CPU."""

import argparse
import os
import time
from collections import Counter
from typing import Any

import numpy as np

from benchmarks import runs
from benchmarks.cpu_time import role_of
from benchmarks.report import report, scratch_run
from benchmarks.tasks.simulated import POOL_TASK, pool
from repertory.driver.state import GROWN_UP_S

WINDOW_S = 15
UNPACED = "--set pacing.samples_per_insert=null"


def bare_pool_steps_per_s(copies: int) -> float:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})  # The pool's thread inherits it.
    env, actions = pool(0, False, copies), np.random.default_rng(0).integers(3, size=(64, copies))
    env.reset()
    started, rounds = time.perf_counter(), 3_000_000 // copies
    for step in range(rounds):
        env.step(actions[step % len(actions)])
    elapsed_s = time.perf_counter() - started
    os.sched_setaffinity(0, cores)
    return rounds * copies / elapsed_s


def _start(arguments: str, revision: str | None) -> runs.LiveRun:
    options = runs.source_of(revision)
    options["env"]["PYTHONPATH"] += f"{os.pathsep}{runs.ROOT / 'benchmarks' / 'tasks'}"
    return runs.LiveRun(arguments.split(), scratch_run("simulators"), **options)


def steady(arguments: str, revision: str | None = None) -> dict[str, float]:
    """Rates, and each role's share of two cores, once the run is under way."""
    with _start(f"{arguments} --time-limit 300", revision) as run:

        def look() -> tuple[dict[str, Any], Counter[str]]:
            summary, spent = runs.summary(run.dir), Counter[str]()
            roles = {worker["pid"]: worker["role"] for worker in summary["workers"]}
            for process in run.processes():
                role = roles.get(process.pid) or role_of(process, run.process.pid)
                spent[role] += sum(process.cpu_times()[:2])
            return summary, spent

        runs.eventually(lambda: (run.dir / "summary.json").exists(), 120)
        runs.eventually(lambda: runs.summary(run.dir)["eval_return"] is not None, 120)
        runs.eventually(lambda: runs.summary(run.dir)["wall_s"] > GROWN_UP_S, 120)
        before, spent_before = look()
        time.sleep(WINDOW_S)
        after, spent = look()
    span_s = after["wall_s"] - before["wall_s"]
    shares = {role: (spent[role] - spent_before[role]) / WINDOW_S / 2 for role in spent}
    working = {role: shares.pop(role, 0.0) for role in ("learner", "actor", "evaluator")}
    counts = {f"{key}/s": (after[key] - before[key]) / span_s for key in ("env_steps", "updates")}
    parts = {role: shares.get(role, 0.0) for role in ("driver", "shard")}
    return counts | working | parts | {"driver, Ray and shard": sum(shares.values())}


def first_minute(revision: str | None) -> dict[str, Any]:
    with _start("--env simulated:Sleepy --time-limit 60", revision) as run:
        runs.eventually(lambda: (run.dir / "summary.json").exists(), 120)
        waits = "the last evaluation"
        runs.eventually(lambda: run.process.poll() is not None or waits in run.output, 200)
        summary = runs.summary(run.dir)
    return {key: summary[key] for key in ("env_steps", "updates", "actors", "episode_return")}


def main(cases: list[str], revision: str | None) -> None:
    sides = [None, *[revision] * bool(revision)]
    rows = []
    for copies in (1024, 8192) if "pool" in cases else ():
        bare = bare_pool_steps_per_s(copies)
        for side in sides[: 2 if copies == 1024 else 1]:
            named = f"--env envpool/{POOL_TASK} --set actors.envs={copies}"
            made = f"--env simulated:pool --set env.kwargs.copies={copies}"
            row = steady(f"{made if side else named} {UNPACED}", side)
            label = f"{POOL_TASK}, {copies} copies, {side or 'today'}"
            rows.append({"run": label, **row, "ours / bare": row["env_steps/s"] / bare})
    for side in sides if "cheetah" in cases else ():
        rows.append(
            {"run": f"HalfCheetah, {side or 'today'}", **steady("--env HalfCheetah-v5", side)}
        )
    if rows:
        report("simulators", rows)
    if "sleepy" in cases:
        report("sleepy", [{"run": side or "today", **first_minute(side)} for side in sides])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["pool", "cheetah", "sleepy"]
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--revision", type=runs.commit_of, help="also run this git revision")
    main(**vars(parser.parse_args()))
