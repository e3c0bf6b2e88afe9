"""Copies a shard's new transitions, and the priorities of all of them, into new files."""

import errno
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from repertory.protos.data import FIRST_PRIORITY, Arrays, count_bytes, count_rows
from repertory.protos.replay_pb2 import ShardStats
from repertory.protos.rows import Schema
from repertory.replay_server.client.links import CALL_TIMEOUT_S, Link, ShardUnavailableError
from repertory.store.archive import write_archive
from repertory.store.contents import CHECKPOINT, REPLAY
from repertory.store.directory import RunDirectory
from repertory.store.replay_files import KIND, PRIORITY, ChunkBuilder, Segment, newest

T = TypeVar("T")

# Small blocks reuse the allocator's memory, where large ones fault in fresh pages each time. But
# frames at the edge of a chunk are stored twice, so chunks of images are larger.
CHUNK_BYTES, IMAGE_CHUNK_BYTES = 8 * 2**20, 32 * 2**20
PRIORITIES_PER_FILE = 2**20
# A shard serves nobody else while it reads these.
PAGE_BYTES, PAGE_ROWS, PAGE_PRIORITIES = 2**21, 2**14, 2**17
# This many small chunks in a row are written again as one.
MERGE_CHUNKS = 32
# A paced save rests this many times as long as it works, once it has worked for `_STINT_S`.
REST_PER_WORK = 6
# In all. Where transitions come faster than a paced save reads them, saves would fall ever further
# behind.
MAX_REST_S = 120.0
_STINT_S, _MAX_STINT_S = 0.02, 1.0
_FRAME_ATTEMPTS = 5
_MARGIN_BYTES = 256 * 2**20
# Only this share of replay's room is planned for, because chunks are dropped whole.
_PLANNED_SHARE, _LEAST_CHUNKS = 0.85, 16
_PRIORITY_BYTES = 8
WAIT_S = 2 * CALL_TIMEOUT_S


class SaveCancelledError(Exception):
    """The caller no longer wants the save."""


