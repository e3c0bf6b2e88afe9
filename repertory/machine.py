"""What this machine has: its GPU, its free memory and its cores, within any container's limits."""

import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from repertory.protos.support.errors import InputError, warn_once

# A sweep gives each of its runs the same number of bytes by this, so that their defaults agree.
MEMORY_SHARE_VARIABLE = "REPERTORY_MEMORY_SHARE"
# And by this the cores that each may fill with actors.
CORE_SHARE_VARIABLE = "REPERTORY_CORE_SHARE"
# By these it gives each run a card, and the bytes that it may take there.
VISIBLE_CARDS_VARIABLE, CARD_SHARE_VARIABLE = "CUDA_VISIBLE_DEVICES", "REPERTORY_GPU_SHARE"
_CARD_FILES = ("/dev/nvidiactl", "/dev/dxg")
_PROBE, _PROBE_WAIT_S = (sys.executable, "-P", "-m", "repertory.roles.devices"), 120
_CGROUPS = "sys/fs/cgroup"
# Beyond this, an update's products are too small to gain.
MAX_AUTO_THREADS = 8


class Machine(NamedTuple):
    has_gpu: bool = False
    # Unknown on a cluster, where the replay buffer is not on the driver's node.
    free_bytes: int | None = None


def this_machine(has_gpu: bool | None = None) -> Machine:
    """`has_gpu` is the learner's answer, where it has been asked."""
    free_bytes = int(os.environ.get(MEMORY_SHARE_VARIABLE) or available_bytes())
    return Machine(bool(usable_cards(most=1)) if has_gpu is None else has_gpu, free_bytes)


def has_card() -> bool:
    """Whether an NVIDIA card shows here, usable or not. Torch would take seconds to say."""
    is_hidden = os.environ.get(VISIBLE_CARDS_VARIABLE) in ("", "-1")
    return not is_hidden and any(Path(name).exists() for name in _CARD_FILES)


def usable_cards(most: int = 64) -> dict[str, int]:
    """The free bytes of each, by its name in `CUDA_VISIBLE_DEVICES`. The learner's probe runs in a
    process of its own, since CUDA keeps memory on every card that a process has touched."""
    if not has_card():
        return {}
    try:
        output = subprocess.check_output([*_PROBE, str(most)], text=True, timeout=_PROBE_WAIT_S)
        sizes = [int(word) for word in output.strip().rpartition("\n")[2].split()]
    except (subprocess.SubprocessError, OSError, ValueError) as error:
        warn_once(f"This machine's GPU is left out of the plan, since its probe failed: {error}")
        return {}
    visible = os.environ.get(VISIBLE_CARDS_VARIABLE)
    names = visible.split(",") if visible else map(str, range(len(sizes)))
    return {name.strip(): size for name, size in zip(names, sizes, strict=False) if size}


def available_bytes(root: Path = Path("/")) -> int:
    """Free memory on this machine, or the limit of its container or batch job if that is lower."""
    limits = [psutil.virtual_memory().available]
    version_1 = root / _CGROUPS / "memory/memory.limit_in_bytes"
    for file in *(group / "memory.max" for group in _own_cgroups(root)), version_1:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)


def require_memory(rows: int, row_bytes: int, available: int) -> None:
    if rows * row_bytes > available:
        raise InputError(
            f"the replay buffer needs about {rows * row_bytes / 1e9:.1f} GB for {rows:,} "
            f"transitions, and its machine has {available / 1e9:.1f} GB available: lower "
            f"replay.capacity ({available // row_bytes:,} transitions would fill that machine)"
        )


def usable_cores(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, or its cgroup's quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, math.floor(min([allowed or 1, *_quotas(root)])))


def _own_cgroups(root: Path) -> list[Path]:
    """This process's group, and those above it, whose limits bind it too."""
    own = Path()
    with suppress(OSError):  # Version 2 of cgroups has the line `0::/PATH`.
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        own = next((Path(line[4:]) for line in lines if line.startswith("0::/")), own)
    return [root / _CGROUPS / group for group in (own, *own.parents)]


def _quotas(root: Path) -> Iterator[float]:
    """In cores."""
    version_2 = [[group / "cpu.max"] for group in _own_cgroups(root)]
    version_1 = [root / _CGROUPS / f"cpu/cpu.cfs_{name}_us" for name in ("quota", "period")]
    for files in *version_2, version_1:
        with suppress(OSError, ValueError):  # No quota is `max` or -1.
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                yield quota / period


def spare_cores(cores: int, actors: int) -> int:
    """What is left of a machine with one core each for the learner and the actors, and one for the
    evaluator, the shards and the driver together. It is negative where they must share."""
    return cores - actors - 2


def core_share() -> float:
    return float(os.environ.get(CORE_SHARE_VARIABLE) or math.inf)


def physical_cores() -> int:
    return max(1, usable_cores() // _hyperthreads())


def learner_threads(cores: int, actors: int) -> int:
    """Torch's, for a learner that shares its machine with every other role. They wait for one
    another, so one without a core of its own slows them all."""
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
