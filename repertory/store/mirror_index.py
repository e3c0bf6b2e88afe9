"""The storage behind a mirror, and the index that says which of its files make up the run.

An upload stages its files in `repertory-parts/`, and replaces `repertory-mirror.json` in one step.
Only then does it move them to their names. Until it has, readers take the staged ones.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any, BinaryIO, Literal

from pydantic import BaseModel, NonNegativeInt, StringConstraints

from repertory.store.contents import CHECKPOINT, MIRRORED, Contents

INDEX, PARTS = "repertory-mirror.json", "repertory-parts"
BLOCK_BYTES = 4 * 2**20
_HEAD_BYTES, _TAIL_BYTES = 2**16, 2**12

# An index is read from elsewhere, and its names become paths here.
Name = Annotated[str, StringConstraints(pattern=f"^({MIRRORED})$")]
PartName = Annotated[str, StringConstraints(pattern=f"^{PARTS}/[0-9a-f]+$")]


class MirroredFile(BaseModel):
    """One file of the run. One that grows goes on in further parts, each with its size."""

    first_bytes: NonNegativeInt
    parts: list[tuple[PartName, NonNegativeInt]] = []
    staged_as: PartName | None = None
    # Unset: it has to be read from the file.
    fingerprint: str | None = None

    @property
    def size_bytes(self) -> int:
        return self.first_bytes + sum(size for _, size in self.parts)


class MirrorIndex(BaseModel):
    format: Literal[1] = 1
    run_id: str | None = None
    # New with each upload. Unset where the mirror has no index yet.
    revision: str | None = None
    files: dict[Name, MirroredFile] = {}
    # Files of the upload before, which are still to be removed.
    obsolete: list[Name] = []


def fingerprint(file: BinaryIO, size_bytes: int) -> str:
    """Tells versions of a file's first `size_bytes` apart, from their two ends.

    That is enough: an archive starts with its checksum, and a log ends with its latest record.
    """
    digest = hashlib.sha256(str(size_bytes).encode())
    for start, length in (0, _HEAD_BYTES), (max(0, size_bytes - _TAIL_BYTES), _TAIL_BYTES):
        file.seek(start)
        digest.update(file.read(min(length, size_bytes)))
    return digest.hexdigest()[:24]


def new_part_name() -> str:
    return f"{PARTS}/{os.urandom(12).hex()}"


class Remote:
    """A mirror as it was when this was made: its listing and its index."""

    def __init__(self, fs: Any, root: str, on_progress: Callable[[], None] = lambda: None) -> None:
        self._fs, self._root, self._on_progress = fs, root, on_progress
        self.index = self.read_index()
        found = fs.find(root, detail=True)
        self.sizes: dict[str, int] = {
            path.removeprefix(f"{root}/"): details["size"] for path, details in found.items()
        }
        if self.index.revision is None:
            self.index = self._index_by_names()

    def read_index(self) -> MirrorIndex:
        self._fs.invalidate_cache()
        try:
            return MirrorIndex.model_validate_json(self._fs.cat_file(self.path(INDEX)))
        except FileNotFoundError:
            return MirrorIndex()

    def _index_by_names(self) -> MirrorIndex:
        """For a mirror that the first release wrote, or a run that was copied here by hand."""
        found = Contents(self.sizes, self.open)
        if not found.is_ours():
            return MirrorIndex()
        names = set(found.matching(MIRRORED)) - set(found.matching(CHECKPOINT))
        names.update(found.checkpoints())
        files = {name: MirroredFile(first_bytes=self.sizes[name]) for name in sorted(names)}
        return MirrorIndex(run_id=found.identity(), files=files)

    def contents(self) -> Contents:
        """The run's files that are really there. Of one in parts, it reads only the first."""
        present = {name for name in self.index.files if self.pieces(name)}
        return Contents(present, lambda name: self.open(self.pieces(name)[0][0]))

    def pieces(self, name: str) -> list[tuple[str, int]]:
        """The objects that make up a file, with their sizes. Empty if any is missing."""
        if (entry := self.index.files.get(name)) is None:
            return []
        first = entry.staged_as if entry.staged_as in self.sizes else name
        pieces = [(first, entry.first_bytes), *entry.parts]
        return pieces if all(self.sizes.get(each, -1) >= size for each, size in pieces) else []

    def matches(self, name: str, file: BinaryIO) -> bool:
        """Whether `file` starts with what the mirror has under this name."""
        if not self.pieces(name):
            return False
        entry = self.index.files[name]
        if entry.fingerprint is None:
            with self.open(name) as stored:
                entry.fingerprint = fingerprint(stored, entry.size_bytes)
        return entry.fingerprint == fingerprint(file, entry.size_bytes)

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def open(self, name: str) -> BinaryIO:
        return self._fs.open(self.path(name), "rb", block_size=_HEAD_BYTES)

    def write(self, name: str, blocks: Iterable[bytes]) -> None:
        self._make_folder(name)
        with self._fs.open(self.path(name), "wb") as file:
            size_bytes = 0
            for block in blocks:
                file.write(block)
                size_bytes += len(block)
                self._on_progress()
        self.sizes[name] = size_bytes

    def commit(self, index: MirrorIndex) -> None:
        index.revision, staged = os.urandom(8).hex(), new_part_name()
        self.write(staged, [index.model_dump_json(exclude_none=True).encode()])
        self._move(staged, INDEX)
        self.index = index

    def settle(self) -> None:
        """Does what the index still asks for: moves staged files, and removes obsolete ones."""
        for name, entry in self.index.files.items():
            if entry.staged_as and entry.staged_as in self.sizes:
                self._move(entry.staged_as, name)
        self.remove(name for name in self.index.obsolete if name in self.sizes)

    def remove(self, names: Iterable[str]) -> None:
        folders = set()
        for name in list(names):
            self._fs.rm_file(self.path(name))
            del self.sizes[name]
            self._on_progress()
            folders.add(name.rpartition("/")[0])
        for folder in folders - {""}:
            if not any(name.startswith(f"{folder}/") for name in self.sizes):
                with suppress(OSError, ValueError):  # Object stores have no folders.
                    self._fs.rmdir(self.path(folder))

    def _move(self, source: str, target: str) -> None:
        self._make_folder(target)
        self._fs.mv(self.path(source), self.path(target))
        self.sizes[target] = self.sizes.pop(source)
        self._on_progress()

    def _make_folder(self, name: str) -> None:
        self._fs.makedirs(self.path(name).rpartition("/")[0], exist_ok=True)


def read_blocks(file: BinaryIO, start: int, stop: int) -> Iterable[bytes]:
    file.seek(start)
    while start < stop:
        if not (block := file.read(min(BLOCK_BYTES, stop - start))):
            raise OSError(f"a file ended after {start:,} of its {stop:,} bytes")
        start += len(block)
        yield block
