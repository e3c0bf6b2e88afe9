"""Signal handling: the first signal asks the run to stop, and a repeated one ends the process."""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from repertory.protos.support.signals import signals_to_handle

# `timeout`, `uv run` and systemd each deliver one request as two signals in quick succession.
ECHO_S = 0.2
# After a repeated signal the run has this long to end by itself, and then as long to be saved.
GRACE_S = 2.5
# After one signal, a run that is saved has this long to let go of Ray.
CLOSE_S = 5.0


class SignalWatch:
    """Notes SIGINT and the ending signals in `received`, for the driver's loop to act on."""

    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        # Called, from another thread, before the process is ended by force.
        self.last_resort: Callable[[], object] = lambda: None
        self._watched: list[signal.Signals] = []
        self._noted_at = -math.inf
        self._is_over = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Python gives signals to the main thread alone, so on any other this does nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._watched = [signal.SIGINT, *signals_to_handle()]
        previous = {number: signal.getsignal(number) for number in self._watched}
        # A handler waits for the main thread to leave native code. A byte on this socket does not.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        previous_socket = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._await_repeat, args=[reader], daemon=True).start()
        self.install()
        try:
            yield
        finally:
            self._is_over.set()
            signal.set_wakeup_fd(previous_socket)
            writer.close()
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def install(self) -> None:
        """Call it again after `ray.init`, which puts in a handler of its own."""
        for number in self._watched:
            signal.signal(number, self._note)

    def bound_the_exit(self) -> None:
        """For a run that is saved. After a signal, what it must still close may be dead."""
        if self.received:
            self.last_resort = lambda: None
            arguments = self.received[0], CLOSE_S
            threading.Thread(target=self._exit, args=arguments, daemon=True).start()

    def _note(self, number: int, frame: object) -> None:
        if not self.received or _is_a_new_request(number, self._noted_at):
            self._noted_at = time.monotonic()
            self.received.append(signal.Signals(number))

    def _await_repeat(self, reader: socket.socket) -> None:
        with reader:
            first: tuple[int, float] | None = None
            while byte := reader.recv(1):
                if byte[0] in self._watched:
                    first = first or (byte[0], time.monotonic())
                    if _is_a_new_request(byte[0], first[1]):
                        self._exit(first[0], GRACE_S)

    def _exit(self, number: int, after_s: float) -> None:
        if not self._is_over.wait(after_s):
            saving = threading.Thread(target=self.last_resort, daemon=True)
            saving.start()
            saving.join(GRACE_S)
            if not self._is_over.is_set():
                os._exit(128 + number)


def _is_a_new_request(number: int, last_at: float) -> bool:
    """The kernel repeats SIGXCPU by itself, for each further second of CPU time."""
    return number != signal.SIGXCPU and time.monotonic() - last_at > ECHO_S
