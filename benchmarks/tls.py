"""What TLS costs a run on two hosts, whose replay traffic and weights all cross between them.

It needs root, for the test hosts' namespaces. They share this machine's cores, so every cycle that
TLS takes is lost to training.
"""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.report import report
from benchmarks.runs import eventually
from repertory.protos.proofs import new_token
from tests.system.network import ADDRESSES, ENVIRONMENT, Host, Network

ROUNDS, MEASURE_S = 2, 8
TRAIN = (
    "--env HalfCheetah-v5 --algo sac --actors 1 --time-limit 600 --set eval.every_env_steps=1e9 "
    "--set replay.labels=host=head --set learner.labels=host=worker --set learner.device=cpu "
    "--set actors.labels=host=worker --set replay.save=false --set replay.warmup_rows=1000 "
    "--address auto --run-dir run"
)
# Whether Repertory has TLS, and whether Ray has.
CASES = {"clear text": (False, False), "TLS": (True, False), "TLS, and Ray's": (True, True)}
_RAY_TLS = "if [ -f .ray/tls/env ]; then . .ray/tls/env; fi"


@contextmanager
def ray_cluster(has_tls: bool) -> Iterator[Network]:
    with tempfile.TemporaryDirectory() as folder, closing(Network(Path(folder))) as network:
        token = new_token()
        roles = "--head --include-dashboard=false", f"--address={ADDRESSES['head']}:6379"
        for host, role in zip((network.head, network.worker), roles, strict=True):
            host.run(f"mkdir .ray; echo {token} > .ray/auth_token")
            if has_tls:
                host.run("repertory ray-tls < .ray/auth_token")
            host.run(
                f"{_RAY_TLS}; ray start {role} --node-ip-address={ADDRESSES[host.name]} "
                f"--labels=host={host.name} --num-cpus=2 --object-store-memory=200000000 &> ray.log"
            )
        yield network


def cpu_s(*hosts: Host) -> float:
    total = 0.0
    for host in hosts:
        for process in psutil.Process(host.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
    return total


def measure(network: Network, has_tls: bool) -> tuple[float, float]:
    """Updates a second, and the CPU milliseconds of both hosts for each."""
    head = network.head

    def status() -> dict[str, Any]:
        file = head.path("run/summary.json")
        return json.loads(file.read_text()) if file.exists() else {"updates": 0}

    def next_status() -> tuple[float, int, float]:
        """At the instant when it is written, so that the CPU time belongs to it."""
        old = status()["wall_s"]
        while (new := status())["wall_s"] == old and train.poll() is None:
            time.sleep(0.01)
        return new["wall_s"], new["updates"], cpu_s(head, network.worker) + driver_cpu_s()

    def driver_cpu_s() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in psutil.Process(train.pid).children())

    head.run("rm -rf run")
    tls = "auto" if has_tls else "false"
    script = f"{_RAY_TLS}; exec repertory train {TRAIN} --set cluster.tls={tls}"
    with subprocess.Popen(head.command(f"{script} &> log"), env=ENVIRONMENT) as train:
        try:
            eventually(lambda: train.poll() is not None or status()["updates"] > 200, 120)
            if train.poll() is not None:
                raise RuntimeError(head.path("log").read_text())
            before = next_status()
            time.sleep(MEASURE_S)
            after = next_status()
        finally:
            head.run("repertory stop run", check=False)
    wall_s, updates, used_s = (b - a for a, b in zip(before, after, strict=True))
    return updates / wall_s, 1000 * used_s / updates


def main() -> None:
    with ExitStack() as stack:
        clusters = {tls: stack.enter_context(ray_cluster(tls)) for tls in (False, True)}
        rounds = [
            [measure(clusters[rays], ours) for ours, rays in CASES.values()] for _ in range(ROUNDS)
        ]
    rows: list[dict[str, Any]] = []
    for name, results in zip(CASES, zip(*rounds, strict=True), strict=True):
        rates, costs = map(list, zip(*results, strict=True))
        rows.append({"case": name, "updates/s": rates, "CPU ms per update": costs})
        rows[-1]["rate / clear text's"] = median(rates) / median(rows[0]["updates/s"])
    report("tls", rows)


if __name__ == "__main__":
    main()
