"""Trains through the whole distributed system, then scores each policy on fresh episodes.

With no arguments it runs every case. Otherwise it runs those whose name holds one of them.
"""

import argparse
import shutil
import sys
from typing import Any, NamedTuple

from benchmarks import runs
from benchmarks.report import RESULTS, report


class Case(NamedTuple):
    arguments: str
    seeds: int = 3
    episodes: int = 100


CONTINUOUS = ("td3", "sac", "d3pg", "ddpg")
CASES = {
    **{
        f"pendulum-{algo}": Case(
            f"--env Pendulum-v1 --algo {algo} --actors 2 --shards 2 --time-limit 45"
        )
        for algo in CONTINUOUS
    },
    **{
        f"defaults-{env}-{algo}": Case(f"--env {env} --algo {algo} --time-limit {limit}", 1, 20)
        for env, limit in [("InvertedDoublePendulum-v5", 20), ("Reacher-v5", 20), ("Hopper-v5", 30)]
        for algo in CONTINUOUS
    },
    "halfcheetah-sac": Case("halfcheetah-sac --stop-return 4000 --time-limit 120", episodes=20),
    "cartpole-dqn": Case("--env CartPole-v1 --algo dqn --stop-return 500 --time-limit 110"),
    "cartpole-rainbow": Case("--env CartPole-v1 --algo rainbow --stop-return 500 --time-limit 110"),
    "acrobot-rainbow": Case("--env Acrobot-v1 --algo rainbow --stop-return -80 --time-limit 110"),
    "pendulum-d4pg": Case("--env Pendulum-v1 --algo d4pg --time-limit 20"),
    "mountaincar-ddpg": Case("mountaincar-ddpg --stop-return 92 --time-limit 170"),
    "lunarlander-sac": Case("lunarlander-sac --stop-return 240 --time-limit 290"),
    "swingup-sac": Case("swingup-sac --stop-return 830 --time-limit 590", 1, 20),
    "catch-rainbow": Case("catch-rainbow --stop-return 1 --time-limit 590", 1),
    "breakout-rainbow": Case("breakout-rainbow --stop-return 10 --time-limit 590", 1),
    "hopper-sac": Case("hopper-sac --stop-return 3100 --time-limit 590", 1, 20),
}


def measure(name: str, case: Case) -> dict[str, Any]:
    row: dict[str, Any] = {"case": name, "seconds": [], "env steps": [], "fresh return": []}
    for seed in range(case.seeds):
        run_dir = RESULTS / "runs" / f"{name}-{seed}"
        shutil.rmtree(run_dir, ignore_errors=True)
        arguments = [*case.arguments.split(), "--seed", str(seed), "--set", "replay.save=false"]
        row["seconds"].append(runs.train(arguments, run_dir, timeout_s=3600))
        row["env steps"].append(runs.summary(run_dir)["env_steps"])
        row["fresh return"].append(runs.fresh_return(run_dir, case.episodes))
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Cases: " + ", ".join(CASES))
    parser.add_argument("words", nargs="*", default=[""])
    words = parser.parse_args().words
    chosen = {name: case for name, case in CASES.items() if any(word in name for word in words)}
    if not chosen:
        parser.error("no case has such a name")
    report("learning", [measure(name, case) for name, case in chosen.items()])


if __name__ == "__main__":
    main()
