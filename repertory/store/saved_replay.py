"""The replay buffer on disk: saves that write only new transitions, and restores from the last.

Chunks never change. A save adds chunks, replaces the manifest in one step, and then removes the
files that nothing lists. So it is complete or absent, whenever it is cut short. Only on a disk too
small for both does it go in several such steps, each of which gives up the oldest transitions.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from repertory.replay_server.client.links import Link, ShardRefusedError, ShardUnavailableError
from repertory.store.contents import REPLAY
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.replay_export import WAIT_S, Exporter, SaveCancelledError
from repertory.store.replay_files import (
    Manifest,
    Part,
    Segment,
    count,
    files_of,
    manifest_paths,
    newest,
    read_batches,
    read_manifest,
    read_manifests,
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


@dataclass
class _OnDisk:
    """What is saved of one incarnation of a shard, under its insert numbers."""

    incarnation: int
    segments: list[Segment]
    unread: list[Segment]
    is_restoring: bool = False


class _Update(NamedTuple):
    """A shard's next part. `replaces` is what was known of the shard when it was read."""

    replaces: _OnDisk | None
    known: _OnDisk
    part: Part


class SavedReplay:
    """The saved replay buffer in a run's `checkpoints/`, for one invocation. Thread-safe."""

    def __init__(self, folder: Path, shards: int, checkpoints_kept: int = 3) -> None:
        """A save leaves the disk room for `checkpoints_kept` checkpoints, and the next one."""
        self._folder, self._directory = folder, RunDirectory(folder.parent)
        self._shards = shards
        self._checkpoints_kept = checkpoints_kept
        self._manifest = read_manifest(folder).divided(shards)
        self._on_disk: dict[int, _OnDisk] = {}
        self._unreadable: set[str] = set()
        self._has_claimed = False
        # By shard, the transitions that the last save had no room for.
        self._unsaved: dict[int, int] = {}
        # `_lock` guards the state above, and is never held during a call to a shard.
        self._lock, self._save_lock = threading.Lock(), threading.Lock()

    def exists(self) -> bool:
        return bool(self._manifest.files())

    @property
    def unsaved_rows(self) -> int:
        return sum(self._unsaved.copy().values())

    def restore(self, shard: int, link: Link, cancelled: Callable[[], bool]) -> RestoredRows:
        """Fills an empty shard with its part of the last save. A failing link's error is raised."""
        stats = link.stats().result(WAIT_S)
        with self._lock:
            part = self._manifest.parts[shard]
            wanted = newest(part.unread + part.segments, stats.capacity)
            claim = self._on_disk[shard] = _OnDisk(stats.incarnation, wanted, part.unread, True)
        writer, restored, rows, failed = os.urandom(8).hex(), list[Segment](), 0, set[str]()
        for sequence, batch in enumerate(read_batches(self._folder, wanted, failed.add)):
            if cancelled():
                break
            stats = link.insert(writer, sequence, batch.rows, batch.priorities).result(WAIT_S)
            _extend(restored, batch.segment._replace(number=rows))
            rows += batch.segment.rows
        else:
            # If others have inserted too, the numbers are unknown, and the next save starts over.
            known = restored if stats.inserted == rows else []
            tried = {(each.file, each.start + each.rows) for each in wanted}
            unread = [s for s in part.unread if (s.file, s.start + s.rows) not in tried]
            unread += [each for each in wanted if each.file in failed]
            with self._lock:
                self._unreadable |= failed
                if self._on_disk[shard] is claim:
                    self._on_disk[shard] = _OnDisk(claim.incarnation, known, unread)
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
            (self._folder / "replay").mkdir(parents=True, exist_ok=True)
            self._claim()
            self._prune()  # What a killed save left may be what fills the disk.
            try:
                room = self._shards, self._checkpoints_kept
                return self._save(links, Exporter(self._directory, *room, cancelled, paced))
            except SaveCancelledError:
                return Saved(0, 0, dict.fromkeys(range(self._shards), "the save was cancelled"))
            finally:
                self._prune()

    def _save(self, links: Mapping[int, Link], exporter: Exporter) -> Saved:
        updates: dict[int, _Update] = {}
        left_out, new_rows = {}, 0
        for shard in range(self._shards):
            try:
                if shard not in links:
                    raise ShardUnavailableError("it is not in service")
                new_rows += self._export(shard, links[shard], exporter, updates)
            except (ShardUnavailableError, ShardRefusedError, TimeoutError) as error:
                if getattr(error, "errno", None):  # A network disk can time out too.
                    raise
                left_out[shard] = str(error) or "it did not answer in time"
        if not updates:
            return Saved(0, 0, left_out)
        return Saved(new_rows, self._commit(updates) + exporter.written_bytes, left_out)

    def _export(
        self, shard: int, link: Link, exporter: Exporter, updates: dict[int, _Update]
    ) -> int:
        """Adds the shard to `updates`. Returns how many of its transitions were new."""
        stats, started_at = exporter.call(link.stats()), time.time()
        last, before = self._manifest.parts[shard], self._on_disk.get(shard)
        blank = _OnDisk(stats.incarnation, [], last.unread)
        known = before if before and before.incarnation == stats.incarnation else blank
        if known.is_restoring or (last.segments and not stats.size):
            raise ShardUnavailableError("its transitions have not been restored")

        def update(segments: list[Segment]) -> None:
            part = Part(saved_at_unix_s=started_at, segments=segments, unread=known.unread)
            updates[shard] = _Update(before, known, part)

        def commit_early(segments: list[Segment]) -> None:
            update(segments)
            self._commit(updates)
            self._prune()

        saved_until = max((each.end for each in known.segments), default=0)
        try:
            segments = exporter.export(link, stats, known.segments, commit_early)
        except OSError:
            saved = _count_from(stats.inserted - stats.size, known.segments)
            self._unsaved[shard] = max(0, stats.size - saved)
            raise
        self._unsaved[shard] = max(0, stats.size - count(segments))
        update(segments)
        return _count_from(saved_until, segments)

    def _commit(self, updates: dict[int, _Update]) -> int:
        last = self._manifest
        parts = [updates[i].part if i in updates else part for i, part in enumerate(last.parts)]
        size_bytes = self._write(Manifest(number=last.number + 1, parts=parts))
        with self._lock:
            for shard, (replaces, known, part) in updates.items():
                known.segments = part.segments
                # A shard that has been restored meanwhile is no longer the one that was read.
                is_restoring = replaces and replaces.is_restoring
                if self._on_disk.get(shard) is replaces and not is_restoring:
                    self._on_disk[shard] = known
        return size_bytes

    def _write(self, manifest: Manifest) -> int:
        text, (path, copy) = manifest.text(), manifest_paths(self._folder)
        try:
            write_atomically(path, text)
        except OSError:
            self._has_claimed = False  # The disk may have it all the same, so prune nothing yet.
            raise
        with self._lock:
            self._manifest = manifest
        with suppress(OSError):
            write_atomically(copy, text, durable=False)
        return 2 * len(text)

    def _claim(self) -> None:
        """Unless the manifest and its copy are both sound, a file that they lack may be needed."""
        if self._has_claimed:
            return
        found = read_manifests(self._folder)
        if len(found) < 2:
            damaged = (path for path in manifest_paths(self._folder) if path not in found)
            chunks = (path for path in self._unlisted() if path.suffix == ".safetensors")
            self._directory.set_aside(
                [*chunks, *damaged], "the replay buffer's manifest could not be read"
            )
        if len(found) < 2 or any(each.number > self._manifest.number for each in found.values()):
            self._write(self._manifest)
        self._has_claimed = True

    def _prune(self) -> None:
        if not self._has_claimed:
            return
        unlisted = self._unlisted()
        unreadable = (path for path in unlisted if self._name(path) in self._unreadable)
        self._directory.set_aside(unreadable, "it could not be read")
        for path in unlisted:
            path.unlink(missing_ok=True)
        for folder in {path.parent for path in unlisted}:
            with suppress(OSError):  # It is not empty yet.
                folder.rmdir()

    def _unlisted(self) -> list[Path]:
        """The files of ours that neither the manifest nor a live shard needs."""
        with self._lock:
            needed = self._manifest.files() | set(map(self._name, manifest_paths(self._folder)))
            for shard in self._on_disk.values():
                needed |= files_of(shard.segments)
        names = self._directory.contents().matching(rf"({REPLAY})(\.partial)?")
        paths = (self._directory.path / name for name in names)
        return [path for path in paths if self._name(path) not in needed]

    def _name(self, path: Path) -> str:
        return f"{path.parent.name}/{path.name}"


def _count_from(number: int, segments: list[Segment]) -> int:
    return sum(min(each.rows, max(0, each.end - number)) for each in segments)


def _extend(segments: list[Segment], piece: Segment) -> None:
    """Appends transitions, to the last segment if they follow it in its chunk."""
    last = segments[-1] if segments else None
    if last and (last.file, last.start + last.rows) == (piece.file, piece.start):
        segments[-1] = last._replace(rows=last.rows + piece.rows)
    else:
        segments.append(piece)
