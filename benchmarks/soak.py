"""A long run with a full replay buffer: how much each process and the object store grow in its last
three quarters. Each figure compares the medians of two one-minute windows."""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun

ARGUMENTS = (
    "--env Pendulum-v1 --algo sac --shards 2 --set replay.capacity=50000 "
    "--set replay.prioritized=true --set checkpoint.replay_every_s=60"
)
WINDOW_S, SAMPLE_EVERY_S = 60, 3


def megabytes(run: LiveRun) -> dict[str, float]:
    roles = {worker["pid"]: worker["role"] for worker in run.status()["workers"]}
    roles[run.process.pid], found = "driver", {}
    for process in run.processes():
        with suppress(psutil.Error):
            name = roles.get(process.pid) or process.name()
            memory = process.memory_info()
            # Shared pages are libraries and the object store, which has a figure of its own.
            found[f"{name} {process.pid}"] = (memory.rss - memory.shared) / 1e6
            if name == "raylet":
                files = Path(f"/proc/{process.pid}/fd").iterdir()
                stores = [file for file in files if "plasma" in file.readlink().name]
                found["object store"] = sum(f.stat().st_blocks for f in stores) * 512 / 1e6
    return found


def window(run: LiveRun, until_s: float) -> dict[str, float]:
    run.until(lambda status: status["wall_s"] >= until_s - WINDOW_S, until_s)
    samples = defaultdict(list)
    while run.status()["wall_s"] < until_s:
        for name, size in megabytes(run).items():
            samples[name].append(size)
        time.sleep(SAMPLE_EVERY_S)
    return {name: statistics.median(sizes) for name, sizes in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = 60 * parser.parse_args().minutes
    run_dir = scratch_run("soak")
    with LiveRun([*ARGUMENTS.split(), "--time-limit", 2 * seconds], run_dir) as run:
        early = window(run, seconds / 4)
        if run.status()["replay_size"] != 50_000:
            raise AssertionError("replay is not full yet")
        late = window(run, seconds)
        summary = run.stop()
    rows: list[dict[str, Any]] = [
        {
            "process": name,
            "MB": size,
            "then": late[name],
            "growth, %": 100 * (late[name] / size - 1),
        }
        for name, size in early.items()
        if size and name in late
    ]
    report("soak", rows)
    print({key: summary[key] for key in ("env_steps", "updates", "restarts")})


if __name__ == "__main__":
    main()
