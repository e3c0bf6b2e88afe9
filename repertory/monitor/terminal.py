"""The terminal sink: a live panel, or plain lines where there is no terminal."""

import logging
import math
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:  # It is open before the slow imports, to say that the run is starting.
    from repertory.monitor.status import Status

PANEL_EVERY_S, PLAIN_LINE_EVERY_S = 0.4, 5.0


def _clock(seconds: float | None) -> str:
    return "-" if seconds is None else str(timedelta(seconds=round(min(seconds, 1e9))))


def _score(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _reported(status: "Status") -> list[tuple[str, str]]:
    """What the task reports: in training, and beside it in evaluation."""
    totals, measures = status.totals, status.measures
    rates = measures.episode_success_rate, totals.success_rate
    fields = [("success", _share(rates[0])), ("eval success", _share(rates[1]))]
    fields *= rates != (None, None)
    for key in {**measures.episode_info, **totals.eval_info}:
        fields.append((key, _score(measures.episode_info.get(key))))
        fields.append((f"eval {key}", _score(totals.eval_info.get(key))))
    return fields


def _fields(status: "Status") -> list[tuple[str, str]]:
    totals, fleet, measures = status.totals, status.fleet, status.measures
    pending = f" (+{fleet.pending_actors} pending)" if fleet.pending_actors else ""
    return [
        ("env steps", f"{totals.env_steps:,} ({measures.env_steps_per_s:,.0f}/s)"),
        ("updates", f"{totals.updates:,} ({measures.updates_per_s:,.0f}/s)"),
        ("return", _score(measures.episode_return)),
        ("eval return", _score(totals.eval_return)),
        *_reported(status),
        ("actors", f"{fleet.actors}{pending}"),
        ("bottleneck", measures.bottleneck),
        ("elapsed", _clock(totals.wall_s)),
        ("time left", _clock(status.time_left_s)),
    ]


def _line(status: "Status") -> Text:
    fields = [] if status.status == "starting" else _fields(status)
    fields += [("waiting for", status.waiting_for)] if status.waiting_for else []
    return Text(" | ".join(f"{name} {value}" for name, value in fields) or "starting")


def _panel(status: "Status") -> Group:
    waiting = [Text(f"waiting for {status.waiting_for}", "dim")] if status.waiting_for else []
    if status.status == "starting":
        return Group(*waiting)
    table = Table.grid(padding=(0, 2))
    for _ in range(2):
        table.add_column(style="dim")
        table.add_column(min_width=22)
    cells = [Text(cell) for pair in _fields(status) for cell in pair]
    for start in range(0, len(cells), 4):
        table.add_row(*cells[start : start + 4])
    elapsed_s, left_s = status.totals.wall_s, status.time_left_s
    total_s = None if left_s is None else elapsed_s + left_s
    return Group(table, ProgressBar(total_s, elapsed_s, width=70), *waiting)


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
        self._status = status
        every_s = PANEL_EVERY_S if self._live else PLAIN_LINE_EVERY_S
        if status.totals.wall_s - self._shown_at_s >= every_s:
            self._print(status)

    def stop(self) -> None:
        status = self._status
        has_trained = status and status.status != "starting" and status.totals.env_steps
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
                self._live.update(_panel(status), refresh=True)
            else:
                self._out.print(_line(status), soft_wrap=True)
