"""The learner on one thread and on all cores, with them idle and beside busy processes."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from benchmarks.learner_updates import make_role
from benchmarks.report import report
from benchmarks.timing import rates
from repertory.machine import physical_cores
from repertory.roles.messages import LearningOrder

CASES = [
    {"name": "sac", "hidden": (256, 256), "batch_size": 256},
    {"name": "sac", "batch_size": 128, "atoms": 51, "critic_layer_norm": True, "policy_period": 2},
    {"name": "td3", "hidden": (400, 300), "batch_size": 100},
    {"name": "rainbow"},
    {"name": "sac", "hidden": (64, 64), "batch_size": 128},
]


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def measure(algo: dict[str, Any]) -> dict[str, Any]:
    roles = {count: make_role(algo, threads=count) for count in (1, physical_cores())}
    contenders = {
        str(count): lambda updates, role=role: role.run(LearningOrder(updates))
        for count, role in roles.items()
    }
    row: dict[str, Any] = {"algorithm": " ".join(map(str, algo.values()))}
    for label, busy in (
        ("idle", 0),
        ("one core free", physical_cores() - 1),
        ("none", physical_cores()),
    ):
        with busy_processes(busy):
            one, every = rates(contenders).values()
        row |= {f"{label}: one thread": one, f"{label}: gain": every / one}
    return row


def main() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    report("threads", [measure(algo) for algo in CASES])


if __name__ == "__main__":
    main()
