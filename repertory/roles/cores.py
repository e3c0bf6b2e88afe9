"""Counts the cores that a process really has, and sizes the learner's threads to them."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

# Beyond this, an update's products are too small to gain.
MAX_AUTO_THREADS = 8


def usable_cores(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, or its cgroup's quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([allowed or 1, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """In cores. A quota on any group above this process's own binds it too."""
    groups = root / "sys/fs/cgroup"
    own = Path()
    with suppress(OSError):  # Version 2 of cgroups has the line `0::/PATH`.
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        own = next((Path(line[4:]) for line in lines if line.startswith("0::/")), own)
    version_2 = [[groups / group / "cpu.max"] for group in (own, *own.parents)]
    version_1 = [groups / "cpu/cpu.cfs_quota_us", groups / "cpu/cpu.cfs_period_us"]
    for files in *version_2, version_1:
        with suppress(OSError, ValueError):  # No quota is `max` or -1.
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                yield quota / period


def spare_cores(cores: int, actors: int) -> int:
    """What is left of a machine with one core each for the learner and the actors, and one for the
    evaluator, the shards and the driver together. It is negative where they must share."""
    return cores - actors - 2


def learner_threads(cores: int, actors: int) -> int:
    """For a learner that shares its machine with every other role. Its threads wait for one
    another, so one thread without a core of its own slows them all."""
    free = (1 + spare_cores(cores, actors)) // _hyperthreads()
    return max(1, min(free, MAX_AUTO_THREADS))


@cache
def _hyperthreads() -> int:
    """CPUs in each physical core. They share the units that multiply."""
    logical = psutil.cpu_count() or 1
    return max(1, logical // (psutil.cpu_count(logical=False) or logical))


def core_wait_s() -> float:
    """How long this thread has been ready to run and had no core. Only Linux says."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0
