"""The updates that a whole run makes, and its CPU seconds by role."""

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun, summary

CASES = {"humanoid": "--env Humanoid-v5", "halfcheetah": "halfcheetah-sac --stop-return 4000"}
ROLES = ("learner", "actor", "evaluator", "shard", "driver", "raylet", "GCS", "fork server")
SAMPLE_EVERY_S = 0.25


def role_of(process: psutil.Process, driver: int) -> str:
    """Of a process that is not a worker. Ray's agents and its log monitor count as `other`."""
    if process.pid == driver:
        return "driver"
    if process.ppid() == driver and "import serve" in " ".join(process.cmdline()):
        return "fork server"
    return {"raylet": "raylet", "gcs_server": "GCS"}.get(process.name(), "other")


def measure(case: str, seconds: float) -> dict[str, Any]:
    arguments = f"{CASES[case]} --seed 41 --time-limit {seconds}".split()
    run_dir, deadline = scratch_run(f"cpu-time-{case}"), time.monotonic() + seconds + 300
    cpu_s: dict[int, float] = {}
    roles: dict[int, str] = {}
    with LiveRun(arguments, run_dir) as run:
        while run.process.poll() is None and time.monotonic() < deadline:
            for process in run.processes():
                with suppress(psutil.Error):
                    if roles.get(process.pid, "other") == "other":
                        roles[process.pid] = role_of(process, run.process.pid)
                    cpu_s[process.pid] = sum(process.cpu_times()[:2])
            with suppress(FileNotFoundError):
                roles |= {worker["pid"]: worker["role"] for worker in summary(run_dir)["workers"]}
            time.sleep(SAMPLE_EVERY_S)
        ended = run.finish(0)
    by_role = Counter(dict.fromkeys(ROLES, 0.0))
    for pid, spent_s in cpu_s.items():
        by_role[roles[pid]] += spent_s
    counts = {"updates": ended["updates"], "env steps": ended["env_steps"]}
    row = {"case": case, "seconds": ended["wall_s"], **counts}
    return row | {"bottleneck": ended["bottleneck"], **by_role}


def main(cases: Sequence[str], seconds: float) -> None:
    report("cpu-time", [measure(case, seconds) for case in cases])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=180, help="each run's time limit")
    main(**vars(parser.parse_args()))
