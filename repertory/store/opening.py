"""Opens a run directory for training: the refusals, the lock, the identity and the fetch."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from repertory.protos.support.errors import InputError
from repertory.store.contents import FOLDERS, IDENTITY, PARTIAL_SUFFIX, local_names
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.fetching import Staging

if TYPE_CHECKING:
    from repertory.store.mirror import Mirror


class OpenedRun:
    """Remembers how a run directory was, so that a refused command can leave it so."""

    def __init__(self, directory: RunDirectory, new_folders: list[Path], is_lock_new: bool) -> None:
        self._directory = directory
        inner = (directory.path / name for name in FOLDERS)
        self._new_folders = [folder for folder in inner if not folder.exists()] + new_folders
        self._is_lock_new = is_lock_new
        self.remember()

    def remember(self) -> None:
        """Makes the present state the one that `withdraw` returns to."""
        run = self._directory
        self._names = set(local_names(run.path)) - ({run.lock.name} if self._is_lock_new else set())
        rewritten = run.identity, run.config, run.summary, run.token, run.certificate
        self._files = {
            path: (path.read_bytes(), path.stat()) for path in rewritten if path.is_file()
        }

    def withdraw(self) -> None:
        """Undoes the start of an invocation whose input was refused before training began."""
        run = self._directory
        for path, (data, stat) in self._files.items():
            with suppress(OSError):
                if not path.exists() or path.read_bytes() != data:
                    write_atomically(path, data, mode=stat.st_mode & 0o777)
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        # The identity and the lock go last: until then, they mark the rest as ours.
        added = set(local_names(run.path)) - self._names
        for name in sorted(added, key=lambda name: (name == run.lock.name, name == IDENTITY)):
            with suppress(OSError):
                (run.path / name).unlink()
        saves = {(run.path / name).parent for name in added if name.count("/") == 2}
        for folder in [*saves, *self._new_folders]:
            with suppress(OSError):  # It holds something else by now.
                folder.rmdir()


@contextmanager
def open_run(directory: RunDirectory, mirror: "Mirror | None", resume: bool) -> Iterator[OpenedRun]:
    """Holds the directory's lock, with the newest state of the run in it.

    Whatever is refused raises InputError, and leaves the directory and the mirror as they were.
    """
    with ExitStack() as stack:
        try:
            _refuse_clashes(directory)
            path = directory.path
            new_folders = [folder for folder in (path, *path.parents) if not folder.exists()]
            is_lock_new = not directory.lock.exists()
            stack.enter_context(directory.locked())
            Staging(directory).finish()
            opened = OpenedRun(directory, new_folders, is_lock_new)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}"
            raise InputError(f"cannot use {directory.path} as the run directory: {cause}") from None
        held_a_run = directory.holds_a_run() or directory.contents().has_results()
        try:
            has_fetched = _take_over(directory, mirror, resume, held_a_run)
        except BaseException:
            Staging(directory).discard()
            opened.withdraw()
            raise
        if has_fetched:
            Staging(directory).finish()
            stack.enter_context(directory.outdating_summary())
            if held_a_run:
                opened.remember()  # The older state is gone, so the fetched one has to stay.
        yield opened


def _take_over(
    directory: RunDirectory, mirror: "Mirror | None", resume: bool, holds_a_run: bool
) -> bool:
    """Gives the run its identity. Returns whether it has staged a newer state from the mirror."""
    if holds_a_run and not resume:
        raise InputError(
            f"{directory.path} already holds a run. Add --resume to continue it, or choose another "
            "--run-dir"
        )
    found = directory.contents()
    run_id = found.identity() if holds_a_run else None
    there = mirror.check(resume) if mirror else None
    if there and there.is_newer:
        run_id = there.run_id or run_id
    directory.record(id=run_id or os.urandom(16).hex())
    if IDENTITY not in found.names and directory.certificate.exists():
        directory.claim_certificate(directory.certificate.read_bytes())
    if mirror and there and there.is_newer:
        mirror.fetch(Staging(directory))
        return True
    return False


def _refuse_clashes(directory: RunDirectory) -> None:
    if clash := next(_clashes(directory), None):
        raise InputError(
            f"{clash} was not written by a run, and a run in {directory.path} would use that name. "
            "Move it, or choose another --run-dir"
        )


def _clashes(directory: RunDirectory) -> Iterator[Path]:
    """Users' files that have one of our names, or lie in a folder that we would fill."""
    found = directory.contents()
    if IDENTITY in found.names and "id" not in found.read_json(IDENTITY):
        yield directory.identity
    if not found.is_ours():
        for name in found.names:
            path = directory.path / name
            # A start that is killed at once leaves these two. The lock is never written to.
            is_blank_lock = path == directory.lock and path.is_file() and not path.stat().st_size
            if not is_blank_lock and name != IDENTITY + PARTIAL_SUFFIX:
                yield path
        for folder in (directory.path / name for name in FOLDERS):
            if os.path.lexists(folder):
                yield from sorted(folder.iterdir()) if folder.is_dir() else [folder]
    elif IDENTITY in found.names:
        if os.path.lexists(directory.certificate) and not directory.owns_certificate():
            yield directory.certificate
    else:
        if os.path.lexists(directory.changes):  # It is younger than the identity file.
            yield directory.changes
        if os.path.lexists(directory.certificate) and not _copied_a_certificate(directory):
            yield directory.certificate


def _copied_a_certificate(directory: RunDirectory) -> bool:
    """Whether a run that has no identity file was set to use a certificate from elsewhere."""
    import yaml  # Few starts get here.

    try:
        source = yaml.safe_load(directory.config.read_bytes())["cluster"]["tls_certificate"]
        return Path(source).expanduser().resolve() != directory.certificate.resolve()
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return False
