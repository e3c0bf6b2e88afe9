"""Packs scratch buffers into one small block, so that an update's working set stays cached."""

from collections.abc import Sequence

import numpy as np

from repertory.learner.recording.compiler.views import Buffer

_LINE_BYTES = 64


def place_scratch(uses: Sequence[Sequence[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Where each buffer that some kernel uses starts in the block, and the block's size, in bytes.

    `uses` has each kernel's scratch buffers, in running order. A buffer takes the lowest gap that
    fits, and frees it after its last kernel.
    """
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    spans: dict[Buffer, tuple[int, int]] = {}
    live: list[Buffer] = []
    for step, buffers in enumerate(uses):
        live = [buffer for buffer in live if last_use[buffer] >= step]
        for buffer in buffers:
            if buffer not in spans:
                # An odd number of lines, or equal rows of two buffers would share cache sets.
                size = (-(-buffer.size_bytes // _LINE_BYTES) | 1) * _LINE_BYTES
                start = _lowest_gap(sorted(spans[each] for each in live), size)
                spans[buffer] = start, start + size
                live.append(buffer)
    starts = {buffer: start for buffer, (start, _) in spans.items()}
    return starts, max((stop for _, stop in spans.values()), default=0)


def aligned_zeros(size_bytes: int) -> np.ndarray:
    """A block that starts on a cache line."""
    memory = np.zeros(size_bytes + _LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _LINE_BYTES :]


def _lowest_gap(taken: list[tuple[int, int]], size: int) -> int:
    start = 0
    for taken_start, taken_stop in taken:
        if taken_start - start >= size:
            break
        start = taken_stop
    return start
