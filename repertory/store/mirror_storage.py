"""The storage behind a mirror: objects that never change, and the manifest that lists them.

A chunk of replay, whose name is random, is an object under that name. Any other file is one or more
objects in `repertory-parts/`, named by their content, so no upload can overwrite another's. It also
gets a plain copy under its own name: for people, and as a spare if the rest is damaged.

Only calls that take one path are used, because fsspec's others read names as patterns.
"""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO

from pydantic import BaseModel, Field, NonNegativeInt, StringConstraints

from repertory.protos.support.errors import InputError
from repertory.store import migrate
from repertory.store.contents import CHECKPOINT, LOG, MALFORMED, MIRRORED, Contents
from repertory.store.directory import dump_manifest, load_manifest, write_atomically

MANIFEST, PARTS = "repertory-mirror.json", "repertory-parts"
PART = rf"{PARTS}/[0-9a-f]+(\.partial)?"
_BLOCK_BYTES, _HEAD_BYTES, _TAIL_BYTES = 4 * 2**20, 2**16, 2**12

# A manifest is read from elsewhere, and its names become paths here.
Name = Annotated[str, StringConstraints(pattern=f"^({MIRRORED})$")]
Key = Annotated[str, StringConstraints(pattern=f"^({MIRRORED}|{PART})$")]


class Entry(BaseModel):
    """One file of the run: the objects that it is joined from, each with its size."""

    pieces: list[tuple[Key, NonNegativeInt]]
    # Unset for one that was found in the mirror, until it is needed.
    fingerprint: str | None = None

    @property
    def size_bytes(self) -> int:
        return sum(size for _, size in self.pieces)


class Manifest(BaseModel):
    run_id: str | None = None
    # The first is new when a state does not follow from the one before, the second at each upload.
    origin: str = Field(default_factory=lambda: os.urandom(8).hex())
    revision: str | None = None
    # As in `Identity`: the directory that uploaded last, and the moves of all that ever did.
    holder: str | None = None
    moves: dict[str, str] = {}
    files: dict[Name, Entry] = {}


def fingerprint(file: BinaryIO, size_bytes: int) -> str:
    """Tells versions of a file's first `size_bytes` apart, from their two ends.

    That is enough: an archive starts with its checksum, and a log ends with its latest record.
    """
    digest = hashlib.sha256(str(size_bytes).encode())
    for start, length in (0, _HEAD_BYTES), (max(0, size_bytes - _TAIL_BYTES), _TAIL_BYTES):
        file.seek(start)
        digest.update(file.read(min(length, size_bytes)))
    return digest.hexdigest()[:24]


def part_key(data: bytes) -> str:
    return f"{PARTS}/{hashlib.sha256(data).hexdigest()[:32]}"


