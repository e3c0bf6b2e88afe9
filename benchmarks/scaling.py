"""How collection grows with actors when each env step sleeps 20 ms, and where `auto` settles."""

import shutil
import time
from itertools import groupby
from typing import Any

from benchmarks.report import RESULTS, report
from benchmarks.runs import LiveRun
from repertory.control.client import RunClient

ARGUMENTS = (
    "--env tests.envs:Counter --algo td3 --time-limit 600 --set env.kwargs.sleep_s=0.02 "
    "--set actors.envs=1 --set replay.warmup_rows=100"
)
MEASURE_S, WATCH_S = 15, 90


def start(name: str, *arguments: Any) -> LiveRun:
    run_dir = RESULTS / "runs" / name
    shutil.rmtree(run_dir, ignore_errors=True)
    return LiveRun([*ARGUMENTS.split(), *arguments], run_dir)


def env_steps_per_s(run: LiveRun, actors: int) -> float:
    RunClient(str(run.dir)).scale(actors)
    run.until(lambda status: status["actors"] == actors, 180)
    run.until_learning()
    before = run.status()
    time.sleep(MEASURE_S)
    after = run.status()
    return (after["env_steps"] - before["env_steps"]) / (after["wall_s"] - before["wall_s"])


def main() -> None:
    with start("scaling", "--actors", 1) as run:
        run.until_learning()
        one, sixteen = env_steps_per_s(run, 1), env_steps_per_s(run, 16)
        run.stop()
    with start("auto", "--actors", "auto", "--set", "actors.max_count=16") as run:
        run.until_learning()
        counts = []
        for _ in range(WATCH_S):
            status = run.status()
            counts.append(status["actors"] + status["pending_actors"])
            time.sleep(1)
        run.stop()
    history = [f"{count} for {len(list(seconds))} s" for count, seconds in groupby(counts)]
    row = {"1 actor, steps/s": one, "16 actors": sixteen, "ratio": sixteen / one, "auto": history}
    report("scaling", [row])


if __name__ == "__main__":
    main()
