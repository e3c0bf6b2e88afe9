"""Sends a mirror the files that it lacks, without yet changing the run that it holds."""

import io
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from repertory.store.contents import APPENDED, CHECKPOINT, CHUNK, EVENTS, MIRRORED, REPLAY, VIDEO
from repertory.store.directory import RunDirectory
from repertory.store.mirror_index import (
    MirroredFile,
    Remote,
    fingerprint,
    new_part_name,
    read_blocks,
)
from repertory.store.replay_manifest import find_manifest, parse_manifest

# A log's last part is sent again with the new bytes unless it is twice their size, which keeps
# the parts few. One below the minimum always is, and one above the maximum never.
MIN_PART_BYTES, MAX_PART_BYTES = 2**16, 2**24
_ATTEMPTS = 5


class Upload:
    """One upload. `can_append` says that the mirror is a folder of this machine."""

    def __init__(self, directory: RunDirectory, remote: Remote, can_append: bool) -> None:
        self._directory = directory
        self._remote = remote
        self._can_append = can_append

    def send(self) -> dict[str, MirroredFile]:
        """Returns the files of the next index."""
        # Replay takes longest, so the rest is fresher if it comes after.
        replay = self._send_replay()
        with ExitStack() as stack:
            # All are opened first, so that they are of one moment and pruning cannot take them.
            checkpoints = self._open_checkpoints(stack)
            found = self._directory.contents()
            others = set(found.matching(MIRRORED)) - set(found.matching(f"{CHECKPOINT}|{REPLAY}"))
            videos = set(found.matching(VIDEO))
            opened = checkpoints | self._open(stack, sorted(others - videos))
            files = {name: self._send(name, file) for name, file in opened.items()}
        for name in sorted(videos):
            files |= self._send_if_there(name)
        # Clearing these out of the run directory does not clear them out of the mirror.
        kept = self._remote.contents().matching(f"{VIDEO}|{EVENTS}")
        return {name: self._remote.index.files[name] for name in kept} | files | replay

    def _open_checkpoints(self, stack: ExitStack) -> dict[str, BinaryIO]:
        for _ in range(_ATTEMPTS):
            found = self._directory.contents()
            opened = self._open(stack, found.checkpoints())
            if opened or found.matching(CHECKPOINT) == self._directory.contents().matching(
                CHECKPOINT
            ):
                return opened
        raise TimeoutError("checkpoints are pruned faster than they can be opened")

    def _open(self, stack: ExitStack, names: list[str]) -> dict[str, BinaryIO]:
        opened: dict[str, BinaryIO] = {}
        for name in names:
            with suppress(FileNotFoundError):
                opened[name] = stack.enter_context((self._directory.path / name).open("rb"))
        return opened

    def _send_replay(self) -> dict[str, MirroredFile]:
        """A save that ends meanwhile prunes files. What it shares with this one is sent by then."""
        for _ in range(_ATTEMPTS):
            if (manifest := self._read_manifest()) is None:
                return {}
            path, text = manifest
            names = [f"checkpoints/{name}" for name in sorted(parse_manifest(path, text).files())]
            files: dict[str, MirroredFile] = {}
            for name in names:
                files |= self._send_if_there(name)
            if len(files) == len(names) or self._read_manifest() == manifest:
                name = path.relative_to(self._directory.path).as_posix()
                return files | {name: self._send(name, io.BytesIO(text))}
        raise TimeoutError("replay is saved faster than it can be uploaded")

    def _read_manifest(self) -> tuple[Path, bytes] | None:
        path = find_manifest(self._directory.checkpoints)
        return (path, path.read_bytes()) if path else None

    def _send_if_there(self, name: str) -> dict[str, MirroredFile]:
        with ExitStack() as stack:
            return {key: self._send(key, file) for key, file in self._open(stack, [name]).items()}

    def _send(self, name: str, file: BinaryIO) -> MirroredFile:
        remote, size = self._remote, file.seek(0, os.SEEK_END)
        if re.fullmatch(CHUNK, name):
            # No reader looks for it yet, and an upload that was cut short may have sent it.
            if remote.sizes.get(name) != size:
                remote.write(name, read_blocks(file, 0, size))
            return MirroredFile(first_bytes=size)
        if name in remote.sizes and name not in remote.index.files:
            raise FileExistsError(f"{name} is there already, and this run did not write it")
        entry = None
        if remote.matches(name, file):
            if (earlier := remote.index.files[name]).size_bytes == size:
                return earlier
            if re.fullmatch(APPENDED, name):
                entry = self._append(name, file, earlier, size)
        if entry is None:
            entry = MirroredFile(first_bytes=size, staged_as=(staged := new_part_name()))
            remote.write(staged, read_blocks(file, 0, size))
        entry.fingerprint = fingerprint(file, size)
        return entry

    def _append(
        self, name: str, file: BinaryIO, earlier: MirroredFile, size: int
    ) -> MirroredFile | None:
        """Sends the end of a log. Returns None where sending it whole is as good."""
        start, parts = earlier.size_bytes, list(earlier.parts)

        def is_resent(part_bytes: int) -> bool:
            return part_bytes < min(MAX_PART_BYTES, max(MIN_PART_BYTES, 2 * (size - start)))

        while parts and is_resent(parts[-1][1]):
            start -= parts.pop()[1]
        if not parts and is_resent(earlier.first_bytes):
            return None
        if self._can_append and not parts:
            # Readers go by the size in the index, so these bytes do not count yet.
            with Path(self._remote.path(name)).open("r+b") as target:
                target.seek(start)
                target.writelines(read_blocks(file, start, size))
                target.truncate()
            self._remote.sizes[name] = size
            return MirroredFile(first_bytes=size)
        self._remote.write(part := new_part_name(), read_blocks(file, start, size))
        return MirroredFile(first_bytes=earlier.first_bytes, parts=[*parts, (part, size - start)])
