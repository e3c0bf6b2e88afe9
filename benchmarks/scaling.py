"""How collection grows with actors when each env step sleeps 20 ms, and where `auto` settles."""

import subprocess
import time
from itertools import groupby
from typing import Any

from benchmarks.report import report, scratch_run
from benchmarks.runs import COMMAND, LiveRun
from repertory import connect

ARGUMENTS = (
    "--env tests.envs:Counter --algo td3 --time-limit 600 --set env.kwargs.sleep_s=0.02 "
    "--set actors.envs=1 --set replay.warmup_rows=100"
)
MEASURE_S, WATCH_S = 15, 90


def start(name: str, *arguments: Any) -> LiveRun:
    run_dir = scratch_run(name)
    return LiveRun([*ARGUMENTS.split(), *arguments], run_dir)


def env_steps_per_s(run: LiveRun, actors: int) -> float:
    connect(run.dir).scale(actors)
    run.until(lambda status: status["actors"] == actors, 180)
    run.until_learning()
    before = run.status()
    time.sleep(MEASURE_S)
    after = run.status()
    return (after["env_steps"] - before["env_steps"]) / (after["wall_s"] - before["wall_s"])


def slowest_command_s(run: LiveRun) -> float:
    seconds = []
    for words in ["--help"], ["status", run.dir], ["scale", run.dir, "1"], ["noise", run.dir, "1"]:
        started = time.monotonic()
        subprocess.run([*COMMAND, *words], check=True, capture_output=True, timeout=30)
        seconds.append(time.monotonic() - started)
    return max(seconds)


def main() -> None:
    with start("scaling", "--actors", 1) as run:
        run.until_learning()
        command_s = slowest_command_s(run)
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
    report("scaling", [row | {"slowest command, s": command_s}])


if __name__ == "__main__":
    main()
