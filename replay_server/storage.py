"""The preallocated arrays in which a shard keeps its transitions."""

import sys
from hashlib import sha256

import numpy as np

from repertory.protos.codec import MalformedError
from repertory.protos.data import Rows, count_bytes, count_rows
from repertory.protos.rows import Schema
from repertory.protos.stacks import frames_of

_RECENT_PLANES = 8192
_POINTER_BYTES = 8
_SUM_TREE_BYTES = 32


def digest(frame: bytes) -> int:
    """A 64-bit hash of a frame. Among a million frames, a new one collides once in 10^13."""
    return int.from_bytes(sha256(frame).digest()[:8], "little", signed=True)


def _cells(column: np.ndarray) -> np.ndarray:
    """[N, ...] → [N] opaque values, which NumPy moves whole."""
    flat = np.ascontiguousarray(column).reshape(len(column), -1)
    return flat.view(f"V{flat[0].nbytes}")[:, 0]


def stored_row_bytes(rows: Rows, frame_stack: int = 1, prioritized: bool = False) -> int:
    """Estimates the memory of one such transition, allowing for each frame to be held twice."""
    return _SUM_TREE_BYTES * prioritized + sum(
        column.row_bytes // frame_stack + column.shape[0] * _POINTER_BYTES
        if column.is_image
        else column.row_bytes
        for column in Schema.of(rows)
    )


class Storage:
    """A table of `capacity` transitions, indexed by slot, with the columns of `example`.

    A transition's numbers lie side by side, since a random draw pays for each cache line it
    touches. An image is kept as references to its planes, and equal planes that arrive close
    together are one object. So a frame is held once, however many stacks and transitions show it,
    and is freed with the last of them.
    """

    def __init__(self, capacity: int, example: Rows) -> None:
        self._schema = Schema.of(example)
        self._images = {
            column.name: np.empty((capacity, column.shape[0]), object)
            for column in self._schema.images
        }
        self._fields = [name for name in example if name not in self._images]
        self._records = np.empty(capacity, [(n, _cells(example[n]).dtype) for n in self._fields])
        self.row_bytes = self._schema.row_bytes
        self._slot_bytes = self._records.itemsize + count_bytes(self._images) // capacity
        # Each plane is charged to the transition that brought it.
        self._plane_bytes = np.zeros(capacity if self._images else 0, np.uint32)
        self._total_plane_bytes = 0
        self._recent: dict[bytes, bytes] = {}
        self._older: dict[bytes, bytes] = {}

    def size_bytes(self, size: int) -> int:
        return size * self._slot_bytes + self._total_plane_bytes

    def check(self, rows: Rows) -> None:
        if not (schema := Schema.of(rows)).matches(self._schema):
            raise MalformedError(f"this shard holds columns {self._schema}, not {schema}")

    def write(self, first_slot: int, rows: Rows) -> None:
        """Fills consecutive slots, which must not pass the last one."""
        slots = slice(first_slot, first_slot + count_rows(rows))
        if self._images:
            self._write_images(slots, rows)
        for name in self._fields:
            self._records[name][slots] = _cells(rows[name])

    def read(self, slots: np.ndarray) -> Rows:
        images = {name: b"".join(planes[slots].flat) for name, planes in self._images.items()}
        return self._read(slots, images, self._schema)

    def read_digests(self, slots: np.ndarray) -> tuple[Rows, dict[int, bytes]]:
        """The transitions with a digest in place of each frame, and the frames by digest."""
        shown = {name: planes[slots].ravel().tolist() for name, planes in self._images.items()}
        digests = {frame: digest(frame) for frame in set().union(*shown.values())}
        images = {
            name: np.array([digests[frame] for frame in frames], np.int64).tobytes()
            for name, frames in shown.items()
        }
        rows = self._read(slots, images, self._schema.with_digests())
        return rows, {key: frame for frame, key in digests.items()}

    def _read(self, slots: np.ndarray, images: dict[str, bytes], schema: Schema) -> Rows:
        records = self._records.take(slots)
        data = images | {name: records[name].tobytes() for name in self._fields}
        return {c.name: np.frombuffer(data[c.name], c.dtype).reshape(-1, *c.shape) for c in schema}

    def _write_images(self, slots: slice, rows: Rows) -> None:
        planes = {name: frames_of(rows[name]).tolist() for name in self._images}
        for row, slot in enumerate(range(slots.start, slots.stop)):
            added = 0
            for name in self._images:
                for channel, data in enumerate(planes[name][row]):
                    shared = self._recent.get(data) or self._older.get(data)
                    if shared is None:
                        shared = data
                        added += sys.getsizeof(data)
                    self._images[name][slot, channel] = self._recent[shared] = shared
            self._total_plane_bytes += added - int(self._plane_bytes[slot])
            self._plane_bytes[slot] = added
            if len(self._recent) > _RECENT_PLANES:
                self._older, self._recent = self._recent, {}
