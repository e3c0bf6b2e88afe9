"""Threads that help the learner with its compiled kernels, on cores that nobody else wants."""

import ctypes
import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import median
from typing import Any

import torch

from repertory.learner.recording.compiler.ir import MAX_PARTS
from repertory.learner.recording.compiler.runner import BOARD_BYTES, GRAIN, HELPER
from repertory.learner.recording.compiler.views import aligned_zeros

# A helper takes stock after each shift, and leaves if it finds no work for a while.
SHIFT_NS, PATIENCE_NS = 8_000_000, 400_000
# One that has had less of a core than this, or no work, rests. That lasts twice as long each time.
LEAST_SHARE = 0.85
FIRST_REST_S, LONGEST_REST_S = 0.001, 0.128
# The least work that is worth a part, as powers of 2. Which is best turns on how far apart the
# cores are, so each is timed now and then. With the last, no kernel is divided.
GRAINS = 14, 17, 62
TRIAL_EVERY, TIMES_KEPT = 24, 5

_HELP = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
)

current_team: ContextVar["Team | None"] = ContextVar("team", default=None)


class Team:
    """Up to `threads` in all, with the caller's. Kernels are divided by their results, and never
    within a sum, so the bits do not depend on who helps."""

    def __init__(self, threads: int) -> None:
        helpers = min(threads, MAX_PARTS) - 1
        self._board = aligned_zeros(BOARD_BYTES)
        self.board = ctypes.c_void_p(self._board.ctypes.data)
        self._pool = ThreadPoolExecutor(
            max(1, helpers), "kernels", torch.set_flush_denormal, (True,)
        )
        # For each helper: when it may be called again, which is never while it is at work.
        self._free_at = [0.0] * helpers
        self._rests_s = [FIRST_REST_S] * helpers
        self._help: Any = None
        self._times = {grain: deque[float](maxlen=TIMES_KEPT) for grain in GRAINS}
        self._timings, self._words = 0, self._board.view("int64")
        self._words[GRAIN] = self._grain = GRAINS[0]

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """The optimiser's moments of idle units decay into denormals, which are slow on a CPU. So
        every thread of a team takes them for 0."""
        token = current_team.set(self if self._free_at else None)
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)
            current_team.reset(token)

    def note_time(self, seconds: float) -> None:
        """Takes what one unit of the usual work has just taken, and chooses the next grain."""
        self._times[self._grain].append(seconds)
        self._timings += 1
        if self._timings < TIMES_KEPT * len(GRAINS):
            self._grain = GRAINS[self._timings % len(GRAINS)]
        else:
            best, *others = sorted(GRAINS, key=lambda grain: median(self._times[grain]))
            trials, since = divmod(self._timings, TRIAL_EVERY)
            self._grain = best if since else sorted(others)[trials % len(others)]
        self._words[GRAIN] = self._grain

    def call_helpers(self, jit: Any, most_parts: int) -> None:
        """Before kernels that have up to `most_parts`. It does not wait for them to come."""
        if self._grain == GRAINS[-1]:
            return
        now = time.monotonic()
        for helper, free_at in enumerate(self._free_at[: most_parts - 1]):
            if free_at <= now:
                self._help = self._help or _HELP(jit.load(HELPER))
                self._free_at[helper] = math.inf
                self._pool.submit(self._work_shifts, helper)

    def _work_shifts(self, helper: int) -> None:
        while True:
            ran_ns = time.thread_time_ns()
            stayed_ns = self._help(
                self.board, helper + 1, time.CLOCK_MONOTONIC, SHIFT_NS, PATIENCE_NS
            )
            if time.thread_time_ns() - ran_ns < LEAST_SHARE * stayed_ns or not stayed_ns:
                break
            self._rests_s[helper] = max(self._rests_s[helper] / 4, FIRST_REST_S)
        rest_s = self._rests_s[helper]
        self._rests_s[helper] = min(2 * rest_s, LONGEST_REST_S)
        self._free_at[helper] = time.monotonic() + rest_s
