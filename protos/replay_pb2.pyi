from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Array(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Column(_message.Message):
    __slots__ = ("name", "values", "places")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: Array
    places: Array
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Union[Array, _Mapping]] = ..., places: _Optional[_Union[Array, _Mapping]] = ...) -> None: ...

class InsertRequest(_message.Message):
    __slots__ = ("writer", "sequence", "columns", "priorities", "origin", "frames")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    writer: str
    sequence: int
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    priorities: Array
    origin: str
    frames: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, writer: _Optional[str] = ..., sequence: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., priorities: _Optional[_Union[Array, _Mapping]] = ..., origin: _Optional[str] = ..., frames: _Optional[_Iterable[bytes]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ("rows", "recent_rows", "recent_share")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    RECENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    RECENT_SHARE_FIELD_NUMBER: _ClassVar[int]
    rows: int
    recent_rows: int
    recent_share: float
    def __init__(self, rows: _Optional[int] = ..., recent_rows: _Optional[int] = ..., recent_share: _Optional[float] = ...) -> None: ...

class SampleReply(_message.Message):
    __slots__ = ("columns", "numbers", "probabilities", "stats")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    numbers: Array
    probabilities: Array
    stats: ShardStats
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., numbers: _Optional[_Union[Array, _Mapping]] = ..., probabilities: _Optional[_Union[Array, _Mapping]] = ..., stats: _Optional[_Union[ShardStats, _Mapping]] = ...) -> None: ...

class UpdatePrioritiesRequest(_message.Message):
    __slots__ = ("incarnation", "numbers", "priorities", "max_priority")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    MAX_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    numbers: Array
    priorities: Array
    max_priority: float
    def __init__(self, incarnation: _Optional[int] = ..., numbers: _Optional[_Union[Array, _Mapping]] = ..., priorities: _Optional[_Union[Array, _Mapping]] = ..., max_priority: _Optional[float] = ...) -> None: ...

class ExportRequest(_message.Message):
    __slots__ = ("start", "max_rows")
    START_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    start: int
    max_rows: int
    def __init__(self, start: _Optional[int] = ..., max_rows: _Optional[int] = ...) -> None: ...

class ExportReply(_message.Message):
    __slots__ = ("columns", "priorities", "next_start")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_START_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    priorities: Array
    next_start: int
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., priorities: _Optional[_Union[Array, _Mapping]] = ..., next_start: _Optional[int] = ...) -> None: ...

class FollowRequest(_message.Message):
    __slots__ = ("incarnation", "start", "max_rows")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    start: int
    max_rows: int
    def __init__(self, incarnation: _Optional[int] = ..., start: _Optional[int] = ..., max_rows: _Optional[int] = ...) -> None: ...

class FollowReply(_message.Message):
    __slots__ = ("columns", "priorities", "first", "stats")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[Column]
    priorities: Array
    first: int
    stats: ShardStats
    def __init__(self, columns: _Optional[_Iterable[_Union[Column, _Mapping]]] = ..., priorities: _Optional[_Union[Array, _Mapping]] = ..., first: _Optional[int] = ..., stats: _Optional[_Union[ShardStats, _Mapping]] = ...) -> None: ...

class FramesRequest(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digests: _Optional[_Iterable[int]] = ...) -> None: ...

class FramesReply(_message.Message):
    __slots__ = ("frames",)
    class FramesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.ScalarMap[int, bytes]
    def __init__(self, frames: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShardStats(_message.Message):
    __slots__ = ("incarnation", "size", "capacity", "inserted", "mass", "prioritized", "size_bytes", "age_s", "stale_priorities", "alpha", "origin")
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    INSERTED_FIELD_NUMBER: _ClassVar[int]
    MASS_FIELD_NUMBER: _ClassVar[int]
    PRIORITIZED_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    STALE_PRIORITIES_FIELD_NUMBER: _ClassVar[int]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    incarnation: int
    size: int
    capacity: int
    inserted: int
    mass: float
    prioritized: bool
    size_bytes: int
    age_s: float
    stale_priorities: int
    alpha: float
    origin: str
    def __init__(self, incarnation: _Optional[int] = ..., size: _Optional[int] = ..., capacity: _Optional[int] = ..., inserted: _Optional[int] = ..., mass: _Optional[float] = ..., prioritized: bool = ..., size_bytes: _Optional[int] = ..., age_s: _Optional[float] = ..., stale_priorities: _Optional[int] = ..., alpha: _Optional[float] = ..., origin: _Optional[str] = ...) -> None: ...
