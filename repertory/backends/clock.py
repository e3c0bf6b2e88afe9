"""The driver's clock and background jobs, as a seam that a simulation can replace."""

import threading
import time
from collections.abc import Callable
from typing import Protocol


class Jobs(Protocol):
    """A queue of background jobs, which run one at a time."""

    @property
    def is_idle(self) -> bool: ...

    def submit(self, name: str, job: Callable[[], object]) -> None:
        """A job replaces a waiting one of the same name, which bounds the queue."""

    def check(self) -> None:
        """Raises what a job has raised, once."""


class Clock(Protocol):
    """The passing of time. The driver learns of it, and starts threads, in no other way."""

    def now(self) -> float:
        """Seconds since some fixed moment."""

    def sleep(self, duration_s: float) -> None: ...

    def jobs(self) -> Jobs:
        """A new queue, which runs beside the caller and beside all others."""


class SystemClock:
    """Real time, and real threads."""

    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def jobs(self) -> Jobs:
        return _ThreadJobs()


class _ThreadJobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Callable[[], object]] = {}
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self.is_idle = True

    def submit(self, name: str, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs[name] = job
            if self.is_idle:
                self.is_idle = False
                # A daemon, so that a disk or a mirror that hangs cannot keep the process alive.
                threading.Thread(target=self._work, daemon=True).start()

    def check(self) -> None:
        if error := self._error:
            self._error = None
            raise error

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self.is_idle = True
                    return
                job = self._jobs.pop(next(iter(self._jobs)))
            try:
                job()
            except Exception as error:
                self._error = self._error or error
