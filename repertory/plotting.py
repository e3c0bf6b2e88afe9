"""Draws the returns of runs. Runs that differ only in their seed share a line and a band."""

import io
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from protos.errors import InputError
from protos.extras import require
from repertory.config import yaml_text
from repertory.result import Curve, load_curves
from repertory.store.directory import RunDirectory, write_output

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Paths = Sequence[str | os.PathLike[str]]
Axis = Literal["steps", "time"]

SIZE_INCHES = (11, 4.2)
REDRAW_EVERY_S = 2.0
_BAND_POINTS = 200
_MAX_LABEL_SETTINGS = 3
# These say where and for how long a run goes on, and not how it learns.
_INCIDENTAL = {"format", "run", "cluster", "metrics", "checkpoint", "eval"}


def plot(
    *run_dirs: str | os.PathLike[str],
    x: Axis = "steps",
    window: int | None = None,
    figure: "Figure | None" = None,
) -> "Figure":
    """Training and evaluation returns, side by side. A band spans the seeds' lowest to highest.

    `window` is the number of points in the moving average. Unset: a twentieth of them.
    """
    require("matplotlib")
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    if not run_dirs or x not in ("steps", "time") or (window is not None and window < 1):
        raise InputError("a plot needs a run, steps or time for x, and a window of 1 or more")
    groups = _group(run_dirs)
    figure = figure or Figure(SIZE_INCHES, dpi=120)
    figure.clear()
    figure.set_layout_engine("constrained")
    training, evaluation = figure.subplots(1, 2, sharex=True, sharey=True)
    lines = []
    for index, runs in enumerate(groups.values()):
        episodes, evaluations = zip(*map(load_curves, runs), strict=True)
        style = {"color": f"C{index}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
        lines.append(_draw(training, episodes, x, window, style))
        _draw(evaluation, evaluations, x, 1, style | {"marker": "." if len(runs) == 1 else ""})
    training.set(title="Training episodes, moving average", ylabel="return")
    evaluation.set(title="Evaluation, without noise")
    for axes in training, evaluation:
        axes.set_xlabel("env steps" if x == "steps" else "seconds")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(
        lines, list(groups), loc="outside lower center", ncols=min(3, len(groups)), frameon=False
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
        goes_on = follow and any(RunDirectory(Path(each)).is_live() for each in run_dirs)
        # A run that is starting has no config yet.
        ready = [each for each in run_dirs if not goes_on or RunDirectory(Path(each)).holds_a_run()]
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


def _group(run_dirs: Paths) -> dict[str, list[Path]]:
    """The runs of each config, under a label that tells it from the others."""
    configs: list[dict[str, Any]] = []
    members: list[list[Path]] = []
    for path in dict.fromkeys(Path(each).expanduser() for each in run_dirs):
        if (config := _read_config(path)) not in configs:
            configs.append(config)
            members.append([])
        members[configs.index(config)].append(path)
    groups = {}
    for config, paths in zip(configs, members, strict=True):
        kin = [c for c in configs if all(c[k] == config[k] for k in ("env.id", "algo.name"))]
        own = [f"{k}={v}" for k, v in config.items() if any(c.get(k) != v for c in kin)]
        details = own if len(own) <= _MAX_LABEL_SETTINGS else [str(paths[0])]
        seeds = [f"{len(paths)} seeds"] if len(paths) > 1 else []
        groups[", ".join([config["env.id"], config["algo.name"], *details, *seeds])] = paths
    return groups


def _read_config(path: Path) -> dict[str, Any]:
    directory = RunDirectory(path)
    if not directory.holds_a_run():
        raise InputError(f"{path} holds no run")
    try:
        sections = yaml_text.read_file(directory.config)
        return {"env.id": sections["env"]["id"], "algo.name": sections["algo"]["name"]} | {
            f"{name}.{key}": value
            for name, values in sections.items()
            if name not in _INCIDENTAL
            for key, value in values.items()
        }
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{directory.config} is not the config of a run") from None


def _draw(
    axes: "Axes", curves: Sequence[Curve], x: Axis, window: int | None, style: dict[str, Any]
) -> Any:
    curves = [curve for curve in curves if len(curve.returns)]
    xs = [curve.env_steps if x == "steps" else curve.wall_s for curve in curves]
    ys = [moving_average(c.returns, window or max(1, len(c.returns) // 20)) for c in curves]
    if len(curves) == 1:
        axes.plot(xs[0], curves[0].returns, color=style["color"], alpha=0.2, linewidth=0.6)
        return axes.plot(xs[0], ys[0], **style)[0]
    for own_x, own_y in zip(xs, ys, strict=True):
        axes.plot(own_x, own_y, color=style["color"], alpha=0.45, linewidth=0.8)
    # Only where every run has got to, or a seed that ends early would pull the mean about.
    start, end = max((own[0] for own in xs), default=1), min((own[-1] for own in xs), default=0)
    if start > end:
        return axes.plot([], [], **style)[0]
    grid = np.linspace(start, end, _BAND_POINTS)
    table = np.array([np.interp(grid, *pair) for pair in zip(xs, ys, strict=True)])
    axes.fill_between(grid, table.min(0), table.max(0), color=style["color"], alpha=0.18, lw=0)
    return axes.plot(grid, table.mean(0), linewidth=2, **style)[0]


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Centred, and narrower near the ends, so that it neither lags nor hides the last points."""
    index = np.arange(len(values))
    reach = np.minimum(window // 2, np.minimum(index, index[::-1]))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)
