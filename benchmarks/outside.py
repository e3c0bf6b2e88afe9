"""An outside actor on loopback: its env steps against a Ray actor's, and its steps in a silence."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.report import report, scratch_run
from benchmarks.runs import COMMAND, LiveRun, eventually

UNPACED = "--time-limit 600 --set pacing.samples_per_insert=null --set replay.save=false"
ROUNDS, MEASURE_S = 3, 10
PERIOD_S, SILENCE_S = 0.02, 20


class Robot(gym.Wrapper):
    """Pendulum at 50 Hz. It appends the time of each step to `log`."""

    def __init__(self, log: str) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self._log = Path(log).open("a", buffering=1)  # noqa: SIM115

    def step(self, action: Any) -> Any:
        time.sleep(PERIOD_S)
        print(time.monotonic(), file=self._log)
        return super().step(action)


@contextmanager
def outside_actor(run: LiveRun, *arguments: str) -> Iterator[None]:
    eventually((run.dir / "token").exists)
    command = [*COMMAND, "actor", str(run.dir), *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def env_steps_per_s(is_outside: bool) -> float:
    """Neither run evaluates while it is measured."""
    env = "remote" if is_outside else "HalfCheetah-v5 --actors 1 --set eval.every_env_steps=1e9"
    with (
        LiveRun(f"--env {env} {UNPACED}".split(), scratch_run("outside")) as run,
        outside_actor(run, "--env", "HalfCheetah-v5") if is_outside else nullcontext(),
    ):
        before = run.until(lambda status: status["updates"] > 1000)
        time.sleep(MEASURE_S)
        after = run.status()
    return (after["env_steps"] - before["env_steps"]) / (after["wall_s"] - before["wall_s"])


def through_a_silence() -> dict[str, float]:
    """The driver is frozen, and then goes on."""
    run_dir = scratch_run("robot")
    (log := run_dir.with_suffix(".steps")).unlink(missing_ok=True)
    robot = "--env", "benchmarks.outside:Robot", "--envs", "1", "--set", f"env.kwargs.log={log}"
    arguments = ["--env", "remote", "--set", "replay.warmup_rows=200"]
    with LiveRun(arguments, run_dir) as run, outside_actor(run, *robot):
        run.until(lambda status: status["updates"])
        time.sleep(6)
        began_at = time.monotonic()
        os.kill(run.process.pid, signal.SIGSTOP)
        time.sleep(SILENCE_S)
        os.kill(run.process.pid, signal.SIGCONT)
        time.sleep(10)
        summary = run.stop()
    times = np.loadtxt(log)
    gaps_s = np.diff(times[times > began_at])
    return {
        "longest gap, ms": 1000 * gaps_s.max(),
        "transitions lost": len(times) - summary["rows"],
    }


def main() -> None:
    rounds = [(env_steps_per_s(False), env_steps_per_s(True)) for _ in range(ROUNDS)]
    on_ray, outside = map(list, zip(*rounds, strict=True))
    row = {"Ray actor, steps/s": on_ray, "outside": outside}
    report("outside", [row | {"ratio": median(outside) / median(on_ray)} | through_a_silence()])


if __name__ == "__main__":
    main()
