"""Opens a run directory for training: the refusals, the lock, the identity and the fetch."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from repertory.protos.support.errors import InputError
from repertory.store import migrate
from repertory.store.contents import CHECKPOINT, FOLDERS, IDENTITY, PARTIAL_SUFFIX, SUMMARY
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.identity import identify, record_identity
from repertory.store.mirror import Mirror, finish_fetch


@contextmanager
def open_run(
    directory: RunDirectory, mirror: Mirror | None, resume: bool
) -> Iterator[Callable[[], None]]:
    """Holds the directory's lock, with the newest state of the run in it.

    Whatever is refused raises InputError, and leaves the directory and the mirror as they were.
    The function that it yields does the same for input that is refused later, before training.
    """
    with ExitStack() as stack:
        try:
            if clash := next(_clashes(directory), None):
                raise InputError(
                    f"{clash} was not written by a run, and a run in {directory.path} would use "
                    "that name. Move it, or choose another --run-dir"
                )
            path = directory.path
            absent = directory.lock, *(path / name for name in FOLDERS), path, *path.parents
            new_paths = [each for each in absent if not each.exists()]
            stack.enter_context(directory.locked())
            finish_fetch(directory)
            held_a_run = directory.holds_a_run() or directory.contents().has_results()
            withdraw = _withdrawal(directory, new_paths)
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}"
            raise InputError(f"cannot use {directory.path} as the run directory: {cause}") from None
        try:
            if held_a_run and not resume:
                raise InputError(
                    f"{path} already holds a run. Add --resume to continue it, or choose another "
                    "--run-dir"
                )
            identity = identify(directory, held_a_run)
            if mirror:
                mirror.check(identity, resume)
            record_identity(directory, identity)
            if mirror and mirror.fetch():
                stack.enter_context(directory.outdating_summary())
                if held_a_run:  # The older state is gone, so the fetched one has to stay.
                    withdraw = _withdrawal(directory, new_paths)
            _require_state(directory)
        except BaseException:
            withdraw()
            raise
        yield withdraw


def _withdrawal(directory: RunDirectory, new_paths: list[Path]) -> Callable[[], None]:
    """Before its input is accepted, a start rewrites only what `status` and `stop` need."""
    names = set(directory.contents().names)
    rewritten = directory.identity, directory.summary, directory.token, directory.certificate
    before = {path: (path.read_bytes(), path.stat()) for path in rewritten if path.is_file()}

    def withdraw() -> None:
        for path, (data, stat) in before.items():
            with suppress(OSError):
                if not path.exists() or path.read_bytes() != data:
                    write_atomically(path, data, mode=stat.st_mode & 0o777)
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        # The identity goes last: until then, it marks the rest as ours.
        added = sorted(set(directory.contents().names) - names, key=IDENTITY.__eq__)
        folders = {(directory.path / name).parent for name in added if name.count("/") == 2}
        for path in *(directory.path / name for name in added), *folders, *new_paths:
            with suppress(OSError):  # A folder may hold something else by now.
                path.rmdir() if path.is_dir() else path.unlink()

    return withdraw


def _require_state(directory: RunDirectory) -> None:
    """Missing state is never taken for a new run."""
    found = directory.contents()
    summary, has_checkpoint = found.read_json(SUMMARY), found.matching(CHECKPOINT)
    has_ended = summary.get("status") in ("finished", "stopped") and summary.get("updates")
    if not has_checkpoint and (directory.policy.exists() or has_ended):
        raise InputError(
            f"{directory.path} holds a trained run, but its checkpoints are missing, so it cannot "
            f"be resumed. Put {directory.checkpoints} back, or choose another --run-dir"
        )
    if has_checkpoint and not directory.config.exists():
        raise InputError(
            f"{directory.config} is missing, so the run cannot be resumed. Put it back, or start "
            f"a new run from its networks with --init-from {directory.path}"
        )


def _clashes(directory: RunDirectory) -> Iterator[Path]:
    """Users' files that have one of our names, or lie in a folder that we would fill."""
    found, certificate = directory.contents(), directory.certificate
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
    elif os.path.lexists(certificate) and not directory.owns_certificate():
        is_known = "id" in found.read_json(IDENTITY)
        if is_known or not migrate.copied_a_certificate(directory.config, certificate):
            yield certificate