class Exporter:
    """The reading and writing of one save. Its files count only once a manifest lists them."""

    def __init__(
        self,
        directory: RunDirectory,
        shards: int,
        checkpoints_kept: int,
        cancelled: Callable[[], bool],
        paced: Callable[[], bool],
    ) -> None:
        self._folder = folder = directory.checkpoints
        self._cancelled = cancelled
        self._paced = paced
        self._rested_at, self._rest_left_s = time.perf_counter(), MAX_REST_S
        self.written_bytes = 0

        def sizes(pattern: str) -> Iterator[int]:
            for name in directory.contents().matching(pattern):
                with suppress(FileNotFoundError):  # It has just been pruned.
                    yield (directory.path / name).stat().st_size

        checkpoints, held_bytes = list(sizes(CHECKPOINT)), sum(sizes(REPLAY))
        to_come = max(1, checkpoints_kept + 1 - len(checkpoints)) * max(checkpoints, default=0)
        self._reserve_bytes = to_come + min(_MARGIN_BYTES, shutil.disk_usage(folder).total // 20)
        room_bytes = held_bytes + self._free_bytes()
        # Where others have filled the disk, the last save is worth more than a far smaller one.
        self._share_bytes = room_bytes // shards if 2 * room_bytes > held_bytes else 0

    def call(self, future: Future[T]) -> T:
        """Waits for a shard's answer, unless the save is cancelled."""
        if self._cancelled():
            raise SaveCancelledError
        return future.result(WAIT_S)

    def _rest(self) -> None:
        now = time.perf_counter()
        if (worked_s := now - self._rested_at) >= _STINT_S:
            # A longer stint was a wait for a shard or the disk, which cost training nothing.
            until = now + min(REST_PER_WORK * min(worked_s, _MAX_STINT_S), self._rest_left_s)
            while time.perf_counter() < until and self._paced() and not self._cancelled():
                time.sleep(_STINT_S)
            self._rested_at = time.perf_counter()
            self._rest_left_s -= self._rested_at - now

    def export(
        self,
        link: Link,
        stats: ShardStats,
        saved: list[Segment],
        commit: Callable[[list[Segment]], None],
    ) -> list[Segment]:
        """The segments of the shard's newest transitions that fit, given those `saved` already.

        `commit` makes some segments the shard's saved part at once, which frees the others' room.
        """
        row_bytes = stats.size_bytes / max(1, stats.size)
        priority_bytes = _PRIORITY_BYTES if stats.prioritized and stats.alpha else 0
        fitting = _PLANNED_SHARE * self._share_bytes / max(1, row_bytes + 2 * priority_bytes)
        if (most := min(stats.capacity, int(fitting))) == 0:
            raise self._no_room()
        saved = [each for each in saved if (self._folder / each.file).exists()]
        segments = saved[: _first_to_merge(saved, row_bytes, self._chunk_bytes(CHUNK_BYTES))]
        # Room for the next file of priorities is kept free all along.
        spare_bytes = priority_bytes * min(most, stats.size)

        def make_room(size_bytes: int, before: int) -> bool:
            """At the cost of the oldest chunks, but never for transitions older than they are."""
            while self._free_bytes() < size_bytes:
                commit(list(segments))
                if self._free_bytes() < size_bytes:
                    if not segments or segments[0].number >= before:
                        return False
                    del segments[0]
            return True

        for start, stop in _gaps(segments, stats.inserted - min(most, stats.size), stats.inserted):
            for chunk in self._read_chunks(link, stats, start, stop):
                header, arrays = chunk.build()
                if not make_room(count_bytes(arrays) + spare_bytes, chunk.number):
                    break
                name = self._write("rows", header, arrays)
                segments.append(Segment(name, 0, chunk.rows, number=chunk.number))
                segments.sort(key=lambda each: each.number)
        if stats.size and not (segments and make_room(spare_bytes, segments[-1].number)):
            raise self._no_room()
        segments = newest(segments, most)
        if not priority_bytes:
            return [segment._replace(priorities_file=None) for segment in segments]
        segments = [s for group in _groups(segments) for s in self._save_priorities(link, group)]
        _require_same_shard(self.call(link.stats()), stats)
        return segments

    def _read_chunks(
        self, link: Link, stats: ShardStats, start: int, stop: int
    ) -> Iterator[ChunkBuilder]:
        # Follow gives digests in place of images, so their shapes come from one whole transition.
        schema = Schema.of(self.call(link.export(start, 1)).rows)
        chunk, attempts = ChunkBuilder(schema, start), 0
        chunk_bytes = self._chunk_bytes(IMAGE_CHUNK_BYTES if schema.images else CHUNK_BYTES)
        page_bytes = min(PAGE_BYTES, chunk_bytes)
        page_rows = min(PAGE_ROWS, math.ceil(page_bytes * stats.size / stats.size_bytes))
        # The end is fixed, or a shard that fills faster than it is read would never end.
        while start < stop:
            self._rest()  # Not between the next two calls: a shard soon forgets a page's frames.
            page = self.call(link.follow(stats.incarnation, start, page_rows))
            _require_same_shard(page.stats, stats)
            if stop < stats.inserted:  # What follows is saved already.
                if page.first >= stop:
                    break
                page = page._replace(rows={k: v[: stop - page.first] for k, v in page.rows.items()})
            # The ring may have overtaken us, and a chunk has no gaps.
            if page.first != start or chunk.size_bytes >= chunk_bytes:
                full, chunk, start = chunk, ChunkBuilder(schema, page.first), page.first
            else:
                full = None
            wanted = chunk.missing_frames(page.rows)
            frames = self.call(link.frames(wanted)) if wanted else {}
            if wanted <= frames.keys():
                chunk.add(page.rows, frames)
                start, attempts = start + count_rows(page.rows), 0
            elif (attempts := attempts + 1) >= _FRAME_ATTEMPTS:
                raise ShardUnavailableError("it let go of frames before they were read")
            if full and full.rows:
                yield full
        if chunk.rows:
            yield chunk

    def _save_priorities(self, link: Link, segments: list[Segment]) -> list[Segment]:
        first = start = segments[0].number
        end = segments[-1].end
        values = np.full(end - first, np.nan)
        while start < end:
            self._rest()
            _, found, after = self.call(link.priorities(start, min(PAGE_PRIORITIES, end - start)))
            if found is None or not len(found):
                raise ShardUnavailableError("it was replaced during the save")
            target = values[after - len(found) - first :][: len(found)]
            target[:], start = found[: len(target)], after
        # Transitions that were overwritten during the save count as new ones do.
        values[np.isnan(values)] = np.nanmax(values, initial=FIRST_PRIORITY)
        name = self._write("priorities", {}, {PRIORITY: values})
        return [
            each._replace(priorities_file=name, priorities_start=each.number - first)
            for each in segments
        ]

    def _write(self, prefix: str, header: dict[str, Any], arrays: Arrays) -> str:
        name = f"replay/{prefix}-{os.urandom(8).hex()}.safetensors"
        write_archive(self._folder / name, KIND, header, arrays)
        self.written_bytes += (self._folder / name).stat().st_size
        return name

    def _chunk_bytes(self, usual_bytes: int) -> int:
        return min(usual_bytes, math.ceil(self._share_bytes / _LEAST_CHUNKS))

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free - self._reserve_bytes

    def _no_room(self) -> OSError:
        return OSError(
            errno.ENOSPC,
            f"{os.strerror(errno.ENOSPC)} for the replay buffer: "
            f"{self._reserve_bytes / 1e6:,.1f} MB stay for checkpoints, and "
            f"{shutil.disk_usage(self._folder).free / 1e6:,.1f} MB are free. "
            "Make room, or set replay.save=false",
            str(self._folder / "replay"),
        )


def _gaps(segments: list[Segment], start: int, stop: int) -> list[tuple[int, int]]:
    """The ranges of insert numbers from `start` to `stop` that are in no segment."""
    starts, stops = [start, *(s.end for s in segments)], [*(s.number for s in segments), stop]
    return [(max(a, start), b) for a, b in zip(starts, stops, strict=True) if max(a, start) < b]


def _require_same_shard(now: ShardStats, before: ShardStats) -> None:
    if now.incarnation != before.incarnation:
        raise ShardUnavailableError("it was replaced during the save")


def _first_to_merge(segments: list[Segment], row_bytes: float, chunk_bytes: int) -> int:
    """The index from which the last segments are small enough to be written again as one.

    A merge is at least four times its largest member, so a transition is seldom rewritten.
    """
    first, rows, largest = len(segments), 0, 0
    for index in reversed(range(len(segments))):
        rows, largest = rows + segments[index].rows, max(largest, segments[index].rows)
        if rows * row_bytes > chunk_bytes:
            break
        if len(segments) - index >= MERGE_CHUNKS and rows >= 4 * largest:
            first = index
    return first


def _groups(segments: list[Segment]) -> list[list[Segment]]:
    """Neighbours whose priorities share a file."""
    groups: list[list[Segment]] = []
    for segment in segments:
        if not groups or segment.end - groups[-1][0].number > PRIORITIES_PER_FILE:
            groups.append([])
        groups[-1].append(segment)
    return groups
