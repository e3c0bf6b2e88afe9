"""Replay on disk: saves that write only the new rows, and restores from the last one.

Chunks never change. A save adds chunks, replaces the manifest in one step, and then removes the
files that nothing lists. So it is complete or absent, whenever it is cut short.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from repertory.replay_server.client.links import Link, ShardRefusedError, ShardUnavailableError
from repertory.store.contents import PARTIAL_SUFFIX, REPLAY
from repertory.store.directory import write_atomically
from repertory.store.replay_chunks import read_batches
from repertory.store.replay_export import WAIT_S, Exporter, SaveCancelledError
from repertory.store.replay_manifest import (
    MANIFEST,
    Manifest,
    Part,
    Segment,
    files_of,
    find_manifest,
    newest,
    read_manifest,
)


class RestoredRows(NamedTuple):
    rows: int
    # Since the shard's part was saved.
    age_s: float


class Saved(NamedTuple):
    new_rows: int
    # All that was written, with the priorities and the manifest.
    new_bytes: int
    # The shards that kept their part of the save before, each with the cause.
    left_out: dict[int, str]


class _OnDisk(NamedTuple):
    """The rows of a live shard that are in chunks already, under its insert numbers."""

    incarnation: int
    segments: list[Segment]


class SavedReplay:
    """The saved replay in a run's `checkpoints/`, for one invocation. Thread-safe."""

    def __init__(self, folder: Path, shards: int, checkpoints_kept: int = 3) -> None:
        """A save leaves the disk room for `checkpoints_kept` checkpoints, and the next one."""
        self._folder = folder
        self._shards = shards
        self._checkpoints_kept = checkpoints_kept
        self._manifest: Manifest | None = None
        self._on_disk: dict[int, _OnDisk] = {}
        # Restores that have not reached their end. Their files must outlive a save that does.
        self._restoring: dict[int, _OnDisk] = {}
        # `_lock` guards the three above, and is never held during a call to a shard.
        self._lock, self._save_lock = threading.Lock(), threading.Lock()

    def exists(self) -> bool:
        return find_manifest(self._folder) is not None

    def restore(self, shard: int, link: Link, cancelled: Callable[[], bool]) -> RestoredRows:
        """Fills an empty shard with its part of the last save. A failing link's error is raised."""
        stats = link.stats().result(WAIT_S)
        with self._lock:
            part = self._last_save().parts[shard]
            wanted = newest(part.segments, stats.capacity)
            claim = self._restoring[shard] = _OnDisk(stats.incarnation, wanted)
        writer, restored, rows = os.urandom(8).hex(), list[Segment](), 0
        for sequence, batch in enumerate(read_batches(self._folder, wanted)):
            if cancelled():
                break
            stats = link.insert(writer, sequence, batch.rows, batch.priorities).result(WAIT_S)
            _extend(restored, batch.segment._replace(number=rows))
            rows += batch.segment.rows
        else:
            # If others have inserted too, the numbers are unknown, and the next save starts over.
            known = restored if stats.inserted == rows else []
            with self._lock:
                if self._restoring.get(shard) is claim:
                    del self._restoring[shard]
                    self._on_disk[shard] = _OnDisk(claim.incarnation, known)
        return RestoredRows(rows, max(0.0, time.time() - part.saved_at_unix_s) if rows else 0.0)

    def save(
        self,
        links: Mapping[int, Link],
        cancelled: Callable[[], bool],
        paced: Callable[[], bool] = lambda: False,
    ) -> Saved:
        """Saves the shards that answer. Trouble with the disk raises OSError.

        While `paced` is true, it mostly rests, which leaves the cores to training. A save that is
        cancelled changes nothing.
        """
        with self._save_lock:
            (self._folder / MANIFEST).parent.mkdir(parents=True, exist_ok=True)
            self._prune()  # What a killed save left may be what fills the disk.
            try:
                exporter = Exporter(self._folder, self._checkpoints_kept, cancelled, paced)
                return self._save(links, exporter)
            except SaveCancelledError:
                return Saved(0, 0, dict.fromkeys(range(self._shards), "the save was cancelled"))
            finally:
                self._prune()

    def _save(self, links: Mapping[int, Link], exporter: Exporter) -> Saved:
        with self._lock:
            last = self._last_save()
        parts, before, after, left_out, new_rows = list(last.parts), {}, {}, {}, 0
        for shard in range(self._shards):
            try:
                if shard not in links:
                    raise ShardUnavailableError("it is not in service")
                stats, started_at = exporter.call(links[shard].stats()), time.time()
                with self._lock:
                    known = before[shard] = self._on_disk.get(shard)
                    restore = self._restoring.get(shard)
                is_blank = not stats.size and parts[shard].segments
                if is_blank or (restore and restore.incarnation == stats.incarnation):
                    raise ShardUnavailableError("its rows have not been restored")
                saved = known.segments if known and known.incarnation == stats.incarnation else []
                segments = exporter.export(links[shard], stats, saved)
            except (ShardUnavailableError, ShardRefusedError, TimeoutError) as error:
                if getattr(error, "errno", None):  # A network disk can time out too.
                    raise
                left_out[shard] = str(error) or "it did not answer in time"
                continue
            saved_until = max((each.number + each.rows for each in saved), default=0)
            new_rows += sum(min(s.rows, max(0, s.number + s.rows - saved_until)) for s in segments)
            parts[shard] = Part.model_construct(saved_at_unix_s=started_at, segments=segments)
            after[shard] = _OnDisk(stats.incarnation, segments)
        if not after:
            return Saved(0, 0, left_out)
        manifest_bytes = self._commit(Manifest(number=last.number + 1, parts=parts))
        with self._lock:
            # A shard that has been restored meanwhile is no longer the one that was read.
            self._on_disk |= {s: v for s, v in after.items() if self._on_disk.get(s) is before[s]}
        return Saved(new_rows, exporter.written_bytes + manifest_bytes, left_out)

    def _commit(self, manifest: Manifest) -> int:
        text, written = manifest.model_dump_json().encode(), None
        try:
            write_atomically(self._folder / MANIFEST, text)
            written = manifest
        finally:
            with self._lock:
                self._manifest = written  # After an error, only the disk knows which one counts.
        return len(text)

    def _last_save(self) -> Manifest:
        if self._manifest is None:
            self._manifest = read_manifest(self._folder).divided(self._shards)
        return self._manifest

    def _prune(self) -> None:
        """Removes the files of ours that neither the manifest nor a live shard needs."""
        with self._lock:
            needed = self._last_save().files()
            for shard in *self._on_disk.values(), *self._restoring.values():
                needed |= files_of(shard.segments)
        manifest = find_manifest(self._folder)
        for save in filter(Path.is_dir, self._folder.glob("replay*")):
            removed = False
            for path in save.iterdir():
                name = f"{save.name}/{path.name}"
                is_ours = re.fullmatch(REPLAY, f"checkpoints/{name.removesuffix(PARTIAL_SUFFIX)}")
                if is_ours and name not in needed and path != manifest:
                    path.unlink()
                    removed = True
            if removed and save.name != "replay":
                with suppress(OSError):  # It is not empty yet.
                    save.rmdir()


def _extend(segments: list[Segment], piece: Segment) -> None:
    """Appends rows, to the last segment if they follow it in its chunk."""
    last = segments[-1] if segments else None
    if last and (last.file, last.start + last.rows) == (piece.file, piece.start):
        segments[-1] = last._replace(rows=last.rows + piece.rows)
    else:
        segments.append(piece)
