"""A copy of the run directory elsewhere, for when the driver's disk is lost."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from repertory.protos.support.errors import InputError
from repertory.store.contents import (
    CHECKPOINT,
    CHUNK,
    CONFIG,
    EVENTS,
    FOLDERS,
    IDENTITY,
    MIRRORED,
    OURS,
    VIDEO,
)
from repertory.store.directory import RunDirectory
from repertory.store.fetching import Staging
from repertory.store.mirror_index import PARTS, MirrorIndex, Remote, read_blocks

logger = logging.getLogger(__name__)


class MirrorError(RuntimeError):
    """An upload failed. The mirror still holds a whole state of its run."""


class Comparison(NamedTuple):
    """How a mirror stands to the run directory."""

    run_id: str | None
    holds_a_run: bool
    is_another_run: bool
    is_newer: bool


class Mirror:
    """The mirror at a path or fsspec URI. Its methods block: call one at a time."""

    def __init__(self, uri: str, directory: RunDirectory) -> None:
        import fsspec  # It is slow to import, and most runs have no mirror.

        self.uri = uri
        # Rises as an upload gets on, which tells a slow one from one that has stalled.
        self.activity = 0
        self._directory = directory
        # The upload that this process made, or found and accepted at the start.
        self._known_revision: str | None = None
        try:
            self._fs, root = fsspec.core.url_to_fs(uri)
        except (ValueError, ImportError, OSError) as error:
            raise InputError(f"checkpoint.mirror {uri}: {error}") from None
        self._root = root.rstrip("/")
        self._is_local = "file" in self._fs.protocol
        here = directory.path.resolve()
        if self._is_local and (
            Path(root).resolve().is_relative_to(here) or here.is_relative_to(Path(root).resolve())
        ):
            raise InputError("checkpoint.mirror and the run directory must not contain each other")

    def newer_config(self, max_bytes: int) -> bytes | None:
        """The mirror's config.yaml, if a resume would fetch the run. This only reads."""
        with self._refusing("read"):
            remote = Remote(self._fs, self._root)
            found = self._compare(remote)
            if found.is_another_run or not found.is_newer or not remote.pieces(CONFIG):
                return None
            with remote.contents().open(CONFIG) as file:
                return file.read(max_bytes)

    def check(self, resume: bool) -> Comparison:
        """Refuses a mirror that this run cannot write, or must not. It is left as it was."""
        with self._refusing("read"):
            remote = Remote(self._fs, self._root)
            found = self._compare(remote)
        if name := _first_clash(remote):
            raise InputError(
                f"checkpoint.mirror {self.uri} has a {name} that no run wrote. Move it, or choose "
                "another mirror"
            )
        if found.is_another_run:
            raise InputError(
                f"checkpoint.mirror {self.uri} holds another run than {self._directory.path}. "
                "Choose another mirror, or an empty --run-dir to continue the mirror's run"
            )
        if found.holds_a_run and not resume:
            raise InputError(f"checkpoint.mirror {self.uri} holds a run: add --resume")
        with self._refusing("write to"):
            self._probe(remote)
        self._known_revision = remote.index.revision
        return found

    def fetch(self, staging: Staging) -> None:
        """Stages and commits what would make the run directory equal to the mirror."""
        logger.info("Fetching the run from %s", self.uri)
        with self._refusing("fetch the run from"):
            self._stage(Remote(self._fs, self._root), staging)

    def upload(self) -> None:
        """Sends what has changed. If it fails, the next call makes up for it."""
        try:
            self._upload(Remote(self._fs, self._root, self._note_progress))
        except MirrorError:
            raise
        except Exception as error:  # Each kind of storage raises errors of its own.
            raise MirrorError(f"cannot write to the mirror {self.uri}: {_cause(error)}") from error

    def _note_progress(self) -> None:
        self.activity += 1

    def _upload(self, remote: Remote) -> None:
        from repertory.store.mirror_upload import Upload  # It needs NumPy, which a start does not.

        run_id = self._directory.contents().identity()
        if remote.index.revision is None or remote.index.revision != self._known_revision:
            self._require_ours(remote)
        if remote.index.revision is None:
            # From here on, the files of an upload that is cut short are known as ours.
            remote.commit(
                MirrorIndex(run_id=remote.index.run_id or run_id, files=remote.index.files)
            )
        self._known_revision = remote.index.revision
        remote.settle()
        files = Upload(self._directory, remote, self._is_local).send()
        if remote.read_index().revision != remote.index.revision:
            raise MirrorError(f"the mirror {self.uri} was changed by others during this upload")
        obsolete = sorted(remote.index.files.keys() - files.keys())
        remote.commit(MirrorIndex(run_id=run_id, files=files, obsolete=obsolete))
        self._known_revision = remote.index.revision
        remote.settle()
        needed = files.keys() | {part for entry in files.values() for part, _ in entry.parts}
        leftover = rf"{CHUNK}|{PARTS}/[0-9a-f]{{24}}"
        remote.remove(name for name in remote.sizes.keys() - needed if re.fullmatch(leftover, name))

    def _require_ours(self, remote: Remote) -> None:
        found, run_id = self._compare(remote), self._directory.contents().identity()
        if remote.contents().has_results() and found.run_id not in (None, run_id):
            problem = "now holds another run"
        elif found.is_newer:
            problem = "now holds a newer state of this run, from elsewhere"
        elif name := _first_clash(remote):
            problem = f"has a {name} that no run wrote"
        else:
            return
        raise MirrorError(f"the mirror {self.uri} {problem}, so it is left as it is")

    def _compare(self, remote: Remote) -> Comparison:
        there, here = remote.contents(), self._directory.contents()
        theirs, ours, run_id = there.progress(), here.progress(), remote.index.run_id
        holds_a_run = CONFIG in there.names or there.has_results()
        # A run without results has nothing to lose, so it gives way to any other.
        differs = run_id not in (None, here.identity() or run_id)
        differs = differs and there.has_results() and here.has_results()
        is_newer = theirs > ours or (
            holds_a_run and not here.has_results() and CONFIG not in here.names
        )
        return Comparison(run_id, holds_a_run, differs, is_newer)

    def _probe(self, remote: Remote) -> None:
        missing, folder = [], self._root
        while folder and not self._fs.exists(folder):
            missing.append(folder)
            folder = folder.rpartition("/")[0]
        name = f"repertory-probe-{os.urandom(8).hex()}"
        try:
            remote.write(name, [b"probe"])
            self._fs.rm_file(remote.path(name))
        finally:
            for folder in missing:
                with suppress(Exception):  # Object stores have no folders.
                    self._fs.rmdir(folder)

    def _stage(self, remote: Remote, staging: Staging) -> None:
        here, there = self._directory.contents(), remote.contents()
        for name in sorted(remote.index.files.keys() - set(there.names)):
            logger.warning("%s is missing from the mirror %s", name, self.uri)
        foreign = set(here.matching(CHECKPOINT)) - set(here.checkpoints())
        added = []
        for name in sorted(set(there.names) - {IDENTITY}):
            if name in here.names:
                with here.open(name) as file:
                    size_bytes = file.seek(0, os.SEEK_END)
                    if name in foreign and size_bytes:
                        raise InputError(
                            f"{self._directory.path / name} is not this run's, and the mirror has "
                            "a file of that name. Move it"
                        )
                    same_size = size_bytes == remote.index.files[name].size_bytes
                    if same_size and (re.fullmatch(CHUNK, name) or remote.matches(name, file)):
                        continue
            staging.add(name, _download(remote, name))
            added.append(name)
        if remote.read_index().revision != remote.index.revision:
            raise InputError(f"checkpoint.mirror {self.uri} is being written by a live run")
        kept = {IDENTITY, CONFIG, *foreign, *there.names, *here.matching(f"{EVENTS}|{VIDEO}")}
        staging.commit(added, sorted(set(here.matching(MIRRORED)) - kept))
        self._known_revision = remote.index.revision

    @contextmanager
    def _refusing(self, action: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each kind of storage raises errors of its own.
            message = f"cannot {action} checkpoint.mirror {self.uri}: {_cause(error)}"
            raise InputError(message) from None


def _download(remote: Remote, name: str) -> Iterator[bytes]:
    for piece, size_bytes in remote.pieces(name):
        with remote.open(piece) as file:
            yield from read_blocks(file, 0, size_bytes)


def _first_clash(remote: Remote) -> str | None:
    """A user's file that has one of our names, or lies in a folder that we would fill."""
    index = remote.index
    if index.revision or index.files:
        # Users may add to our folders. An upload names any such file that is in its way.
        names = (n for n in remote.sizes if "/" not in n and re.fullmatch(MIRRORED, n))
        return min(set(names) - index.files.keys() - set(index.obsolete), default=None)
    clashes = (n for n in remote.sizes if re.fullmatch(OURS, n) or n.split("/")[0] in FOLDERS)
    return min((name for name in clashes if not name.endswith("/")), default=None)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]
