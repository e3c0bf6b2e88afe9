"""Arrays to and from their wire form: raw bytes, never pickled."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from repertory.protos.data import Rows
from repertory.protos.replay_pb2 import Array, Column, InsertRequest
from repertory.protos.stacks import Stacks
from repertory.protos.transport import MAX_MESSAGE_BYTES

DTYPES = {
    name: np.dtype(name).newbyteorder("<") for name in ("float32", "float64", "int64", "uint8")
}
_NAMES = {dtype.type: name for name, dtype in DTYPES.items()}  # `dtype.name` is slow.
MAX_AXES = 4
MAX_AXIS_LENGTH = 2**31
MAX_COLUMNS = 64


class MalformedError(ValueError):
    """A message does not describe valid data."""


def write_array(message: Array, array: np.ndarray) -> None:
    """Fills `message` in place, because handing protobuf a finished one copies its bytes again."""
    message.dtype = name = _NAMES[array.dtype.type]
    message.shape.extend(array.shape)
    message.data = np.asarray(array, DTYPES[name]).tobytes()


def read_array(message: Array) -> np.ndarray:
    """Returns a read-only array."""
    dtype = DTYPES.get(message.dtype)
    if dtype is None:
        raise MalformedError(f"dtype {message.dtype[:20]!r} is not one of {', '.join(DTYPES)}")
    if not 1 <= len(message.shape) <= MAX_AXES:
        raise MalformedError(f"an array has 1 to {MAX_AXES} axes, not {len(message.shape)}")
    shape, data = tuple(message.shape), message.data
    if not 0 < math.prod(shape[1:]) < MAX_AXIS_LENGTH:
        raise MalformedError(f"shape {shape} has empty or oversized rows")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise MalformedError(f"{len(data)} bytes are not a {message.dtype} array of shape {shape}")
    return np.frombuffer(data, dtype).reshape(shape)


def write_rows(columns: RepeatedCompositeFieldContainer[Column], rows: Rows) -> None:
    for name, values in rows.items():
        write_array(columns.add(name=name).values, values)


def write_insert(request: InsertRequest, rows: Rows) -> None:
    """As `write_rows`, but with each frame of `Stacks` once."""
    places: dict[int, int] = {}
    for name, values in rows.items():
        column = request.columns.add(name=name)
        if not isinstance(values, Stacks):
            write_array(column.values, values)
            continue
        new = {id(frame): frame for frame in values.frames.flat if id(frame) not in places}
        places |= zip(new, itertools.count(len(places)))
        request.frames.extend(new.values())
        column.values.shape.extend(values.shape)
        shown = np.array([places[id(frame)] for frame in values.frames.flat], np.int64)
        write_array(column.places, shown.reshape(values.frames.shape))


def _read_stacks(column: Column, frames: np.ndarray) -> Any:
    places, shape = read_array(column.places), tuple(column.values.shape)
    if len(shape) != MAX_AXES or (places.dtype, places.shape) != (np.int64, shape[:2]):
        raise MalformedError("places must be int64 [N, C], for images [N, C, H, W]")
    if not 0 < math.prod(shape[1:]) <= MAX_MESSAGE_BYTES // 2:
        raise MalformedError(f"shape {shape} has empty or oversized rows")
    if ((places < 0) | (places >= len(frames))).any():
        raise MalformedError(f"a place is not one of {len(frames)} frames")
    if any(len(frame) != math.prod(shape[2:]) for frame in frames[np.unique(places)]):
        raise MalformedError(f"a frame does not have the size of shape {shape}")
    return Stacks(frames[places], shape[2:])


def read_rows(columns: Iterable[Column], frames: Iterable[bytes] = ()) -> Rows:
    rows: Rows = {}
    shared = np.array(list(frames), object)
    for column in columns:
        if column.name in rows:
            raise MalformedError(f"column {column.name[:40]!r} appears twice")
        if len(rows) == MAX_COLUMNS:
            raise MalformedError(f"there are more than {MAX_COLUMNS} columns")
        is_shared = column.HasField("places")
        rows[column.name] = _read_stacks(column, shared) if is_shared else read_array(column.values)
    if len({len(values) for values in rows.values()}) > 1:
        raise MalformedError("the columns differ in length")
    return rows
