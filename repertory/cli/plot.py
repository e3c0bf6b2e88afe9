"""The `plot` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Axis(StrEnum):
    steps = "steps"
    time = "time"


def plot(
    run_dirs: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, or folders of runs.")],
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Unset: a window, or returns.png where there is no display."),
    ] = None,
    x: Annotated[Axis, Option(help="What the returns are drawn against.")] = Axis.steps,
    window: Annotated[
        int | None, Option(metavar="N", min=1, help="Points in the moving average.")
    ] = None,
    follow: Annotated[bool, Option("--follow", help="Redraw until the runs end.")] = False,
) -> None:
    """Draw training and evaluation returns. Seeds of one config become a band."""
    from repertory import plotting

    if out is None and not plotting.has_display():
        out = Path("returns.png")
    plotting.show(run_dirs, "time" if x is Axis.time else "steps", window, out, follow)
    if out:
        print(f"Wrote {out}")
