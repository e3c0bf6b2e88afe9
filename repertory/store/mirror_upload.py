"""Sends a mirror the objects that it lacks, and says which of its files the run has replaced."""

import io
import os
import re
from contextlib import suppress
from typing import BinaryIO

from repertory.store.contents import (
    BEST,
    CHECKPOINT,
    CHUNK,
    EARLIER_POLICY,
    LOG,
    MIRRORED,
    REPLAY,
    REPLAY_MANIFEST,
    matching,
)
from repertory.store.directory import (
    RunDirectory,
)
from repertory.store.mirror_storage import (
    Entry,
    Manifest,
    Storage,
    fingerprint,
    is_sound,
    part_key,
    starts_with,
)

# A log's last part is sent again with the new bytes unless it is twice their size, which keeps
# the parts few. One below the minimum always is, and one above the maximum never.
MIN_PART_BYTES, MAX_PART_BYTES = 2**16, 2**24
_ATTEMPTS = 5


class Sender:
    """Sends the objects that a mirror lacks. They count only once a manifest lists `files`."""

    def __init__(self, directory: RunDirectory, storage: Storage) -> None:
        self._directory, self._storage = directory, storage
        self._before = storage.manifest.files
        self._texts: dict[str, bytes] = {}
        self.files: dict[str, Entry] = {}
        # The files that start with all that the mirror had of them.
        self.continued: set[str] = set()
        # The chunks that the save of the replay buffer lists, and that were missing or damaged.
        self.lacking: set[str] = set()

    def send_all(self, texts: dict[str, bytes]) -> None:
        # The replay buffer takes longest, so the rest is fresher if it comes after.
        self._texts = texts | self._send_replay()
        found = self._directory.contents()
        # The policy goes before the checkpoints, so that it is no newer than they are.
        rest = set(found.matching(MIRRORED)) - set(found.matching(f"{CHECKPOINT}|{REPLAY}"))
        for name in sorted(rest | self._texts.keys()):
            self._send(name)
        for name in reversed(self._directory.contents().checkpoints()):
            self._send(name)

    def write_plain_copies(self, copied: dict[str, Entry]) -> None:
        storage = self._storage
        for name, entry in self.files.items():
            size_bytes = storage.sizes.get(name, 0)
            is_current = copied.get(name) == entry and size_bytes == entry.size_bytes
            if is_current or entry.pieces[0][0] == name or not storage.is_whole(name):
                continue
            is_a_start = re.fullmatch(LOG, name) and name in self.continued and size_bytes
            if is_a_start and storage.is_folder and size_bytes <= entry.size_bytes:
                with suppress(FileNotFoundError), self._open(name) as file:
                    storage.append(name, _between(file, size_bytes, entry.size_bytes))
            # An object store cannot append, so there a long log is copied when it has doubled.
            elif not (is_a_start and MIN_PART_BYTES < entry.size_bytes < 2 * size_bytes):
                storage.copy(entry.pieces, name)
            copied[name] = entry

    def _send_replay(self) -> dict[str, bytes]:
        """A save that ends meanwhile prunes files. What it shares with this one is sent by then."""
        from repertory.store.replay_files import read_manifest

        folder = self._directory.checkpoints
        for _ in range(_ATTEMPTS):
            self.files, manifest = {}, read_manifest(folder)
            names = {f"checkpoints/{name}" for name in manifest.files()}
            for name in sorted(names):
                if self._storage.is_whole(name):
                    self.files[name] = self._before[name]
                else:
                    self._send(name)
            self.lacking = names - self.files.keys()
            if not self.lacking or read_manifest(folder).number == manifest.number:
                return {REPLAY_MANIFEST: manifest.text()} if manifest.number else {}
        raise TimeoutError("the replay buffer is saved faster than it can be uploaded")

    def _send(self, name: str) -> None:
        """Leaves out a file that is gone or damaged."""
        storage, earlier = self._storage, self._before.get(name)
        is_chunk = re.fullmatch(CHUNK, name)
        if not is_chunk and name in storage.sizes and not earlier:
            raise FileExistsError(f"{name} is there already, and this run did not write it")
        try:
            file = self._open(name)
        except FileNotFoundError:
            return
        with file:
            size_bytes, pieces = file.seek(0, os.SEEK_END), []
            if earlier and starts_with(file, storage, name):
                self.continued.add(name)
                # A plain copy will be overwritten, so it can be no piece.
                if storage.is_whole(name) and earlier.pieces[0][0] != name:
                    if size_bytes == earlier.size_bytes:
                        self.files[name] = earlier
                        return
                    if re.fullmatch(LOG, name):
                        pieces = self._kept_pieces(name, file, size_bytes)
            data = _between(file, sum(size for _, size in pieces), size_bytes)
            if not is_sound(name, data):
                return
            key = name if is_chunk else part_key(data)
            # An upload that was cut short may have sent it.
            if storage.sizes.get(key) != len(data):
                storage.write(key, data)
            pieces.append((key, len(data)))
            self.files[name] = Entry(pieces=pieces, fingerprint=fingerprint(file, size_bytes))

    def _kept_pieces(self, name: str, file: BinaryIO, size_bytes: int) -> list[tuple[str, int]]:
        pieces, end = list(self._before[name].pieces), self._before[name].size_bytes
        while pieces:
            key, size = pieces[-1]
            is_small = size < min(MAX_PART_BYTES, max(MIN_PART_BYTES, 2 * (size_bytes - end)))
            # Where the directory's bytes have been damaged since, the mirror's stay.
            if not is_small or part_key(_between(file, end - size, end)) != key:
                break
            end -= pieces.pop()[1]
        return pieces

    def _open(self, name: str) -> BinaryIO:
        if name in self._texts:
            return io.BytesIO(self._texts[name])
        return (self._directory.path / name).open("rb")


def not_replaced(
    absent: set[str], before: Manifest, sent: dict[str, Entry], keep: int
) -> list[str]:
    """Of the files that the directory no longer has, those that nothing has replaced."""
    # `best` gets another name when the environment changes.
    is_renamed = set(matching(r"best-.*", sent)) - before.files.keys()
    staying = matching("[^/]+", absent - {BEST} if is_renamed else absent)
    staying += [] if REPLAY_MANIFEST in sent else matching(REPLAY, absent)
    for series, most in (CHECKPOINT, keep), (EARLIER_POLICY, len(before.files)):
        room = min(most, len(matching(series, before.files))) - len(matching(series, sent))
        staying += matching(series, absent)[::-1][: max(0, room)]
    return staying


def _between(file: BinaryIO, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)
