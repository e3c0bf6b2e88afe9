"""Progress on the terminal: a live panel, or plain lines where there is no terminal."""

import logging
import time
from contextlib import suppress
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from repertory.monitor.progress import Progress

PLAIN_LINE_EVERY_S = 5.0


def _clock(seconds: float | None) -> str:
    return "-" if seconds is None else str(timedelta(seconds=round(min(seconds, 1e9))))


def _score(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def _fields(progress: Progress) -> dict[str, str]:
    totals = progress.totals
    pending = f" (+{progress.pending_actors} pending)" if progress.pending_actors else ""
    return {
        "env steps": f"{totals.env_steps:,} ({progress.env_steps_per_s:,.0f}/s)",
        "updates": f"{totals.updates:,} ({progress.updates_per_s:,.0f}/s)",
        "return": _score(progress.episode_return),
        "eval return": _score(totals.eval_return),
        "actors": f"{progress.actors}{pending}",
        "bottleneck": progress.bottleneck,
        "elapsed": _clock(totals.wall_s),
        "time left": _clock(progress.time_left_s),
    }


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # The default exits, which would skip the last checkpoint.


class Display(logging.Handler):
    """It also prints Repertory's log, above the panel. Losing the terminal harms no run."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._out = _Console(highlight=False)
        self._err = _Console(highlight=False, stderr=True)
        self._live = Live(console=self._out, auto_refresh=False) if self._out.is_terminal else None
        self._printed_at = time.monotonic()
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

    def refresh(self, final: bool = False) -> None:
        if self._progress.status == "starting" or not self._progress.totals.env_steps:
            return
        with suppress(OSError):
            if self._live:
                self._live.start()
                self._live.update(self._panel(), refresh=True)
            elif final or time.monotonic() - self._printed_at >= PLAIN_LINE_EVERY_S:
                self._printed_at = time.monotonic()
                line = " | ".join(
                    f"{name} {value}" for name, value in _fields(self._progress).items()
                )
                self._out.print(Text(line), soft_wrap=True)

    def _panel(self) -> Group:
        table = Table.grid(padding=(0, 2))
        for _ in range(2):
            table.add_column(style="dim")
            table.add_column(min_width=22)
        cells = [Text(cell) for pair in _fields(self._progress).items() for cell in pair]
        for start in range(0, len(cells), 4):
            table.add_row(*cells[start : start + 4])
        elapsed, left = self._progress.totals.wall_s, self._progress.time_left_s
        total = None if left is None else elapsed + left
        return Group(table, ProgressBar(total, elapsed, width=70))

    def stop(self) -> None:
        self.refresh(final=True)
        self._logger.removeHandler(self)
        self._logger.level, self._logger.propagate = self._restore
        if self._live:
            with suppress(OSError):
                self._live.stop()
