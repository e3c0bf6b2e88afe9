"""The commands for many runs: `sweep`, `compare`, `runs` and `plot`."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from repertory.cli.train import given_by
from repertory.protos.support.errors import InputError, RunFailedError

if TYPE_CHECKING:
    from repertory.studies.comparison import Group

PASSES_ON = {"allow_extra_args": True, "ignore_unknown_options": True}

AsJson = Annotated[bool, Option("--json", help="Print a JSON list.")]


def sweep(
    context: typer.Context,
    run_dir: Annotated[str, Option(metavar="DIR", help="The folder for its runs.")],
    seeds: Annotated[str, Option(metavar="0,1,2", help="Numbers, or ranges as in 0-9.")] = "0",
    vary: Annotated[
        list[str] | None,
        Option(metavar="SECTION.KEY=A,B", help="Values to try. Lists go in brackets."),
    ] = None,
    jobs: Annotated[
        int | None, Option(metavar="N", min=1, help="Runs at once. Unset: as many as fit.")
    ] = None,
) -> None:
    """Sweep over hyperparameters and seeds. It takes the arguments of train too.

    Run it again, and it goes on where it stopped.
    """
    from repertory.monitor.terminal import TerminalSink
    from repertory.store.directory import anchor
    from repertory.studies import comparison
    from repertory.studies.sweeping import run_sweep
    from repertory.studies.trials import plan_trials

    commands: Any = context.find_root().command
    parameters = commands.commands["train"].make_context("sweep", [*context.args]).params
    folder = anchor(run_dir)
    trials = plan_trials(parameters["source"], given_by(parameters), seeds, vary or (), folder)
    with ExitStack() as stack:
        stack.callback(TerminalSink().stop)
        failed = run_sweep(folder, trials, jobs)
        if begun := [each.directory.path for each in trials if each.directory.holds_a_run()]:
            _print_comparison(comparison.compare(*begun))
    if failed:
        raise RunFailedError(
            f"{len(failed)} of {len(trials)} runs failed. The same command tries them again"
        )


def compare(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, or folders of runs.")],
    as_json: AsJson = False,
) -> None:
    """Group seeds, and give each group's interquartile mean with its interval."""
    from dataclasses import asdict

    from repertory.studies import comparison

    groups = comparison.compare(*folders)
    if as_json:
        print(json.dumps([asdict(group) for group in groups], indent=2))
    else:
        _print_comparison(groups)


def runs(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to look.")] = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """List the runs in a folder, at any depth."""
    from repertory.studies.groups import find_runs

    paths = []
    try:
        paths = find_runs([folder])
    except InputError:
        if not (folder.expanduser().is_dir() or folder == Path("runs")):
            raise
    listed = [_describe(path) for path in paths]
    if as_json:
        print(json.dumps(listed, indent=2))
    elif not listed:
        print(f"{folder} holds no run")
    else:
        keys = "run", "status", "env", "algo", "seed", "env_steps", "eval_return"
        rows = ([*(_cell(run[key]) for key in keys), _duration(run["wall_s"])] for run in listed)
        _print_table([*(key.replace("_", " ") for key in keys), "time"], rows)


def _describe(path: Path) -> dict[str, Any]:
    from repertory.store.directory import RunDirectory
    from repertory.studies.groups import read_run

    described: dict[str, Any] = {"run": str(path), "env": None, "seed": None}
    with suppress(InputError):  # One that is starting has no config yet.
        run = read_run(path)
        described |= {"env": run.settings["env.id"], "seed": run.seed}
    try:
        summary = RunDirectory(path).read_summary()
    except InputError as error:
        summary = {"status": "unreadable", "reason": str(error)}
    keys = "status", "reason", "algo", "env_steps", "updates", "wall_s", "eval_return"
    return described | {key: summary.get(key) for key in (*keys, "success_rate")}


def _print_comparison(groups: Sequence["Group"]) -> None:
    from repertory.studies.comparison import ENOUGH_SEEDS

    def row(group: "Group") -> dict[str, str]:
        interval, rate = group.interval, group.success_rate
        return {
            "settings": group.label,
            "seeds": str(len(group.seeds)),
            "return (IQM)": _cell(group.iqm),
            "95% interval": " to ".join(map(_cell, interval)) if interval else "-",
            "success": "" if rate is None else f"{rate:.1%}",
            "env steps": _cell(group.env_steps and round(group.env_steps)),
            "time": _duration(group.wall_s),
            "verdict": group.verdict,
        }

    rows = [row(group) for group in groups]
    header = [name for name in rows[0] if any(each[name] for each in rows)]
    _print_table(header, ([each[name] for name in header] for each in rows))
    for group in groups:
        for note in group.notes:
            print(f"{group.label}: {note}", file=sys.stderr)
    if any(group.too_few_seeds for group in groups):
        print(f"Too few seeds: with under {ENOUGH_SEEDS}, an interval is narrower than the truth")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def _duration(seconds: float | None) -> str:
    return "-" if seconds is None else str(timedelta(seconds=round(seconds)))


def _print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    """Lines are never wrapped or cut, so that a path can be copied from one."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


class Axis(StrEnum):
    steps = "steps"
    time = "time"


def plot(
    run_dirs: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, or folders of runs.")],
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The image to write. Unset: a window, or returns.png with no display.",
        ),
    ] = None,
    x: Annotated[Axis, Option(metavar="steps|time", help="The horizontal axis.")] = Axis.steps,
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
