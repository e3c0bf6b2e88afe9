"""A saved replay buffer's files: chunks of transitions, and a manifest that deals them to shards.

The manifest is written twice, so that damage to one file does not cost all the others.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, NonNegativeInt, StringConstraints

from repertory.protos.data import Arrays, Rows, concatenate, count_bytes, count_rows
from repertory.protos.rows import Schema
from repertory.protos.support.errors import InputError
from repertory.store import migrate
from repertory.store.archive import read_archive
from repertory.store.contents import MALFORMED, REPLAY, REPLAY_MANIFEST, REPLAY_MANIFEST_COPY
from repertory.store.directory import dump_manifest, load_manifest

logger = logging.getLogger(__name__)

KIND, PRIORITY = "replay", "priority"
_BATCH_BYTES = 8 * 2**20

# Relative to `checkpoints/`.
ChunkName = Annotated[str, StringConstraints(pattern=f"^({REPLAY.replace('checkpoints/', '')})$")]


class Segment(NamedTuple):
    """Consecutive transitions of one chunk, and where their priorities are."""

    file: ChunkName
    start: NonNegativeInt
    rows: NonNegativeInt
    priorities_file: ChunkName | None = None
    priorities_start: NonNegativeInt = 0
    # The insert number of the first transition, in the shard that held it when it was saved or
    # restored.
    number: NonNegativeInt = 0

    @property
    def end(self) -> int:
        return self.number + self.rows

    def cut(self, start: int, stop: int) -> "Segment":
        """Its transitions from `start` up to `stop`."""
        return self._replace(
            start=self.start + start,
            rows=stop - start,
            priorities_start=self.priorities_start + start,
            number=self.number + start,
        )


class Part(BaseModel):
    """What is saved of one shard, oldest first."""

    saved_at_unix_s: float = 0.0
    segments: list[Segment] = []
    # Those that a restore could not read. Their files stay, and each later restore tries again.
    unread: list[Segment] = []


class Manifest(BaseModel):
    # Counts the saves of the run.
    number: NonNegativeInt = 0
    parts: list[Part] = []

    def files(self) -> set[str]:
        return files_of(each for part in self.parts for each in (*part.segments, *part.unread))

    def text(self) -> bytes:
        return dump_manifest(self.model_dump(mode="json"))

    def divided(self, shards: int) -> "Manifest":
        """The same transitions, dealt evenly to this many shards. No file changes."""
        if len(self.parts) == shards:
            return self
        # Oldest first over all shards, so that a smaller capacity keeps the newest of each.
        by_age = []
        for part in self.parts:
            rows_since = count(part.segments)
            for segment in part.segments:
                by_age.append((rows_since, segment))
                rows_since -= segment.rows
        saved_at = min((part.saved_at_unix_s for part in self.parts if part.segments), default=0.0)
        parts, dealt = [Part(saved_at_unix_s=saved_at) for _ in range(shards)], 0
        for _, segment in sorted(by_age, key=lambda item: -item[0]):
            # Neighbouring transitions stay together, because they share frames.
            start = 0
            for shard, part in enumerate(parts):
                if rows := len(range((shard - dealt) % shards, segment.rows, shards)):
                    part.segments.append(segment.cut(start, start + rows))
                    start += rows
            dealt += segment.rows
        parts[0].unread = [segment for part in self.parts for segment in part.unread]
        return Manifest(number=self.number, parts=parts)


def count(segments: Iterable[Segment]) -> int:
    return sum(segment.rows for segment in segments)


def files_of(segments: Iterable[Segment]) -> set[str]:
    return {name for each in segments for name in (each.file, each.priorities_file) if name}


def newest(segments: Sequence[Segment], rows: int) -> list[Segment]:
    """The last `rows` transitions, which are what a ring of that capacity keeps."""
    kept, excess = [], count(segments) - rows
    for segment in segments:
        if excess < segment.rows:
            kept.append(segment.cut(max(0, excess), segment.rows))
        excess -= segment.rows
    return kept


def manifest_paths(folder: Path) -> list[Path]:
    return [folder.parent / name for name in (REPLAY_MANIFEST, REPLAY_MANIFEST_COPY)]


def read_manifests(folder: Path) -> dict[Path, Manifest]:
    """Those of the two in `checkpoints/` that can be read. A failing disk is not taken for none."""
    found, failure = {}, None
    for path in manifest_paths(folder):
        try:
            fields = load_manifest(path.read_bytes(), path, migrate.replay_manifest)
            found[path] = Manifest(**fields)
        except InputError:
            raise
        except (FileNotFoundError, *MALFORMED):
            continue
        except OSError as error:
            failure = error
    if failure and not found:
        raise InputError(f"cannot read {failure.filename}: {failure.strerror}")
    return found


def read_manifest(folder: Path) -> Manifest:
    """That of the last save. Empty if there is none."""
    found = read_manifests(folder).values() or [Manifest(**migrate.replay_in_folders(folder))]
    return max(found, key=lambda each: each.number)


class ChunkBuilder:
    """Gathers consecutive transitions, as a shard's Follow gives them, with their frames."""

    def __init__(self, schema: Schema, number: int) -> None:
        """`number` is the insert number of the first transition."""
        self._images = schema.images
        self._pages: list[Rows] = []
        self._frames: dict[int, bytes] = {}
        self.number = number
        self.rows = self.size_bytes = 0

    def missing_frames(self, page: Rows) -> set[int]:
        shown = {key for column in self._images for key in page[column.name].ravel().tolist()}
        return shown - self._frames.keys()

    def add(self, page: Rows, frames: dict[int, bytes]) -> None:
        self._pages.append(page)
        self._frames |= frames
        self.rows += count_rows(page)
        self.size_bytes += count_bytes(page) + sum(map(len, frames.values()))

    def build(self) -> tuple[dict[str, Any], Arrays]:
        """The header and arrays. An image column [N, C] indexes the frames [F, H, W] it names."""
        arrays = dict(concatenate(self._pages))
        tables = {c.name: "frames.{}.{}x{}".format(c.dtype, *c.shape[1:]) for c in self._images}
        for table in set(tables.values()):
            columns = [column for column in self._images if tables[column.name] == table]
            digests = np.unique(np.concatenate([arrays[c.name].ravel() for c in columns]))
            data = b"".join(self._frames[digest] for digest in digests.tolist())
            arrays[table] = np.frombuffer(data, columns[0].dtype).reshape(-1, *columns[0].shape[1:])
            arrays |= {c.name: np.searchsorted(digests, arrays[c.name]) for c in columns}
        return ({"frames": tables} if tables else {}), arrays


