"""`episodes.jsonl`: a run's episodes, as blocks of columns that are only ever appended.

Each line is a JSON object with `format`, `sequence`, `count` and `columns`. A column has its NumPy
`dtype`, and its `data` as Base64 of zlib. One of text also has the `texts` that its data index. A
block replaces any earlier ones from its sequence number on: a resume went back on those.
"""

import base64
import json
import os
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from repertory.protos.support.errors import warn_once
from repertory.store.contents import MALFORMED
from repertory.store.directory import open_log

FORMAT = 1
MAX_UNWRITTEN_BLOCKS = 1000


class Block(NamedTuple):
    """Columns of `count` episodes. One of text is an array of objects."""

    sequence: int
    size: int
    columns: Mapping[str, np.ndarray]


class EpisodeLog:
    """One thread adds blocks, and another writes them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: deque[Block] = deque()

    def add(self, block: Block) -> None:
        if len(self._unwritten) < MAX_UNWRITTEN_BLOCKS:
            self._unwritten.append(block)
        else:
            warn_once(f"{self._path.name} cannot be written in time, and will lack some episodes")

    def write(self, durable: bool = False) -> None:
        """What a full disk does not take is tried again. No resume needs it."""
        try:
            with open_log(self._path) as file:
                while self._unwritten:
                    file.write(_line(self._unwritten[0]))
                    file.flush()
                    self._unwritten.popleft()
                if durable:
                    os.fsync(file.fileno())
        except OSError as error:
            warn_once(f"{self._path.name} is behind: {error.strerror}")


def read_blocks(path: Path) -> list[Block]:
    """Without cut lines, or those that a resume went back on."""
    blocks: list[Block] = []
    for block in _whole_blocks(path):
        while blocks and blocks[-1].sequence >= block.sequence:
            blocks.pop()
        blocks.append(block)
    return blocks


def _whole_blocks(path: Path) -> Iterator[Block]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(*MALFORMED, IndexError, zlib.error):
                found = from_json(line)
                size = int(found["count"])
                columns = {key: _unpack(each, size) for key, each in found["columns"].items()}
                yield Block(int(found["sequence"]), size, columns)


def _line(block: Block) -> bytes:
    columns = {key: _pack(values) for key, values in block.columns.items()}
    fields = {"format": FORMAT, "sequence": block.sequence, "count": block.size, "columns": columns}
    return json.dumps(fields).encode() + b"\n"


def _pack(values: np.ndarray) -> dict[str, Any]:
    if values.dtype == object:
        places: dict[str | None, int] = {}
        codes = [places.setdefault(text, len(places)) for text in values.tolist()]
        texts = [text and text.encode(errors="replace").decode() for text in places]
        return _pack(np.array(codes, np.int32)) | {"texts": texts}
    data = base64.b64encode(zlib.compress(values.tobytes(), 1))
    return {"dtype": values.dtype.str, "data": data.decode()}


def _unpack(column: dict[str, Any], size: int) -> np.ndarray:
    data = zlib.decompress(base64.b64decode(column["data"]))
    values = np.frombuffer(data, column["dtype"]).reshape(size)
    return np.array(column["texts"], object)[values] if "texts" in column else values
