"""The inline backend: roles run on the driver's own thread, where a debugger can follow them.

Nothing there can be killed, so a long call is left from within instead: between two steps if it
gets on, and by an exception raised into a step that hangs.
"""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from threadpoolctl import threadpool_limits

from repertory.actors.envs.seeding import global_generators_restored
from repertory.actors.heartbeat import Pulse, StepAbandoned, listening

logger = logging.getLogger(__name__)

LOOK_UP_EVERY_S = 0.25
_WATCH_EVERY_S = 0.1
# Nothing else uses it, and by default it is ignored.
_WAKE = signal.SIGURG

# Takes the seconds for which the present step has lasted. Any thread may call it.
GivesUp = Callable[[float], bool]


class InlineBackend:
    """Guards the calls to roles. `on_beat` is called between the steps of a long one."""

    def __init__(self, threads: int, step_timeout_s: float, on_beat: Callable[[], None]) -> None:
        self._threads = threads
        self._step_timeout_s = step_timeout_s
        self._on_beat = on_beat
        self._watched: tuple[Pulse, GivesUp] | None = None
        self._stuck_at: tuple[Pulse, int] | None = None
        self._is_closed = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.enter_context(global_generators_restored())
            stack.enter_context(threadpool_limits(1, "blas"))
            torch.set_num_threads(self._threads)
            if threading.current_thread() is threading.main_thread():
                previous = signal.signal(_WAKE, self._interrupt)
                stack.callback(signal.signal, _WAKE, previous or signal.SIG_DFL)
                threading.Thread(target=self._watch, daemon=True).start()
                stack.callback(self._is_closed.set)
            yield

    @contextmanager
    def calling(self, gives_up: GivesUp, may_interrupt: bool = True) -> Iterator[None]:
        """Leaves the block early once `gives_up`. `may_interrupt` allows that inside a step."""
        errors = []

        def look_up() -> None:
            try:
                self._on_beat()
            except Exception as error:  # It must not be taken for the environment's.
                errors.append(error)
            if errors or gives_up(0):
                raise StepAbandoned

        with suppress(StepAbandoned), listening(look_up, LOOK_UP_EVERY_S) as pulse:
            self._watched = (pulse, gives_up) if may_interrupt else None
            try:
                yield
            finally:
                self._watched = None
        if errors:
            raise errors[0]

    def _watch(self) -> None:
        """Counts its own rounds and not the time, so that a frozen process is not taken as hung."""
        seen, rounds = None, 0
        while not self._is_closed.wait(_WATCH_EVERY_S):
            if (watched := self._watched) is None:
                continue
            pulse, gives_up = watched
            at = pulse, pulse.beats
            seen, rounds = at, rounds + 1 if at == seen else 0
            if rounds == round(self._step_timeout_s / _WATCH_EVERY_S) + 1:
                logger.warning(
                    "An environment's step has taken %g s (actors.step_timeout_s). An inline run "
                    "waits for it, until it is stopped",
                    self._step_timeout_s,
                )
            # A step gets a second, so that one which is merely slow ends whole.
            if rounds * _WATCH_EVERY_S >= 1 and gives_up(rounds * _WATCH_EVERY_S):
                self._stuck_at, rounds = at, 0
                signal.pthread_kill(threading.main_thread().ident or 0, _WAKE)

    def _interrupt(self, number: int, frame: object) -> None:
        if self._watched and self._stuck_at == (self._watched[0], self._watched[0].beats):
            raise StepAbandoned
