"""Prints a benchmark's figures as a table, and keeps them with the hardware and versions."""

import json
import os
import platform
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

RESULTS = Path("build/bench")
_PACKAGES = ("torch", "numpy", "ray", "grpcio", "gymnasium", "stable-baselines3", "cpprb")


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


def report(name: str, rows: list[dict[str, Any]]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(
        json.dumps({"machine": machine(), "rows": rows}, indent=1)
    )
    columns = list(dict.fromkeys(column for row in rows for column in row))
    print(f"\n{name}: " + ", ".join(f"{key} {value}" for key, value in machine().items()))
    print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
    for row in rows:
        print(
            "| " + " | ".join(_cell(row.get(column, "")) for column in columns) + " |", flush=True
        )
