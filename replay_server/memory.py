"""Checks at the start that a full replay would fit in memory."""

from contextlib import suppress
from pathlib import Path

import psutil

from repertory.protos.support.errors import InputError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_bytes() -> int:
    """Free memory on this machine, or its container's limit if that is lower."""
    limits = [psutil.virtual_memory().available]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(rows: int, row_bytes: int, available: int) -> None:
    if rows * row_bytes > available:
        raise InputError(
            f"replay needs about {rows * row_bytes / 1e9:.1f} GB for {rows:,} rows, and its "
            f"machine has {available / 1e9:.1f} GB available: lower replay.capacity "
            f"({available // row_bytes:,} rows would fill that machine)"
        )
