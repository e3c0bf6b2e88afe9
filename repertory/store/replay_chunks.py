"""The files of saved replay: chunks of rows, in which each image frame is stored once."""

import logging
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repertory.protos.data import Arrays, Rows, concatenate, count_bytes, count_rows
from repertory.protos.rows import Schema
from repertory.protos.support.errors import InputError
from repertory.store.archive import read_archive
from repertory.store.replay_manifest import Segment

logger = logging.getLogger(__name__)

KIND = "replay"
PRIORITY = "priority"
_BATCH_BYTES = 8 * 2**20


class ChunkBuilder:
    """Gathers consecutive rows, as a shard's Follow gives them, with the frames that they show."""

    def __init__(self, schema: Schema, number: int) -> None:
        """`number` is the insert number of the first row."""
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
    """Saved rows as a shard takes them, few enough for one insert."""

    segment: Segment
    rows: Rows
    priorities: np.ndarray | None


def read_batches(folder: Path, segments: Iterable[Segment]) -> Iterator[SavedRows]:
    """A damaged file costs its rows or its priorities, with a warning."""

    @lru_cache(maxsize=2)  # Neighbouring segments share a chunk, or a file of priorities.
    def read(name: str | None) -> tuple[dict[str, Any], Arrays]:
        try:
            return read_archive(folder / name, KIND) if name else ({}, {})
        except InputError as error:
            logger.warning("Some saved replay is left out: %s", error)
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
