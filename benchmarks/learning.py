"""Trains through the whole distributed system, then scores each policy on fresh episodes.

With no arguments it runs every case. Otherwise it runs those that match, such as 'pendulum-*'.
"""

import argparse
import sys
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import runs
from benchmarks.report import RESULTS, report, scratch_run
from repertory import load_curves, plotting
from repertory.replay_server.settings import ReplaySettings


class Case(NamedTuple):
    arguments: str
    seeds: int = 3
    episodes: int = 100


CONTINUOUS = ("td3", "sac", "d3pg", "ddpg")
DEFAULTS_TASKS = {
    "InvertedPendulum-v5": 20,
    "InvertedDoublePendulum-v5": 20,
    "Reacher-v5": 20,
    "Hopper-v5": 30,
}
CASES = {
    **{
        f"pendulum-{algo}": Case(
            f"--env Pendulum-v1 --algo {algo} --actors 2 --shards 2 --time-limit 45", episodes=1000
        )
        for algo in CONTINUOUS
    },
    **{
        f"defaults-{env}-{algo}": Case(f"--env {env} --algo {algo} --time-limit {limit}", 1, 20)
        for env, limit in DEFAULTS_TASKS.items()
        for algo in CONTINUOUS
    },
    "cartpole-dqn": Case("--env CartPole-v1 --algo dqn --stop-return 500 --time-limit 100"),
    "cartpole-rainbow": Case("--env CartPole-v1 --algo rainbow --stop-return 500 --time-limit 100"),
    "acrobot-rainbow": Case("--env Acrobot-v1 --algo rainbow --stop-return -80 --time-limit 100"),
    "pendulum-d4pg": Case("--env Pendulum-v1 --algo d4pg --time-limit 20", episodes=1000),
    "mountaincar-ddpg": Case("mountaincar-ddpg --stop-return 92 --time-limit 160"),
    "lunarlander-sac": Case("lunarlander-sac --stop-return 240 --time-limit 280"),
    "swingup-sac": Case("swingup-sac --stop-return 830 --time-limit 580", 1, 20),
    "catch-rainbow": Case("catch-rainbow --stop-return 1 --time-limit 580", 1),
    "breakout-rainbow": Case("breakout-rainbow --stop-return 9 --time-limit 580", 1),
    "spaces-taxi": Case("--env Taxi-v4 --time-limit 120", episodes=1000),
    "spaces-inventory": Case("--env examples.inventory:Inventory --time-limit 300"),
    "spaces-geared": Case("--env examples.geared_pendulum:make --time-limit 30"),
    "spaces-golf": Case("--env examples.golf:Golf --time-limit 60", episodes=10_000),
    "spaces-spread": Case("--env mpe2:mpe/simple_spread-v4 --time-limit 300", episodes=1000),
    "hopper-sac": Case("hopper-sac --stop-return 3100 --time-limit 580", 1, 20),
    "halfcheetah-sac-long": Case("halfcheetah-sac-long --time-limit 1180", 2, 20),
    # Inline, since at one update per env step the learner is all that takes time.
    **{
        name: Case(f"{name} --inline --env-steps 100000 --set eval.every_env_steps=50000", 3, 20)
        for name in ("halfcheetah-td3-paper", "halfcheetah-sac-paper")
    },
}


def first_return(run_dir: Path) -> float:
    """Of the episodes of the default warm-up, or else of the first to end."""
    steps, _, returns = load_curves(run_dir).episodes
    return float(returns[steps <= max(ReplaySettings().warmup_rows, steps[0])].mean())


def measure(name: str, case: Case) -> dict[str, Any]:
    row: dict[str, Any] = defaultdict(list, case=name)
    run_dirs = [scratch_run(f"{name}-{seed}") for seed in range(case.seeds)]
    for seed, run_dir in enumerate(run_dirs):
        arguments = [*case.arguments.split(), "--seed", str(seed), "--set", "replay.save=false"]
        timing = runs.train(arguments, run_dir)
        row["first step, s"].append(timing.first_step_s)
        row["seconds"].append(timing.exit_s)
        row["env steps"].append(runs.summary(run_dir)["env_steps"])
        row["first return"].append(first_return(run_dir))
        row["fresh return"].append(runs.fresh_return(run_dir, case.episodes))
    plotting.save(plotting.plot(*run_dirs, x="time"), RESULTS / f"{name}.png")
    print(dict(row), file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Cases: " + ", ".join(CASES))
    parser.add_argument("words", nargs="*", default=["*"])
    words = parser.parse_args().words
    chosen = {name: case for word in words for name, case in CASES.items() if fnmatch(name, word)}
    if not chosen:
        parser.error("no case has such a name")
    report("learning", [measure(name, case) for name, case in chosen.items()])


if __name__ == "__main__":
    main()
