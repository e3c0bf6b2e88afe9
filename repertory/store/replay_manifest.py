"""The manifest of saved replay: which rows of which files belong to each shard.

Format 2 is `checkpoints/replay/manifest.json`. Format 1 was a folder `checkpoints/replay-NUMBER`
for each save. Its chunks are used where they lie, until their rows have been overwritten.
"""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BaseModel, NonNegativeInt
from safetensors import SafetensorError, safe_open

from repertory.protos.support.errors import InputError
from repertory.store.contents import CHUNK, FORMAT_1_CHUNK

logger = logging.getLogger(__name__)

FORMAT = 2
MANIFEST = "replay/manifest.json"


def _check_name(name: str) -> str:
    if not re.fullmatch(f"{CHUNK}|{FORMAT_1_CHUNK}", f"checkpoints/{name}"):
        raise ValueError("not the name of a chunk")
    return name


# Relative to `checkpoints/`.
ChunkName = Annotated[str, AfterValidator(_check_name)]


class Segment(NamedTuple):
    """Consecutive rows of one chunk, and where their priorities are."""

    file: ChunkName
    start: NonNegativeInt
    rows: NonNegativeInt
    priorities_file: ChunkName | None = None
    priorities_start: NonNegativeInt = 0
    # The insert number of the first row, in the shard that held it when it was saved or restored.
    number: NonNegativeInt = 0

    def cut(self, start: int, stop: int) -> "Segment":
        """Its rows from `start` up to `stop`."""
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


class Manifest(BaseModel):
    format: int = FORMAT
    # Counts the saves of the run.
    number: NonNegativeInt = 0
    parts: list[Part] = []

    def files(self) -> set[str]:
        return files_of(segment for part in self.parts for segment in part.segments)

    def divided(self, shards: int) -> "Manifest":
        """The same rows, dealt evenly to this many shards. No file changes."""
        if len(self.parts) == shards:
            return self
        # Oldest first over all shards, so that a smaller capacity keeps the newest rows of each.
        by_age = []
        for part in self.parts:
            rows_since = count(part.segments)
            for segment in part.segments:
                by_age.append((rows_since, segment))
                rows_since -= segment.rows
        saved_at = min((part.saved_at_unix_s for part in self.parts if part.segments), default=0.0)
        parts, dealt = [Part(saved_at_unix_s=saved_at) for _ in range(shards)], 0
        for _, segment in sorted(by_age, key=lambda item: -item[0]):
            # Neighbouring rows stay together, because they share frames.
            start = 0
            for shard, part in enumerate(parts):
                if rows := len(range((shard - dealt) % shards, segment.rows, shards)):
                    part.segments.append(segment.cut(start, start + rows))
                    start += rows
            dealt += segment.rows
        return Manifest(number=self.number, parts=parts)


def count(segments: Iterable[Segment]) -> int:
    return sum(segment.rows for segment in segments)


def files_of(segments: Iterable[Segment]) -> set[str]:
    return {name for each in segments for name in (each.file, each.priorities_file) if name}


def newest(segments: Sequence[Segment], rows: int) -> list[Segment]:
    """The last `rows` rows, which are what a ring of that capacity keeps."""
    kept, excess = [], count(segments) - rows
    for segment in segments:
        if excess < segment.rows:
            kept.append(segment.cut(max(0, excess), segment.rows))
        excess -= segment.rows
    return kept


def find_manifest(folder: Path) -> Path | None:
    """That of the last complete save in `checkpoints/`."""
    if (folder / MANIFEST).exists():
        return folder / MANIFEST
    return max(folder.glob(f"replay-{'[0-9]' * 8}/manifest.json"), default=None)


def read_manifest(folder: Path) -> Manifest:
    """Empty if there is no save."""
    path = find_manifest(folder)
    return parse_manifest(path, path.read_bytes()) if path else Manifest()


def parse_manifest(path: Path, text: bytes) -> Manifest:
    try:
        data = json.loads(text)
        if path.parent.name != "replay":
            return _from_format_1(path, [int(chunks) for chunks in data["chunks"]])
        if (version := int(data["format"])) <= FORMAT:
            return Manifest(**data)
    except (ValueError, KeyError, TypeError) as error:
        logger.warning("Saved replay is left out: %s is damaged (%.200r)", path, error)
        return Manifest()
    raise InputError(f"{path} has format {version}: it needs a newer Repertory than this")


def _from_format_1(path: Path, chunk_counts: list[int]) -> Manifest:
    save, parts = path.parent, []
    for shard, chunks in enumerate(chunk_counts):
        parts.append(part := Part(saved_at_unix_s=path.stat().st_mtime))
        for chunk in (save / f"{shard:03}-{number:06}.safetensors" for number in range(chunks)):
            try:
                with safe_open(chunk, "np") as file:
                    rows = file.get_slice("reward").get_shape()[0]
            except (SafetensorError, FileNotFoundError, IndexError) as error:
                logger.warning("Some saved replay is left out: %s is damaged (%s)", chunk, error)
                continue
            name = f"{save.name}/{chunk.name}"
            part.segments.append(Segment(name, 0, rows, priorities_file=name))
    return Manifest(number=int(save.name[-8:]), parts=parts)
