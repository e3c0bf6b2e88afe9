"""The layout of a run directory, its lock, and atomic writes into it."""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from protos.errors import InputError

BASE_VARIABLE = "REPERTORY_RUNS_IN"
PARTIAL_SUFFIX = ".partial"
_LOCK_WAIT_S = 2.0


def anchor(path: str) -> Path:
    """Makes a run's path absolute. A Ray job works in a temporary copy, so there it uses home."""
    base = os.environ.get(BASE_VARIABLE) or ("~" if "runtime_resources" in Path.cwd().parts else "")
    return Path(base).expanduser().absolute() / Path(path).expanduser()


def fresh_name(env_id: str) -> str:
    task = re.sub(r"[^\w-]+", "-", env_id).strip("-")[:60]
    return f"runs/{task}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def write_atomically(path: Path, data: bytes, *, durable: bool = True, mode: int = 0o666) -> None:
    """Readers see the old content or the new. `durable` makes that hold across a power cut."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_output(path: Path, data: bytes) -> None:
    """A file that the user asked for, at a path of their choosing."""
    try:
        path.expanduser().parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.expanduser(), data, durable=False)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.summary = path / "summary.json"
        self.journal = path / "metrics.jsonl"
        self.policy = path / "policy.safetensors"
        self.best = path / "best.safetensors"
        self.checkpoints = path / "checkpoints"
        self.videos = path / "videos"
        self.token = path / "token"
        self.certificate = path / "certificate.pem"
        self.lock = path / "lock"

    def holds_a_run(self) -> bool:
        return self.config.is_file() and any(
            path.exists() for path in (self.summary, self.checkpoints)
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel holds the lock, so it ends with the process, however that ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = self.lock.open("ab")
        except OSError as error:
            raise InputError(
                f"cannot use {self.path} as the run directory: {error.strerror}"
            ) from None
        with file:
            # `status` holds the lock for an instant, and a run that is ending for a little longer.
            deadline = time.monotonic() + _LOCK_WAIT_S
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise InputError(f"{self.path} is in use by a live run")
                time.sleep(0.05)
            yield

    def is_live(self) -> bool:
        try:
            with self.lock.open("rb") as file:
                return not _try_lock(file, fcntl.LOCK_SH)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def read_summary(self) -> dict[str, Any]:
        """A summary that says the run is going, when its driver is gone, comes back as `lost`."""
        live = self.is_live()
        try:
            summary = json.loads(self.summary.read_bytes())
            if summary["status"] in ("starting", "running") and not live:
                lost = {"status": "lost", "reason": "the driver died", "workers": [], "actors": 0}
                summary |= lost
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.path} holds no run: it has no summary.json") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {self.summary}: {error!r}") from None
        return summary


def _try_lock(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
