"""Speed-ups of a Python process: its allocator, its garbage collector and its imports."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_BLOCK_BYTES = 16 * 2**20


def keep_freed_memory() -> None:
    """Keeps the allocator from returning each large message's memory to the system.

    Faulting fresh pages in for every call would cost several times the call's own work.
    Once glibc has freed a block of some size, it serves smaller ones from memory that it keeps,
    up to twice that size (see M_MMAP_THRESHOLD in mallopt(3)). Elsewhere this does nothing.
    """
    bytes(_BLOCK_BYTES)


@contextmanager
def collector_paused() -> Iterator[None]:
    """No garbage is collected meanwhile. A large import makes many objects, and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Makes an import of `module` fail, unless it is loaded already."""
    if module in sys.modules:
        yield
        return
    sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[module]
