"""Runs the trials of a sweep, each as a `repertory train` of its own, on one Ray."""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from repertory.backends.base import Cluster, Resources
from repertory.backends.ray.launch import SHARED_RAY_VARIABLE
from repertory.backends.ray.reaper import Reaper
from repertory.config.files import ConfigFile
from repertory.config.loading import load_request
from repertory.config.plan import Setup
from repertory.config.resolver import resolve_setup
from repertory.driver.placement import reservation, tries_for_a_gpu
from repertory.driver.signals import SignalWatch
from repertory.machine import (
    CORE_SHARE_VARIABLE,
    MEMORY_SHARE_VARIABLE,
    available_bytes,
    usable_cards,
    usable_cores,
)
from repertory.protos.support.errors import InputError
from repertory.store.directory import RunDirectory
from repertory.studies.cards import deal_cards
from repertory.studies.groups import SWEEP_FILES
from repertory.studies.trials import Trial, claim_folder, memory_share

logger = logging.getLogger(__name__)

LOG = "train.log"
STOP_WAIT_S = 900.0
# What a small run's processes take, before its replay buffer.
_LEAST_RUN_BYTES = 10**9
_POLL_S = 0.1


def run_sweep(folder: Path, trials: Sequence[Trial], jobs: int | None) -> list[Trial]:
    """Trains those that are not done. Returns those that failed.

    A signal stops every run with a checkpoint, and then raises SystemExit.
    """
    signals = SignalWatch()
    with ExitStack() as stack:
        if RunDirectory(folder).holds_a_run():
            raise InputError(f"{folder} holds a run. A sweep needs a folder for its runs")
        stack.enter_context(RunDirectory(folder / SWEEP_FILES).locked())
        claim_folder(folder, trials)
        waiting = [trial for trial in trials if not trial.is_done()]
        if not waiting:
            logger.info("All %d runs have finished already", len(trials))
            return []
        stack.enter_context(signals.watching())
        variables, fitting, cluster_cpus = _prepare(waiting, signals, stack)
        jobs = min(jobs or fitting, len(waiting))
        done = len(trials) - len(waiting)
        logger.info("%d runs, of which %d have finished. %d at once", len(trials), done, jobs)
        if jobs > 1 and any(trial.config.metrics.port for trial in waiting):
            raise InputError("runs side by side cannot share metrics.port. Leave it unset")
        variables[MEMORY_SHARE_VARIABLE] = str(memory_share(folder, available_bytes() // jobs))
        variables[CORE_SHARE_VARIABLE] = str(max(1, (cluster_cpus or usable_cores()) // jobs))
        wants_cards = cluster_cpus is None and any(
            trial.config.learner.device != "cpu" for trial in waiting
        )
        places = deal_cards(usable_cards() if wants_cards else {}, jobs)
        failed = _Pool([variables | place for place in places], signals).play(waiting)
    if signals.received:
        raise SystemExit(128 + signals.received[0])
    return failed


def _prepare(
    trials: Sequence[Trial], signals: SignalWatch, stack: ExitStack
) -> tuple[dict[str, str], int, float | None]:
    """Starts what the runs share. Returns their environment variables, how many fit, and the free
    CPUs of their cluster, if they learn on one."""
    variables = stack.enter_context(closing(Reaper())).environment
    setups = [resolve_setup(load_request(trial.config, run={"resume": False})) for trial in trials]
    on_ray = next((setup for setup in setups if not setup.run.inline), None)
    if on_ray is None:
        return variables, min(map(_fitting_here, setups)), None
    from repertory.backends.ray.cluster import connect

    backend = stack.enter_context(connect(on_ray, on_started=signals.install))
    if not backend.is_local:
        cluster = backend.cluster()
        return variables, min(_fitting_on(cluster, s) for s in setups), cluster.available.cpus
    shared = {SHARED_RAY_VARIABLE: backend.address}
    return variables | shared, min(map(_fitting_here, setups)), None


def _fitting_here(setup: Setup) -> int:
    """With a core for the learner and one for each actor."""
    cores = 1 if setup.run.inline else 1 + setup.first_actors
    return max(1, min(usable_cores() // cores, available_bytes() // _LEAST_RUN_BYTES))


def _fitting_on(cluster: Cluster, setup: Setup) -> int:
    needs, on_gpu = Resources(), tries_for_a_gpu(setup, cluster, is_local=False)
    counts = {
        "learner": 1,
        "shard": setup.replay.shards,
        "evaluator": 1,
        "actor": setup.first_actors,
    }
    for role, count in counts.items():
        needs = needs.plus(reservation(setup, role, on_gpu).resources, count)
    shares = (
        free / needed for free, needed in zip(cluster.available, needs, strict=True) if needed
    )
    return max(1, math.floor(min(shares, default=usable_cores())))


class _Pool:
    """Keeps a run going in each of `places`, which are environment variables. Each run has its own
    session, so signals reach it only from here."""

    def __init__(self, places: list[dict[str, str]], signals: SignalWatch) -> None:
        self._free_places = deque(places)
        self._jobs = len(places)
        self._signals = signals
        self._live: dict[subprocess.Popen[bytes], tuple[Trial, dict[str, str]]] = {}
        self._failed: list[Trial] = []

    def play(self, trials: Sequence[Trial]) -> list[Trial]:
        waiting = deque(trials)
        while (waiting or self._live) and not self._signals.received:
            while waiting and self._free_places:
                self._start(waiting.popleft())
            self._poll()
        if self._live:
            logger.info("Stopping. The same command goes on from here")
        for process, (trial, _) in self._live.items():
            trial.interruption_mark.touch()
            process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + STOP_WAIT_S
        while self._live and time.monotonic() < deadline:
            self._poll()
        return self._failed

    def _start(self, trial: Trial) -> None:
        config = trial.config
        if self._jobs > 1 and config.learner.threads == "auto":
            config = config.replace(learner={"threads": 1})
        command = [sys.executable, "-P", "-m", "repertory", "train", str(trial.config_file)]
        try:
            trial.config_file.write_text(ConfigFile(config.given()).text(), encoding="utf-8")
            trial.directory.path.mkdir(exist_ok=True)
            with (trial.directory.path / LOG).open("ab") as log:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | self._free_places[0],
                    start_new_session=True,
                )
        except OSError as error:
            self._failed.append(trial)
            logger.warning("%s could not start: %s", trial.name, error)
        else:
            self._live[process] = trial, self._free_places.popleft()
            logger.info(
                "%s %s", "Resumed" if trial.directory.holds_a_run() else "Began", trial.name
            )

    def _poll(self) -> None:
        time.sleep(_POLL_S)
        for process in [each for each in self._live if each.poll() is not None]:
            trial, place = self._live.pop(process)
            self._free_places.append(place)
            if not process.returncode:
                trial.interruption_mark.unlink(missing_ok=True)
            if process.returncode and not self._signals.received:
                self._failed.append(trial)
                log = trial.directory.path / LOG
                cause = f"it was killed by signal {-process.returncode}"
                cause = cause if process.returncode < 0 else _last_line(log)
                logger.warning("%s failed: %s. See %s", trial.name, cause, log)
            else:
                with suppress(InputError):  # It was stopped before it had begun.
                    summary = trial.directory.read_summary()
                    logger.info(
                        "%s %s: %s", summary["status"].title(), trial.name, summary["reason"]
                    )


def _last_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 1000))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]
