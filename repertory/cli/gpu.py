"""The `gpu` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from repertory.learner.tuning import MAX_TIME_S


def gpu(
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the config to this file.")
    ] = None,
    time_limit: Annotated[float, Option(metavar="SECONDS", help="End by then.")] = MAX_TIME_S,
) -> None:
    """Check and time this machine's GPU, and print a config of the settings that pay."""
    from repertory.learner.tuning.command import tune

    tune(out, time_limit)
