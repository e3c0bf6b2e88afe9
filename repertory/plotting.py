"""Draws the returns of runs. Runs that differ only in their seed share a line and a band."""

import io
import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from repertory.protos.support.errors import InputError
from repertory.protos.support.extras import require
from repertory.result import RETURN, Curve, load_task_curves
from repertory.store.changes import read_changes
from repertory.store.directory import RunDirectory, write_output
from repertory.studies.groups import (
    ALWAYS_NAMED,
    CHANGED,
    SWEEP_FILES,
    Paths,
    StoredRun,
    find_runs,
    group_seeds,
    kin_of,
    read_run,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Axis = Literal["steps", "time"]

SIZE_INCHES = (11, 4.2)
ROW_INCHES = 2.0
REDRAW_EVERY_S = 2.0
_BAND_POINTS = 200
_BAND_NOTE = "Thick line: mean of the seeds. Band: from the lowest seed to the highest."
_CHANGE_NOTE = "Dotted: a setting was changed."
_LABELS = {"success_rate": "success rate", "task/return": "return by task"}
_LABELS |= {"task/success_rate": "success by task"}
_MAX_NAMED_TASKS = 12
# A long curve is cut into about this many, which is more than a panel has pixels.
_STRETCHES = 2000
_MAX_LABEL_SETTINGS = 3
_NOTES = {"run.init_from": "warm start from {}", CHANGED: "changed along the way"}


def plot(
    *run_dirs: str | os.PathLike[str],
    x: Axis = "steps",
    window: int | None = None,
    figure: "Figure | None" = None,
) -> "Figure":
    """Training and evaluation returns, side by side. A band spans the seeds' lowest to highest.

    Below them, the success rate and each of `env.info_keys` get a row of their own, and so do the
    tasks of `env.task_key`. A dotted line marks each change of settings.
    `window` is the number of points in the moving average. Unset: a twentieth of them.
    """
    require("matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    if not run_dirs or x not in ("steps", "time") or (window is not None and window < 1):
        raise InputError("a plot needs a run, steps or time for x, and a window of 1 or more")
    groups = _group(run_dirs)
    if any(read_run(runs[0]).settings["offline.updates"] for _, runs in groups):
        x = "time"  # Offline updates take no env steps.
    traces = [[_read_traces(run, x, window) for run in runs] for _, runs in groups]
    every = list(dict.fromkeys(name for runs in traces for run in runs for name in run))
    names = list(dict.fromkeys(map(_row_of, every)))
    figure = figure or Figure(SIZE_INCHES, dpi=120)
    figure.clear()
    figure.set_layout_engine("constrained")
    if len(names) > 1:
        figure.set_figheight(SIZE_INCHES[1] + ROW_INCHES * (len(names) - 1))
    rows = figure.subplots(len(names), 2, sharex=True, sharey="row", squeeze=False)
    lines = []
    for name, (training, evaluation) in zip(names, rows, strict=True):
        if name not in every:
            _draw_tasks(training, evaluation, name, traces)
        for index, runs in enumerate(traces if name in every else ()):
            pairs = [run[name] for run in runs if name in run]
            style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            line = _draw(training, [episodes for episodes, _ in pairs], style)
            lines += [line] * (name == RETURN)
            style |= {"marker": "." if len(runs) == 1 else ""}
            _draw(evaluation, [evaluations for _, evaluations in pairs], style)
        label = _LABELS.get(name, name.removeprefix("info/"))
        training.set_ylabel(label, parse_math=False)
    training, evaluation = rows[0]
    notes = [_BAND_NOTE] * bool(training.collections or evaluation.collections)
    training.set_title("Training episodes, moving average")
    evaluation.set_title("Evaluation, without noise")
    for axes in rows[-1]:
        axes.set_xlabel("env steps" if x == "steps" else "seconds")
    marks = [
        (place, f"C{index}")
        for index, (_, runs) in enumerate(groups)
        for place in {each for run in runs for each in _changes(run, x)}
    ]
    for axes in rows.flat:
        if marks:
            places, colors = zip(*marks, strict=True)
            options = {"transform": axes.get_xaxis_transform(), "lw": 0.8, "label": "_changes"}
            axes.vlines(places, 0, 1, list(colors), ":", **options)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    notes += [_CHANGE_NOTE] * bool(marks)
    legend = figure.legend(
        lines,
        [label for label, _ in groups],
        title=" ".join(notes) or None,
        loc="outside lower center",
        ncols=min(3, len(groups)),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def save(figure: "Figure", path: Path) -> None:
    """Atomically, so that a viewer that follows the file never sees half of it."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{path} must end in .png, .svg, .pdf or another of matplotlib's formats")
    figure.savefig(data := io.BytesIO(), format=kind)
    write_output(path, data.getvalue())


def has_display() -> bool:
    require("matplotlib")
    from matplotlib import pyplot

    figure = pyplot.figure()
    pyplot.close(figure)
    return figure.canvas.required_interactive_framework is not None


def show(run_dirs: Paths, x: Axis, window: int | None, out: Path | None, follow: bool) -> None:
    """In a window, or in the file `out`. With `follow`, again and again until the runs end."""
    require("matplotlib")
    from matplotlib import pyplot

    figure = None if out else pyplot.figure("Repertory", SIZE_INCHES)
    while True:
        directories = [RunDirectory(path) for path in find_runs(run_dirs)]
        sweeps = [RunDirectory(Path(each).expanduser() / SWEEP_FILES) for each in run_dirs]
        goes_on = follow and any(each.is_live() for each in (*directories, *sweeps))
        # A run that is starting has no config yet.
        ready = [each.path for each in directories if not goes_on or each.holds_a_run()]
        if ready:
            figure = plot(*ready, x=x, window=window, figure=figure)
            if out:
                save(figure, out)
        if not goes_on:
            break
        if out:
            time.sleep(REDRAW_EVERY_S)
        else:
            pyplot.pause(REDRAW_EVERY_S)
            if not pyplot.get_fignums():
                return
    if not out:
        pyplot.show()


def _group(run_dirs: Paths) -> list[tuple[str, list[Path]]]:
    """The seeds of each config, under a label that tells them from the others."""
    paths = find_runs(run_dirs)
    # A run that is starting has no config yet.
    begun = [path for path in paths if RunDirectory(path).holds_a_run()]
    groups = group_seeds(map(read_run, begun or paths))
    names = [_name(group[0], [other[0].settings for other in groups]) for group in groups]
    labelled = []
    for name, group in zip(names, groups, strict=True):
        place = [str(group[0].path)] if names.count(name) > 1 else []
        seeds = [f"{len(group)} seeds"] if len(group) > 1 else []
        labelled.append((", ".join(name + place + seeds), [run.path for run in group]))
    return labelled


def _name(run: StoredRun, everyone: list[dict[str, Any]]) -> list[str]:
    """Its task and algorithm, and how it differs from the others that share them."""
    settings = run.settings
    different = run.differing(kin_of(settings, everyone))
    own = [
        f"{key}={shorten(str(value), 60)}" for key, value in different.items() if key not in _NOTES
    ]
    return [
        *(settings[key] for key in ALWAYS_NAMED),
        *(note.format(settings[key]) for key, note in _NOTES.items() if settings[key]),
        *(own if len(own) <= _MAX_LABEL_SETTINGS else [str(run.path)]),
    ]


class _Trace(NamedTuple):
    """The points of a curve that are drawn, in the order of x."""

    x: np.ndarray
    returns: np.ndarray
    average: np.ndarray


def _read_traces(run_dir: Path, x: Axis, window: int | None) -> dict[str, tuple[_Trace, _Trace]]:
    return {
        name: (_trace(episodes, x, window), _trace(evaluations, x, 1))
        for name, (episodes, evaluations) in load_task_curves(run_dir).items()
    }


def _row_of(name: str) -> str:
    """All tasks share one row for each figure."""
    return f"task/{name.rpartition('/')[2]}" if name.startswith("task/") else name


def _changes(run_dir: Path, x: Axis) -> list[float]:
    places = (
        each.env_steps if x == "steps" else each.wall_s
        for each in read_changes(RunDirectory(run_dir))
    )
    return [place for place in places if place is not None]


def _draw_tasks(
    training: "Axes",
    evaluation: "Axes",
    row: str,
    traces: list[list[dict[str, tuple[_Trace, _Trace]]]],
) -> None:
    """A colour for each task, and a style of line for each group of runs."""
    names = sorted(
        {name for runs in traces for run in runs for name in run if _row_of(name) == row}
    )
    lines: dict[str, Any] = {}
    for (place, name), (index, runs) in itertools.product(enumerate(names), enumerate(traces)):
        style = {"color": f"C{place}", "linestyle": ("-", "--", ":")[index % 3]}
        for side, axes in enumerate((training, evaluation)):
            line = _draw(axes, [run[name][side] for run in runs if name in run], style)
        lines.setdefault(name.removeprefix("task/").rpartition("/")[0], line)
    if len(lines) <= _MAX_NAMED_TASKS:
        place_options: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
        legend = evaluation.legend(
            lines.values(), lines, fontsize="x-small", frameon=False, **place_options
        )
        for text in legend.get_texts():
            text.set_parse_math(False)


def _trace(curve: Curve, x: Axis, window: int | None) -> _Trace:
    xs, returns = curve.env_steps if x == "steps" else curve.wall_s, curve.returns
    # An evaluation is logged at the step of its weights, which need not be the newest.
    order = np.argsort(xs, kind="stable")
    order = order[np.isfinite(returns)[order]]
    returns = returns[order]
    shown = _outline(returns)
    average = moving_average(returns, window or max(1, len(returns) // 20), shown)
    return _Trace(xs[order[shown]], returns[shown], average)


def _outline(values: np.ndarray) -> np.ndarray:
    """Indices of the ends, and of each stretch's lowest and highest: all that pixels can show."""
    width = max(1, len(values) // _STRETCHES)
    kept = {0, len(values) - 1} if len(values) else set()
    for start in range(0, len(values), width):
        stretch = values[start : start + width]
        kept |= {start + int(stretch.argmin()), start + int(stretch.argmax())}
    return np.array(sorted(kept), int)


def _draw(axes: "Axes", traces: Sequence[_Trace], style: dict[str, Any]) -> Any:
    traces = [trace for trace in traces if len(trace.x)]
    if len(traces) == 1:
        axes.plot(traces[0].x, traces[0].returns, color=style["color"], alpha=0.2, linewidth=0.6)
        return axes.plot(traces[0].x, traces[0].average, **style)[0]
    for trace in traces:
        axes.plot(trace.x, trace.average, color=style["color"], alpha=0.45, linewidth=0.8)
    # Only where every run has got to, or a seed that ends early would pull the mean about.
    start = max((trace.x[0] for trace in traces), default=1)
    end = min((trace.x[-1] for trace in traces), default=0)
    if start > end:
        return axes.plot([], [], **style)[0]
    grid = np.linspace(start, end, _BAND_POINTS)
    table = np.array([np.interp(grid, trace.x, trace.average) for trace in traces])
    axes.fill_between(grid, table.min(0), table.max(0), color=style["color"], alpha=0.18, lw=0)
    return axes.plot(grid, table.mean(0), linewidth=2, **style)[0]


def moving_average(values: np.ndarray, window: int, at: np.ndarray | None = None) -> np.ndarray:
    """Centred, and narrower near the ends, so that it neither lags nor hides the last points.

    `at` holds the indices to give it for. Unset: all.
    """
    index = np.arange(len(values)) if at is None else at
    reach = np.minimum(min(window // 2, len(values)), np.minimum(index, len(values) - 1 - index))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)
