"""Replay on disk, moved one bounded chunk at a time.

A save is a folder `checkpoints/replay-NUMBER` of chunks `SHARD-CHUNK.safetensors`. It counts
once `manifest.json`, the number of chunks of each shard, has been written.
"""

import json
import logging
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from protos.data import count_rows
from protos.errors import InputError
from repertory.store.archive import read_archive, write_archive
from repertory.store.directory import write_atomically
from replay_server.client.links import CALL_TIMEOUT_S, Link

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
SAVED_BY_DEFAULT_BELOW_BYTES = 512 * 2**20
_CHUNK_ROWS = 65_536
_WAIT_S = 2 * CALL_TIMEOUT_S


def _saves(folder: Path) -> list[Path]:
    return sorted(folder.glob("replay-" + "[0-9]" * 8))


def _chunk(save: Path, shard: int, number: int) -> Path:
    return save / f"{shard:03}-{number:06}.safetensors"


def latest_save(folder: Path) -> Path | None:
    return next((save for save in _saves(folder)[::-1] if (save / MANIFEST).exists()), None)


def save_replay(folder: Path, links: Mapping[int, Link], cancelled: Callable[[], bool]) -> None:
    """Replaces the last save, unless it is cancelled or a shard fails on the way."""
    earlier = _saves(folder)
    save = folder / f"replay-{int(earlier[-1].name[-8:]) + 1 if earlier else 1:08}"
    save.mkdir(parents=True)
    try:
        chunks = [_save_shard(save, shard, links[shard], cancelled) for shard in sorted(links)]
        if not cancelled():
            write_atomically(save / MANIFEST, json.dumps({"chunks": chunks}).encode())
    finally:
        for stale in earlier if (save / MANIFEST).exists() else [save]:
            shutil.rmtree(stale, ignore_errors=True)


def _save_shard(save: Path, shard: int, link: Link, cancelled: Callable[[], bool]) -> int:
    # The end is fixed first, or a shard that fills faster than it is read would never end.
    start, end, chunks = 0, link.stats().result(_WAIT_S).inserted, 0
    while start < end and not cancelled():
        rows, priorities, start = link.export(start, _CHUNK_ROWS).result(_WAIT_S)
        extra = {} if priorities is None else {"priority": priorities}
        write_archive(_chunk(save, shard, chunks), "replay", {}, rows | extra)
        chunks += 1
    return chunks


def restore_shard(
    folder: Path, shard: int, shards: int, link: Link, cancelled: Callable[[], bool]
) -> int:
    """Fills one of `shards` with its part of the last save. Returns the number of rows."""
    if (save := latest_save(folder)) is None:
        return 0
    try:
        chunks = [int(count) for count in json.loads((save / MANIFEST).read_bytes())["chunks"]]
    except (ValueError, KeyError, TypeError) as error:
        logger.warning("Saved replay is left out: %s is damaged (%r)", save / MANIFEST, error)
        return 0
    same_layout = len(chunks) == shards
    sources = [shard] if same_layout else range(len(chunks))
    part = slice(None) if same_layout else slice(shard, None, shards)
    writer, restored = secrets.token_hex(8), 0
    # Oldest first, so that a smaller capacity keeps the newest rows.
    files = sorted((number, source) for source in sources for number in range(chunks[source]))
    for sequence, (number, source) in enumerate(files):
        if cancelled():
            break
        try:
            _, arrays = read_archive(_chunk(save, source, number), "replay")
        except InputError as error:
            logger.warning("Some saved replay is left out: %s", error)
            continue
        rows = {name: column[part] for name, column in arrays.items()}
        priorities = rows.pop("priority", None)
        if count_rows(rows):
            link.insert(writer, sequence, rows, priorities).result(_WAIT_S)
            restored += count_rows(rows)
    return restored
