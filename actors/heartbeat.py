"""A process's heartbeat: one beat before each step, reset or creation of an environment, and
between the learner's updates.

A batch of slow environments thereby differs from one that hangs, and can be left between two of
its steps.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class StepAbandoned(BaseException):
    """Raised into a long call that is no longer wanted. `except Exception` lets it through."""


class _Heart:
    """Counts beats, and now and then tells a listener."""

    def __init__(self) -> None:
        self.beats = 0
        self._listener: Callable[[], None] = lambda: None
        self._every_s = self._due_at = math.inf

    def beat(self) -> None:
        self.beats += 1
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + self._every_s
            self._listener()

    @contextmanager
    def heard_by(self, listener: Callable[[], None], every_s: float) -> Iterator[None]:
        """Calls `listener` at the first beat after each `every_s`. It may raise `StepAbandoned`."""
        before = self._listener, self._every_s, self._due_at
        self._listener, self._every_s, self._due_at = listener, every_s, time.monotonic() + every_s
        try:
            yield
        finally:
            self._listener, self._every_s, self._due_at = before


HEART = _Heart()
