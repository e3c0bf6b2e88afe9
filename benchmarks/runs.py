"""Drives the installed `repertory` command, as a user would."""

import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from benchmarks.report import RESULTS
from repertory.control.client import RunClient

T = TypeVar("T")

COMMAND = [sys.executable, "-m", "repertory"]
FRESH_SEED = 1000
ROOT = Path(__file__).resolve().parent.parent


class Timing(NamedTuple):
    """Seconds from the command."""

    first_step_s: float
    exit_s: float


def train(arguments: list[str], run_dir: Path, timeout_s: float = 3600) -> Timing:
    started = time.monotonic()
    with LiveRun(arguments, run_dir) as run:
        # The summary is written twice a second, so this errs on the late side.
        eventually(lambda: run.process.poll() is not None or _has_stepped(run_dir), timeout_s)
        first_step_s = time.monotonic() - started
        run.finish(timeout_s)
        return Timing(first_step_s, time.monotonic() - started)


def source_of(revision: str | None = None) -> dict[str, Any]:
    """The options with which a `LiveRun` runs a git revision, or else this checkout as it is."""
    folder = _checkout(revision) if revision else ROOT
    return {"cwd": folder, "env": {"PYTHONPATH": str(folder)}}


def commit_of(revision: str) -> str:
    command = ["git", "rev-parse", "--short", "--verify", "--end-of-options", revision]
    if (found := subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)).returncode:
        raise ValueError(f"git knows no revision {revision}")
    return found.stdout.strip()


@cache
def _checkout(commit: str) -> Path:
    (folder := (RESULTS / "revisions" / commit).resolve()).mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT, timeout=60)
    subprocess.run(["tar", "-x", "--skip-old-files"], input=archive, cwd=folder, check=True)
    return folder


def _has_stepped(run_dir: Path) -> bool:
    return (run_dir / "summary.json").exists() and summary(run_dir)["env_steps"] > 0


def fresh_return(run_dir: Path, episodes: int) -> float:
    return fresh_scores(run_dir, episodes)["mean_return"]


def fresh_scores(run_dir: Path, episodes: int) -> dict[str, Any]:
    options = ["--episodes", str(episodes), "--seed", str(FRESH_SEED), "--json"]
    output = subprocess.check_output([*COMMAND, "eval", str(run_dir), *options], timeout=1800)
    return json.loads(output.splitlines()[-1])


def summary(run_dir: Path) -> dict[str, Any]:
    return json.loads((run_dir / "summary.json").read_text())


def eventually(condition: Callable[[], T | None], timeout_s: float = 60) -> T:
    deadline, pause_s = time.monotonic() + timeout_s, 0.001
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {timeout_s} s")
        time.sleep(pause_s := min(0.1, 1.5 * pause_s))
    return result


class LiveRun:
    """A `repertory train` in the background. Leaving the block kills what is left of it."""

    def __init__(self, arguments: Sequence[Any], run_dir: Path, **popen: Any) -> None:
        self.dir = run_dir
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # Every process of the run inherits this, so it tells which are ours.
        self._mark = uuid.uuid4().hex
        environment = os.environ | popen.pop("env", {}) | {"RUN_MARK": self._mark}
        command = [*COMMAND, "train", *map(str, arguments), "--run-dir", str(run_dir.absolute())]
        self.process = subprocess.Popen(
            command,
            stdout=self._log,
            stderr=self._log,
            env=environment,
            start_new_session=True,
            **popen,
        )

    def __enter__(self) -> "LiveRun":
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait(30)
        if kind:
            print(self.output, file=sys.stderr)
        self._log.close()

    @property
    def output(self) -> str:
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    def processes(self) -> list[psutil.Process]:
        """A process's title can overwrite its environment, so sessions count too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                in_session = os.getsid(process.pid) == self.process.pid
                ours = in_session or process.environ().get("RUN_MARK") == self._mark
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def status(self) -> dict[str, Any]:
        return RunClient(str(self.dir)).status()

    def until(
        self, condition: Callable[[dict[str, Any]], Any], timeout_s: float = 90
    ) -> dict[str, Any]:
        """Waits for a running status that meets the condition."""

        def check() -> dict[str, Any] | None:
            if self.process.poll() is not None:
                raise RuntimeError(f"the run ended early, with status {self.process.returncode}")
            status = self.status() if (self.dir / "summary.json").exists() else {}
            return status if status.get("status") == "running" and condition(status) else None

        return eventually(check, timeout_s)

    def until_learning(self) -> dict[str, Any]:
        """Waits until every worker is at work, and then for an update."""
        updates = self.until(lambda status: not status["starting_workers"])["updates"]
        return self.until(lambda status: status["updates"] > updates)

    def pids(self, role: str) -> list[int]:
        return [worker["pid"] for worker in self.status()["workers"] if worker["role"] == role]

    def finish(self, timeout_s: float = 120) -> dict[str, Any]:
        if self.process.wait(timeout_s):
            raise RuntimeError(f"the run exited with {self.process.returncode}")
        return summary(self.dir)

    def stop(self) -> dict[str, Any]:
        RunClient(str(self.dir)).stop()
        return self.finish()
