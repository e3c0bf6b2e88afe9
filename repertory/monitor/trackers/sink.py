"""The sink of one tracker: it starts the follower, and says when that falls behind."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from repertory.monitor.status import Status
from repertory.protos.support.extras import require
from repertory.store.directory import RunDirectory

logger = logging.getLogger(__name__)

CHECK_EVERY_S = 60.0
# At the end, a follower is awaited while it computes, and so much longer as it may be waiting for
# a tracker that has been answering, or for one that has not.
LAST_WAIT_S, ANSWERING_WAIT_S, SILENT_WAIT_S = 60.0, 15.0, 2.0
_BUSY_CPU_S = 0.2


def position_file(directory: RunDirectory, name: str) -> Path:
    return directory.path / f"tracker-{name}.json"


def sent_bytes(directory: RunDirectory, name: str) -> int:
    """How much of the journal the tracker has."""
    try:
        return int(json.loads(position_file(directory, name).read_bytes())["sent_bytes"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0


class TrackerSink:
    """Sends the journal to experiment trackers. It comes after the journal's sink, whose file it
    relies on."""

    def __init__(self, name: str, directory: RunDirectory) -> None:
        require(name)
        self._name = name
        self._directory = directory
        self._log = directory.path / f"tracker-{name}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._status = "failed"
        self._checked_at_s, self._due_bytes, self._has_warned = 0.0, 0, False

    def show(self, status: Status) -> None:
        self._status = status.status if status.has_ended else self._status
        if self._process is None and status.records and not self._has_warned:
            self._start()
        if self._process and status.totals.wall_s - self._checked_at_s >= CHECK_EVERY_S:
            if sent_bytes(self._directory, self._name) < self._due_bytes:
                self._warn(f"is over {CHECK_EVERY_S:g} s behind")
            self._checked_at_s = status.totals.wall_s
            with suppress(OSError):
                self._due_bytes = self._directory.journal.stat().st_size

    def close(self) -> None:
        if not (process := self._process):
            return
        assert process.stdin
        with suppress(OSError), process.stdin:
            process.stdin.write(self._status.encode())
        with suppress(psutil.Error):
            self._await(process)
        has_finished = process.poll() == 0
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if not has_finished:
            self._has_warned = False
            remedy = "a --resume" + " or `wandb sync`" * (self._name == "wandb")
            self._warn(f"may lack the last figures, which {remedy} would send")

    def _start(self) -> None:
        module = "repertory.monitor.trackers.follower"
        command = [sys.executable, "-P", "-m", module, self._name, str(self._directory.path)]
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
                )
        except OSError as error:
            self._warn(f"cannot be started: {error.strerror}")

    def _await(self, process: "subprocess.Popen[bytes]") -> None:
        follower, began_at = psutil.Process(process.pid), time.monotonic()
        busy_at, cpu_s = began_at, sum(follower.cpu_times()[:2])
        while process.poll() is None and (now := time.monotonic()) < began_at + LAST_WAIT_S:
            if (used_s := sum(follower.cpu_times()[:2])) > cpu_s + _BUSY_CPU_S:
                busy_at, cpu_s = now, used_s
            if follower.status() == psutil.STATUS_RUNNING:  # It may only be waiting for a core.
                busy_at = min(now, busy_at + 0.05)
            if now - busy_at > (ANSWERING_WAIT_S if self._is_answering() else SILENT_WAIT_S):
                return
            time.sleep(0.05)

    def _is_answering(self) -> bool:
        file = position_file(self._directory, self._name)
        return file.exists() and time.time() - file.stat().st_mtime < 2 * ANSWERING_WAIT_S

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The tracker %s %s. See %s", self._name, problem, self._log)
