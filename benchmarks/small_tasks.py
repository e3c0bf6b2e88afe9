"""Seconds from the command to a solved small task with `--env` alone.

A run of three times as long shows whether the task stays solved.
"""

import argparse
import math
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks import runs
from benchmarks.report import report, scratch_run

# Gymnasium's own thresholds. Pendulum has none, and the best policy's mean is about −140.
MARKS = {"Pendulum-v1": -200, "CartPole-v1": 475, "LunarLander-v3": 200}
EPISODES = 100
LIMIT_S = 300


class Outcome(NamedTuple):
    exit_s: float
    # The same, or infinite if the mark was not reached.
    solved_s: float
    fresh_return: float


def train(env: str, seed: int, limit_s: float, *, stops: bool = True) -> Outcome:
    arguments = f"--env {env} --seed {seed} --time-limit {limit_s:.0f} --set replay.save=false"
    arguments += f" --stop-return {MARKS[env]}" if stops else ""
    run_dir = scratch_run(f"{env}-{seed}")
    started = time.monotonic()
    with runs.LiveRun(arguments.split(), run_dir) as run:
        is_solved = "return reached" in run.finish(limit_s + 300)["reason"]
        exit_s = time.monotonic() - started
    return Outcome(exit_s, exit_s if is_solved else math.inf, runs.fresh_return(run_dir, EPISODES))


def measure(env: str, seeds: Sequence[int]) -> dict[str, Any]:
    row: dict[str, Any] = defaultdict(list, task=env)
    for seed in seeds:
        first = train(env, seed, LIMIT_S)
        longer = train(env, seed, 3 * first.exit_s, stops=False)
        row["seconds"].append(first.solved_s)
        row["return"].append(first.fresh_return)
        row["return after three times as long"].append(longer.fresh_return)
        print(dict(row), file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=MARKS, default=list(MARKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    options = parser.parse_args()
    report("small-tasks", [measure(env, options.seeds) for env in options.tasks])


if __name__ == "__main__":
    main()
