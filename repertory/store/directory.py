"""A run directory: its layout, its lock, and the ways to write into it that lose nothing."""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from repertory.protos.support.errors import InputError
from repertory.store import contents
from repertory.store.contents import IDENTITY, PARTIAL_SUFFIX, SUMMARY, Contents

logger = logging.getLogger(__name__)

SET_ASIDE = "set-aside"
MANIFEST_FORMAT = 3
BASE_VARIABLE = "REPERTORY_RUNS_IN"
_LOCK_WAIT_S = 2.0
LIVE_STATUSES = ("starting", "running", "paused")


def anchor(path: str) -> Path:
    """Makes a run's path absolute. A Ray job works in a temporary copy, so there it uses home."""
    base = os.environ.get(BASE_VARIABLE) or ("~" if "runtime_resources" in Path.cwd().parts else "")
    return Path(base).expanduser().absolute() / Path(path).expanduser()


def fresh_name(env_id: str) -> str:
    task = re.sub(r"[^\w-]+", "-", env_id).strip("-")[:60]
    return f"runs/{task}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def write_atomically(
    path: Path,
    data: bytes,
    *,
    durable: bool = True,
    mode: int = 0o666,
    suffix: str = PARTIAL_SUFFIX,
) -> None:
    """Readers see the old content or the new. `durable` makes that hold across a power cut."""
    partial = path.with_name(path.name + suffix)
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


def open_log(path: Path) -> BinaryIO:
    """To append lines to, also after a crash has cut the last one short."""
    file = path.open("a+b")
    if file.tell():
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":
            file.write(b"\n")
    return file


def write_output(path: Path, data: bytes) -> None:
    """A file that the user asked for, at a path of their choosing."""
    try:
        path.expanduser().parent.mkdir(parents=True, exist_ok=True)
        # Outside a run directory, a name that ends in .partial may be the user's.
        suffix = f".{os.urandom(4).hex()}{PARTIAL_SUFFIX}"
        write_atomically(path.expanduser(), data, durable=False, suffix=suffix)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def dump_manifest(fields: dict[str, Any]) -> bytes:
    """As JSON with a checksum, since a manifest decides which files are deleted."""
    fields = {"format": MANIFEST_FORMAT} | fields
    return json.dumps(fields | {"sha256": _checksum(fields)}, separators=(",", ":")).encode()


def load_manifest(
    text: bytes, source: object, lift: Callable[[dict[str, Any]], dict[str, Any]]
) -> dict[str, Any]:
    """Damage raises one of `MALFORMED`. `lift` gets a manifest that has no checksum."""
    fields = {**json.loads(text)}
    checksum = fields.pop("sha256", None)
    if checksum not in (None, _checksum(fields)):
        raise ValueError("its checksum does not match")
    if fields["format"] > MANIFEST_FORMAT:
        raise InputError(f"{source} has format {fields['format']}: it needs a newer Repertory")
    return fields if checksum else lift(fields)


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def fresh_set_aside() -> str:
    return f"{SET_ASIDE}/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


