"""Prints a benchmark's figures, and keeps them with the hardware, the versions and a plot."""

import json
import os
import platform
import shutil
from importlib import metadata
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

RESULTS = Path("build/bench")
_PACKAGES = (
    "torch",
    "numpy",
    "ray",
    "grpcio",
    "gymnasium",
    "stable-baselines3",
    "sbx-rl",
    "jax",
    "cpprb",
)


def scratch_run(name: str) -> Path:
    """A place for a run, cleared of the last one."""
    shutil.rmtree(run_dir := RESULTS / "runs" / name, ignore_errors=True)
    return run_dir


def machine() -> dict[str, Any]:
    cpu = platform.processor()
    if (cpuinfo := Path("/proc/cpuinfo")).exists():
        names = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].partition(": ")[2] if names else cpu
    installed = {
        dist.name.lower().replace("_", "-"): dist.version for dist in metadata.distributions()
    }
    versions = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"cpu": cpu, "cores": os.cpu_count(), "python": platform.python_version(), **versions}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return ", ".join(map(_cell, value)) if isinstance(value, list) else str(value)


def _plot_ratios(name: str, rows: list[dict[str, Any]]) -> None:
    """A bar for each column named `A / B`. A row's leading texts and counts label it."""
    bars = {
        ", ".join([*_labels(row), column]): value
        for row in rows
        for column, value in row.items()
        if " / " in column
    }
    if not bars or not find_spec("matplotlib"):
        return
    from matplotlib.figure import Figure

    figure = Figure((9, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values())), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_title(name)
    figure.supxlabel(_machine_line(), fontsize=6)
    figure.savefig(RESULTS / f"{name}.png")


def _labels(row: dict[str, Any]) -> list[str]:
    leading = takewhile(lambda item: isinstance(item[1], str | int), row.items())
    return [value if isinstance(value, str) else f"{key} {value}" for key, value in leading]


def _machine_line() -> str:
    return ", ".join(f"{key} {value}" for key, value in machine().items())


def report(name: str, rows: list[dict[str, Any]]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(
        json.dumps({"machine": machine(), "rows": rows}, indent=1)
    )
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n{name}: {_machine_line()}")
    print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
    for row in rows:
        print(
            "| " + " | ".join(_cell(row.get(column, "")) for column in columns) + " |", flush=True
        )
    _plot_ratios(name, rows)
