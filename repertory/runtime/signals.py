"""Turns the signals that end a process into a request to stop."""

import signal
import threading
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class SignalWatch:
    def __init__(self) -> None:
        self.received: list[signal.Signals] = []
        in_main_thread = threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.getsignal(number) for number in _SIGNALS if in_main_thread}
        if self._previous.get(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup.
            del self._previous[signal.SIGHUP]

    def install(self) -> None:
        """Call it again after `ray.init`, which puts in a handler of its own."""
        for number in self._previous:
            signal.signal(number, self._note)

    def uninstall(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, frame: Any) -> None:
        self.received.append(signal.Signals(number))
