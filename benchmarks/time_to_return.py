"""Seconds from the command to a return of 4,000 on HalfCheetah-v5, against SBX and
Stable-Baselines3, each with its own defaults and with the hyperparameters of our preset.

Repertory is timed to its exit, evaluations included. A peer is stopped at a multiple of our median,
and its remaining seeds are skipped once they cannot change its own.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import yaml

from benchmarks import runs
from benchmarks.race_peers import MARK, PEERS, TASK, Hyperparameters
from benchmarks.report import RESULTS, report, scratch_run
from repertory import load_curves

PRESET, SEEDS = "halfcheetah-sac", (41, 42, 43)
OURS = "Repertory"
BARE_STEPS = 20_000


def bare_steps_per_s() -> float:
    """How fast this core is: one environment, with random actions drawn beforehand."""
    env = gym.make(TASK)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(BARE_STEPS)]
    started = time.perf_counter()
    for action in actions:
        if env.step(action)[3]:
            env.reset()
    return BARE_STEPS / (time.perf_counter() - started)


def run_ours(revision: str | None, seed: int) -> dict[str, Any]:
    arguments = f"{PRESET} --stop-return {MARK} --time-limit 600 --seed {seed}"
    run_dir = scratch_run(f"{PRESET}-{revision or 'today'}-{seed}")
    started = time.monotonic()
    with runs.LiveRun(arguments.split(), run_dir, **runs.source_of(revision)) as run:
        summary = run.finish(900)
        exit_s = time.monotonic() - started
    # A run's own clock leaves out Python's start and exit.
    _, wall_s, returns = load_curves(run_dir).evaluations
    curve = list(zip(wall_s + exit_s - wall_s[-1], returns, strict=True))
    passed = "return reached" in summary["reason"]
    found = {"curve": curve, "passed": passed, "env steps": summary["env_steps"]}
    return found | {"updates": summary["updates"], "config": run_dir / "config.yaml"}


def like_for_like(ours: list[dict[str, Any]], ratio: float | None) -> Hyperparameters:
    """Those that our runs used. The preset paces within a range, so unless a `ratio` of samples to
    inserts is given, it is the median of those that they came to."""
    config = yaml.safe_load(ours[0]["config"].read_bytes())
    algo, warmup = config["algo"], config["replay"]["warmup_rows"]
    ratios = (run["updates"] * algo["batch_size"] / (run["env steps"] - warmup) for run in ours)
    return Hyperparameters(
        **{name: value for name, value in algo.items() if name in Hyperparameters._fields},
        envs=config["actors"]["count"] * config["actors"]["envs"],
        warmup=warmup,
        samples_per_insert=ratio or statistics.median(ratios),
    )


def run_peer(name: str, seed: int, limit_s: float, ours: Hyperparameters) -> dict[str, Any]:
    arguments = map(str, (name, seed, time.monotonic(), limit_s, json.dumps(ours)))
    command = [sys.executable, "-m", "benchmarks.race_peers", *arguments]
    return json.loads(subprocess.check_output(command, timeout=3 * limit_s + 600).splitlines()[-1])


def plot(curves: dict[str, list[Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for index, (trainer, seeds) in enumerate(curves.items()):
        for curve in seeds:
            (line,) = axes.plot(*zip(*curve, strict=True), ".-", color=f"C{index}")
        line.set_label(trainer)
    axes.axhline(MARK, color="black", linewidth=0.8)
    axes.set(title=f"SAC on {TASK}, a line a seed", xlabel="seconds", ylabel="evaluation return")
    axes.set_xlim(0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(RESULTS / "time-to-return.png")


def main(
    against: Sequence[str],
    seeds: Sequence[int],
    limit: float | None,
    ratio: float | None,
    revision: str | None,
) -> None:
    print(f"This core makes {bare_steps_per_s():,.0f} bare {TASK} steps a second", flush=True)
    rows: dict[str, Any] = defaultdict(lambda: defaultdict(list))
    curves = defaultdict(list)

    def note(trainer: str, found: dict[str, Any]) -> None:
        row, (seconds, last_return) = rows[trainer], found["curve"][-1]
        row["seconds"].append(seconds if found["passed"] else math.inf)
        row["env steps"].append(found["env steps"])
        row["last return"].append(last_return)
        curves[trainer].append(found["curve"])
        print(trainer, json.dumps(row), file=sys.stderr, flush=True)

    ours = []
    for seed in seeds:  # The two take turns, so that drift hits both alike.
        ours.append(run_ours(None, seed))
        note(OURS, ours[-1])
        if revision:
            note(f"{OURS} at {revision}", run_ours(revision, seed))
    if (our_s := statistics.median(rows[OURS]["seconds"])) == math.inf:
        raise SystemExit(f"{PRESET} did not reach {MARK}")
    print(hyperparameters := like_for_like(ours, ratio), flush=True)
    for name in against:
        row = rows[PEERS[name].title]
        limit_s = row["limit, s"] = (limit or PEERS[name].limit) * our_s
        for seed in seeds:
            if row["seconds"].count(math.inf) < len(seeds) / 2:
                note(PEERS[name].title, run_peer(name, seed, limit_s, hyperparameters))
    for row in rows.values():
        median_s = statistics.median((row["seconds"] + [math.inf] * len(seeds))[: len(seeds)])
        stopped = median_s == math.inf and "limit, s" in row
        row["times as long"] = (
            f"more than {row['limit, s'] / our_s:.3g}" if stopped else median_s / our_s
        )
    report("time-to-return", [{"trainer": trainer, **row} for trainer, row in rows.items()])
    plot(curves)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--limit", type=float, help="stop every peer at this multiple of our time")
    parser.add_argument("--ratio", type=float, help="the peers' samples per insert")
    parser.add_argument("--revision", type=runs.commit_of, help="also run this git revision")
    main(**vars(parser.parse_args()))