class RunDirectory:
    """The paths of one run's files, and whether a live run holds them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity = path / IDENTITY
        self.config = path / contents.CONFIG
        self.summary = path / SUMMARY
        self.journal = path / contents.JOURNAL
        self.changes = path / contents.CHANGES
        self.episodes = path / contents.EPISODES
        self.policy = path / contents.POLICY
        self.best = path / contents.BEST
        self.demos = path / contents.DEMOS
        self.checkpoints = path / "checkpoints"
        self.videos = path / "videos"
        self.token = path / "token"
        self.certificate = path / "certificate.pem"
        self.lock = path / "lock"

    def earlier_best(self, env_steps: int) -> Path:
        """Where the best policy so far goes, when the environment changes at `env_steps`."""
        return self.path / f"best-{env_steps:012}.safetensors"

    def contents(self) -> Contents:
        return Contents.of(self.path)

    def holds_a_run(self) -> bool:
        return self.config.is_file() and self.contents().is_ours()

    def set_aside(self, paths: Iterable[Path], why: str, folder: str | None = None) -> None:
        """Moves files to a new folder in `set-aside/`, which no run reads or prunes."""
        aside, moved = self.path / (folder or fresh_set_aside()), []
        for path in paths:
            target = aside / (name := path.relative_to(self.path))
            if path.exists() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)
                moved.append(str(name))
        if moved:
            more = f" and {len(moved) - 5} more files" if len(moved) > 5 else ""
            logger.warning("Moved %s%s to %s: %s", ", ".join(moved[:5]), more, aside, why)

    def record(self, **facts: Any) -> None:
        """Sets entries of the identity file."""
        known = self.contents().read_json(IDENTITY)
        if (wanted := {"format": 1} | known | facts) != known:
            write_atomically(self.identity, json.dumps(wanted).encode() + b"\n")

    def write_credentials(self, token: str, certificate: bytes | None) -> None:
        """Leaves what commands need to reach the live run."""
        write_atomically(self.token, token.encode(), durable=False, mode=0o600)
        if self.owns_certificate():
            if self.certificate.read_bytes() == certificate:
                return
            self.certificate.unlink()
        if certificate:
            self.claim_certificate(certificate)
            write_atomically(self.certificate, certificate)

    def last_access(self) -> tuple[str | None, int | None]:
        """The token and the control port of the last invocation, as far as they are known."""
        address = str(self.contents().read_json(SUMMARY).get("control_address"))
        token, port = None, re.fullmatch(r".*:(\d{1,5})", address)
        with suppress(OSError, ValueError):
            token = re.fullmatch(r"[!-~]+", self.token.read_text().strip())
        return token and token[0], int(port[1]) if port else None

    def claim_certificate(self, certificate: bytes) -> None:
        """Records it as our copy, which tells it from a user's file of the same name."""
        self.record(certificate_sha256=hashlib.sha256(certificate).hexdigest())

    def owns_certificate(self) -> bool:
        if not self.certificate.is_file():
            return False
        found = hashlib.sha256(self.certificate.read_bytes()).hexdigest()
        return found == self.contents().read_json(IDENTITY).get("certificate_sha256")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel holds the lock, so it ends with the process, however that ends."""
        # `status` holds the lock for an instant, and a run that is ending for a little longer.
        deadline = time.monotonic() + _LOCK_WAIT_S
        while True:
            with self._open_lock() as file:
                # A refused command removes the file that it made, perhaps after we opened it.
                if _try_lock(file, fcntl.LOCK_EX) and os.fstat(file.fileno()).st_nlink:
                    with self.outdating_summary():
                        yield
                    return
            if time.monotonic() > deadline:
                raise InputError(f"{self.path} is in use by a live run")
            time.sleep(0.05)

    def _open_lock(self) -> BinaryIO:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return self.lock.open("ab")
        except OSError as error:
            raise InputError(
                f"cannot use {self.path} as the run directory: {error.strerror}"
            ) from None

    @contextmanager
    def outdating_summary(self) -> Iterator[None]:
        """Marks the present summary as an earlier invocation's, by a lock on it.

        That changes nothing on disk, and the next summary is a new file, without the mark.
        """
        with ExitStack() as stack:
            with suppress(OSError):
                file = stack.enter_context(self.summary.open("r+b"))
                for _ in range(20):  # A reader holds it for an instant.
                    if _try_lock(file, fcntl.LOCK_EX):
                        break
                    time.sleep(0.005)
            yield

    def is_live(self) -> bool:
        try:
            with self.lock.open("rb") as file:
                return not _try_lock(file, fcntl.LOCK_SH)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False

    def read_summary(self) -> dict[str, Any]:
        """The run's state now, which the file alone does not give at the start or after the end."""
        was_live = self.is_live()
        try:
            with self.summary.open("rb") as file:
                text, is_outdated = file.read(), not _try_lock(file, fcntl.LOCK_SH)
            if is_outdated:
                return _starting(self.contents().read_json(SUMMARY))
            found = json.loads(text)
            goes_on = found["status"] in LIVE_STATUSES and (was_live or self.is_live())
            return found if goes_on else _ended(found)
        except (FileNotFoundError, NotADirectoryError):
            if was_live or self.is_live():
                return _starting({})
            if self.identity.exists():
                return _ended(_starting({}))
            raise InputError(f"{self.path} holds no run: it has no summary.json") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {self.summary}: {error!r}") from None


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _at_rest() -> dict[str, Any]:
    return {
        "env_steps_per_s": 0.0,
        "updates_per_s": 0.0,
        "bottleneck": "none",
        "time_left_s": None,
        "actors": 0,
        "pending_actors": 0,
        "workers": [],
        "outside_actors": [],
        "starting_workers": 0,
        "shard_addresses": [],
        "metrics_url": None,
        "control_address": None,
    }


def _starting(earlier: dict[str, Any]) -> dict[str, Any]:
    """The summary of an invocation that has written none yet. The earlier totals still hold."""
    totals = {
        "algo": "auto",
        "env_steps": 0,
        "updates": 0,
        "wall_s": 0.0,
        "eval_return": None,
        "success_rate": None,
        "eval_info": {},
        "eval_tasks": {},
        "weights_version": 0,
        "restarts": dict.fromkeys(("actor", "shard", "learner", "evaluator"), 0),
    }
    return {
        "format": 1,
        "status": "starting",
        "reason": None,
        **{key: earlier.get(key, blank) for key, blank in totals.items()},
        "episode_return": None,
        "episode_success_rate": None,
        "episode_info": {},
        "episode_length": None,
        **{key: {} for key in ("episode_tasks", "learning", "wait_shares", "curves", "changes")},
        "findings": [],
        "attributes": {},
        "replay_size": 0,
        "lost_rows": 0,
        "unsaved_rows": 0,
        "noise_multiplier": 1.0,
        "device": None,
        **_at_rest(),
    }


def _ended(summary: dict[str, Any]) -> dict[str, Any]:
    """Without the rates, workers and addresses. A run that never wrote its ending is `lost`."""
    if summary["status"] in LIVE_STATUSES:
        summary = summary | {"status": "lost", "reason": "the driver died"}
    return summary | _at_rest()
