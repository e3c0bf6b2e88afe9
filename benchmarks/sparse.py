"""Hindsight, demonstrations and memory, each beside the same run without it.

A run ends when its evaluations pass a mark, or at its time limit, and is then scored on fresh
episodes. Arguments such as 'cue-*' choose cases.
"""

import argparse
import os
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any

from benchmarks import maze, runs
from benchmarks.report import RESULTS, report, scratch_run

EPISODES = 200
_SUCCEEDS = "--stop-success 0.98 --set eval.episodes=50"
_BITS = f"--env examples.bit_flipping:BitFlipping --time-limit 240 {_SUCCEEDS}"
_MAZE = f"--env benchmarks.maze:make --set replay.hindsight=0 --time-limit 300 {_SUCCEEDS}"
_PARKING = "--env highway_env:parking-v0 --time-limit 900"
_PENDULUM = "--env examples.recall:pendulum --time-limit 300 --stop-return -180"
_CUE = f"--env examples.recall:Cue --set algo.memory=gru --time-limit 180 {_SUCCEEDS}"
CASES = {
    "bits": _BITS,
    "bits-without": f"{_BITS} --set replay.hindsight=0",
    "reach": f"--env gymnasium_robotics:FetchReach-v4 --time-limit 120 {_SUCCEEDS}",
    # Its steps take 10 ms, so its evaluations are shorter.
    "parking": f"{_PARKING} --stop-success 1 --set eval.episodes=20",
    "push": f"--env gymnasium_robotics:FetchPush-v4 --time-limit 1800 {_SUCCEEDS}",
    "maze": f"{_MAZE} --demos {maze.DATASET}",
    "maze-without": _MAZE,
    "pendulum": f"{_PENDULUM} --set algo.memory=gru",
    "pendulum-without": _PENDULUM,
    "cue-discrete": _CUE,
    "cue-continuous": f"{_CUE} --set env.kwargs.continuous=true",
}


def measure(name: str, seeds: Sequence[int]) -> dict[str, Any]:
    row: dict[str, Any] = defaultdict(list, case=name)
    for seed in seeds:
        arguments = f"{CASES[name]} --seed {seed} --set replay.save=false".split()
        run_dir, started = scratch_run(f"{name}-{seed}"), time.monotonic()
        with runs.LiveRun(arguments, run_dir) as run:
            row["env steps"].append(run.finish(2400)["env_steps"])
        row["seconds"].append(round(time.monotonic() - started))
        scores = runs.fresh_scores(run_dir, EPISODES)
        row["return"].append(scores["mean_return"])
        row["success rate"].append(scores.get("success_rate"))
        print(dict(row), file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Cases: " + ", ".join(CASES))
    parser.add_argument("words", nargs="*", default=["*"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(3))
    options = parser.parse_args()
    if not (names := [name for word in options.words for name in CASES if fnmatch(name, word)]):
        parser.error("no case has such a name")
    os.environ["MINARI_DATASETS_PATH"] = str(RESULTS.absolute() / "minari")
    if "maze" in names:
        maze.demonstrate()
    report("sparse", [measure(name, options.seeds) for name in names])


if __name__ == "__main__":
    main()
