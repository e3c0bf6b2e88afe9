"""The terminal sink: a live panel, or plain lines where there is no terminal."""

import logging
import math
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.live import Live
from rich.text import Text

from repertory.monitor.panel import line, panel

if TYPE_CHECKING:  # It is open before the slow imports, to say that the run is starting.
    from repertory.monitor.status import Status

PANEL_EVERY_S, PLAIN_LINE_EVERY_S = 0.4, 5.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # The default exits, which would skip the last checkpoint.


class TerminalSink(logging.Handler):
    """Shows the status, with Repertory's log above it. Losing the terminal harms no run."""

    def __init__(self) -> None:
        super().__init__()
        self._status: Status | None = None
        self._out = _Console(highlight=False)
        self._err = _Console(highlight=False, stderr=True)
        self._live = Live(console=self._out, auto_refresh=False) if self._out.is_terminal else None
        self._shown_at_s = -math.inf
        self._logger = logging.getLogger("repertory")
        self._restore = self._logger.level, self._logger.propagate
        self._logger.addHandler(self)
        self._logger.setLevel(logging.INFO)
        self._logger.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = (
            Text(f"warning: {record.getMessage()}", "yellow")
            if warning
            else Text(record.getMessage())
        )
        with suppress(OSError):
            (self._err if warning and not self._live else self._out).print(text, soft_wrap=True)

    def show(self, status: "Status") -> None:
        if self._status is None and not self._live:  # The log's first lines have said enough.
            self._shown_at_s = status.totals.wall_s
        is_paused = status.status == "paused"
        has_just_paused = (
            is_paused and self._status and self._status.waiting_for != status.waiting_for
        )
        self._status = status
        every_s = PANEL_EVERY_S if self._live else PLAIN_LINE_EVERY_S
        if status.totals.wall_s - self._shown_at_s >= every_s or has_just_paused:
            self._print(status)

    def stop(self) -> None:
        status = self._status
        totals = status.totals if status and status.status != "starting" else None
        has_trained = totals and (totals.env_steps or totals.updates)
        if status and has_trained:
            self._print(status)
        self._logger.removeHandler(self)
        self._logger.setLevel(self._restore[0])
        self._logger.propagate = self._restore[1]
        if self._live:
            with suppress(OSError):
                self._live.transient = not has_trained
                self._live.stop()

    def _print(self, status: "Status") -> None:
        self._shown_at_s = status.totals.wall_s
        with suppress(OSError):
            if self._live:
                self._live.start()
                self._live.update(panel(status.summary()), refresh=True)
            else:
                self._out.print(line(status.summary()), soft_wrap=True)