class Storage:
    """A mirror as it was when this was made: the sizes of its objects, and its manifest."""

    def __init__(self, fs: Any, root: str, on_progress: Callable[[], None]) -> None:
        self._fs, self._root, self._on_progress = fs, root, on_progress
        self.is_folder = "file" in fs.protocol
        self._text = self._read_manifest()
        found = fs.find(root, detail=True)
        self.sizes: dict[str, int] = {
            path.removeprefix(f"{root}/"): details["size"] for path, details in found.items()
        }
        try:
            fields = load_manifest(
                self._text, self._path(MANIFEST), lambda x: migrate.mirror_manifest(x, self.sizes)
            )
            self.manifest = Manifest(**fields)
        except InputError:
            raise
        except MALFORMED:
            self.manifest = self._manifest_by_names()

    def _manifest_by_names(self) -> Manifest:
        """For a mirror whose manifest is missing or damaged, or a run that was copied by hand."""
        found = Contents(self.sizes, self._open)
        if not found.is_ours():
            return Manifest()
        names = {*found.matching(MIRRORED)} - {*found.matching(CHECKPOINT)} | {*found.checkpoints()}
        files = {name: Entry(pieces=[(name, self.sizes[name])]) for name in sorted(names)}
        return Manifest(run_id=found.identity(), files=files)

    def has_changed(self) -> bool:
        return self._read_manifest() != self._text

    def is_whole(self, name: str) -> bool:
        entry = self.manifest.files.get(name)
        return bool(entry and all(self.sizes.get(key, -1) >= size for key, size in entry.pieces))

    def contents(self) -> Contents:
        """The run's files that are really there. Of one in several pieces, it reads the first."""
        files = self.manifest.files
        keys = {name: files[name].pieces[0][0] for name in filter(self.is_whole, files)}
        keys = {name: name for name in files if name in self.sizes} | keys
        return Contents(keys, lambda name: self._open(keys[name]))

    def fingerprint(self, name: str) -> str:
        entry = self.manifest.files[name]
        if entry.fingerprint is None and self.is_whole(name):
            with self._open(entry.pieces[0][0]) as file:
                entry.fingerprint = fingerprint(file, entry.size_bytes)
        return entry.fingerprint or ""

    def read(self, pieces: Iterable[tuple[str, int]]) -> bytes:
        """As much of them as there is."""
        joined = io.BytesIO()
        for key, size_bytes in pieces:
            if key in self.sizes:
                with self._open(key) as file:
                    joined.write(file.read(size_bytes))
                self._on_progress()
        return joined.getvalue()

    def write(self, key: str, data: bytes) -> None:
        path = self._path(key)
        if not self._fs.async_impl:  # Those are object stores, where it would make a bucket.
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        if self.is_folder:
            write_atomically(Path(path), data)
        else:
            with self._fs.open(path, "wb") as file:
                for start in range(0, len(data), _BLOCK_BYTES):
                    file.write(data[start : start + _BLOCK_BYTES])
                    self._on_progress()
        self.sizes[key] = len(data)
        self._on_progress()

    def copy(self, pieces: list[tuple[str, int]], key: str) -> None:
        if self._fs.async_impl and len(pieces) == 1 and pieces[0][0] in self.sizes:
            self._fs.cp_file(self._path(pieces[0][0]), self._path(key))
            self._on_progress()
        else:
            self.write(key, self.read(pieces))

    def append(self, key: str, data: bytes) -> None:
        with self._fs.open(self._path(key), "ab") as file:
            file.write(data)

    def commit(self, manifest: Manifest) -> bytes:
        """Makes this the mirror's state, in one step. Returns the manifest's text."""
        manifest.revision = os.urandom(8).hex()
        self.write(MANIFEST, text := dump_manifest(manifest.model_dump(mode="json")))
        self.manifest, self._text = manifest, text
        return text

    def remove(self, keys: Iterable[str]) -> None:
        for key in self.sizes.keys() & keys:
            with suppress(FileNotFoundError):
                self._fs.rm_file(self._path(key))
            del self.sizes[key]
            self._on_progress()

    def probe(self) -> None:
        """Raises if the mirror takes no files. It is left as it was."""
        root = Path(self._root)
        new = [each for each in (root, *root.parents) if self.is_folder and not each.exists()]
        try:
            self.write(key := f"repertory-probe-{os.urandom(8).hex()}", b"probe")
            self.remove([key])
        finally:
            for folder in new:
                with suppress(OSError):
                    folder.rmdir()

    def _read_manifest(self) -> bytes:
        self._fs.invalidate_cache()
        try:
            return self._fs.cat_file(self._path(MANIFEST))
        except FileNotFoundError:
            return b""

    def _open(self, key: str) -> BinaryIO:
        return self._fs.open(self._path(key), "rb", block_size=_HEAD_BYTES)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"


def download(storage: Storage, name: str) -> bytes | None:
    """From its pieces, or else from its plain copy. Of a log, whatever there is."""
    if (entry := storage.manifest.files.get(name)) is None:
        return None
    for pieces in entry.pieces, [(name, entry.size_bytes)]:
        data = storage.read(pieces)
        if is_version(data, entry, entry.fingerprint) and is_sound(name, data):
            return data
    return storage.read(entry.pieces) if re.fullmatch(LOG, name) else None


def is_version(data: bytes, entry: Entry, expected: str | None) -> bool:
    found = fingerprint(io.BytesIO(data), len(data))
    return len(data) == entry.size_bytes and expected in (None, found)


def starts_with(file: BinaryIO, storage: Storage, name: str) -> bool:
    """Whether `file` starts with what the mirror has under this name."""
    return storage.fingerprint(name) == fingerprint(file, storage.manifest.files[name].size_bytes)


def is_sound(name: str, data: bytes) -> bool:
    from repertory.store.archive import is_intact  # It needs NumPy, which a start does not.

    return not name.endswith(".safetensors") or is_intact(data)
