"""Arrays to and from their wire form: raw bytes, never pickled."""

import math
from collections.abc import Iterable

import numpy as np
from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from repertory.protos.data import Rows
from repertory.protos.replay_pb2 import Array, Column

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
    message.data = array.astype(DTYPES[name], copy=False).tobytes()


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


def read_rows(columns: Iterable[Column]) -> Rows:
    rows: Rows = {}
    for column in columns:
        if column.name in rows:
            raise MalformedError(f"column {column.name[:40]!r} appears twice")
        if len(rows) == MAX_COLUMNS:
            raise MalformedError(f"there are more than {MAX_COLUMNS} columns")
        rows[column.name] = read_array(column.values)
    if len({len(values) for values in rows.values()}) > 1:
        raise MalformedError("the columns differ in length")
    return rows
