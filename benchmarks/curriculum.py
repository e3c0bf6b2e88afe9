"""examples/curriculum.py on two hosts with no shared disk, killed halfway, against plain training.

It needs root, for the test hosts' namespaces.
"""

import argparse
import json
import subprocess
import time
from typing import Any

import psutil

from benchmarks import runs
from benchmarks.report import report, scratch_run
from benchmarks.tls import ray_cluster
from tests.system.network import ENVIRONMENT

PLAIN = "--env examples.curriculum:Needle --set env.max_episode_steps=40 --stop-success 0.95"
KILL_AT_RADIUS = 0.6


def with_curriculum() -> dict[str, Any]:
    with ray_cluster(has_tls=False) as network:
        head, hosts = network.head, set()
        head.path("curriculum.py").write_bytes((runs.ROOT / "examples/curriculum.py").read_bytes())
        command = head.command("RAY_ADDRESS=auto exec python curriculum.py &>> log")

        def status() -> dict[str, Any]:
            file = head.path("runs/needle/summary.json")
            found = json.loads(file.read_text()) if file.exists() else {}
            hosts.update(
                each["host"] for each in found.get("workers", ()) if each["role"] == "actor"
            )
            return found

        began_at = time.monotonic()
        with subprocess.Popen(command, env=ENVIRONMENT) as first:
            runs.eventually(lambda: status().get("updates"), 120)
            head.run(
                "repertory scale runs/needle 3; repertory set runs/needle checkpoint.every_s=2"
            )
            runs.eventually(lambda: status()["attributes"]["radius"] < KILL_AT_RADIUS, 300)
            for driver in psutil.Process(first.pid).children():
                driver.kill()
        subprocess.run(command, env=ENVIRONMENT, check=True, timeout=400)
        return _row("curriculum", status(), began_at) | {"actors' hosts": sorted(hosts)}


def plain(seconds: float) -> dict[str, Any]:
    began_at, arguments = time.monotonic(), f"{PLAIN} --time-limit {seconds}".split()
    with runs.LiveRun(arguments, scratch_run("needle"), **runs.source_of()) as run:
        return _row("plain", run.finish(seconds + 120), began_at)


def _row(name: str, summary: dict[str, Any], began_at: float) -> dict[str, Any]:
    figures = {key: summary[key] for key in ("success_rate", "env_steps", "reason")}
    return {"training": name, "seconds": time.monotonic() - began_at, **figures}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="for plain training")
    report("curriculum", [with_curriculum(), plain(parser.parse_args().seconds)])
