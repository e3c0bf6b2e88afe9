"""Heartbeats: one before each step, reset or creation of an environment, and between updates.

A batch of slow environments thereby differs from one that hangs, and can be left between two of
its steps.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class StepAbandoned(BaseException):
    """Raised into a long call that is no longer wanted. `except Exception` lets it through."""


@dataclass(eq=False)
class Pulse:
    """The heartbeats of one call."""

    listener: Callable[[], None]
    every_s: float
    due_at: float
    beats: int = 0


_PULSE: ContextVar[Pulse | None] = ContextVar("pulse", default=None)


def beat() -> None:
    if pulse := _PULSE.get():
        pulse.beats += 1
        if (now := time.monotonic()) >= pulse.due_at:
            pulse.due_at = now + pulse.every_s
            pulse.listener()


@contextmanager
def listening(listener: Callable[[], None], every_s: float) -> Iterator[Pulse]:
    """Calls `listener` at this thread's first beat after each `every_s`. It may raise
    `StepAbandoned`."""
    token = _PULSE.set(pulse := Pulse(listener, every_s, time.monotonic() + every_s))
    try:
        yield pulse
    finally:
        _PULSE.reset(token)