class SavedRows(NamedTuple):
    """Saved transitions as a shard takes them, few enough for one insert."""

    segment: Segment
    rows: Rows
    priorities: np.ndarray | None


def read_batches(
    folder: Path, segments: Iterable[Segment], on_unreadable: Callable[[str], None] = lambda _: None
) -> Iterator[SavedRows]:
    """A file that cannot be read costs its transitions or its priorities, with a warning."""

    @lru_cache(maxsize=2)  # Neighbouring segments share a chunk, or a file of priorities.
    def read(name: str | None) -> tuple[dict[str, Any], Arrays]:
        if name:
            try:
                return read_archive(folder / name, KIND)
            except InputError as error:
                logger.warning(
                    "Some saved transitions are left out, and their file is kept: %s", error
                )
                on_unreadable(name)
        return {}, {}

    for segment in segments:
        header, arrays = read(segment.file)
        if not arrays:
            continue
        priorities = read(segment.priorities_file)[1].get(PRIORITY)
        tables = header.get("frames", {})
        columns = {n: v for n, v in arrays.items() if n != PRIORITY and n not in tables.values()}
        row_bytes = Schema.of(columns).row_bytes + sum(
            columns[name].shape[1] * arrays[table][0].nbytes for name, table in tables.items()
        )
        step = max(1, _BATCH_BYTES // row_bytes)
        for start in range(0, segment.rows, step):
            piece = segment.cut(start, min(start + step, segment.rows))
            rows = {name: column[piece.start :][: piece.rows] for name, column in columns.items()}
            rows |= {name: arrays[table][rows[name]] for name, table in tables.items()}
            own = None if priorities is None else priorities[piece.priorities_start :][: piece.rows]
            yield SavedRows(piece, rows, own)
