from repertory.protos import replay_pb2 as _replay_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ("protocol",)
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    def __init__(self, protocol: _Optional[int] = ...) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("env",)
    ENV_FIELD_NUMBER: _ClassVar[int]
    env: str
    def __init__(self, env: _Optional[str] = ...) -> None: ...

class JoinRequest(_message.Message):
    __slots__ = ("protocol", "id", "host", "pid", "evaluates", "task")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    EVALUATES_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    id: str
    host: str
    pid: int
    evaluates: bool
    task: str
    def __init__(self, protocol: _Optional[int] = ..., id: _Optional[str] = ..., host: _Optional[str] = ..., pid: _Optional[int] = ..., evaluates: bool = ..., task: _Optional[str] = ...) -> None: ...

class JoinReply(_message.Message):
    __slots__ = ("terms", "invocation", "index", "life", "ended", "live")
    TERMS_FIELD_NUMBER: _ClassVar[int]
    INVOCATION_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LIFE_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    terms: Terms
    invocation: int
    index: int
    life: int
    ended: bool
    live: LiveSettings
    def __init__(self, terms: _Optional[_Union[Terms, _Mapping]] = ..., invocation: _Optional[int] = ..., index: _Optional[int] = ..., life: _Optional[int] = ..., ended: bool = ..., live: _Optional[_Union[LiveSettings, _Mapping]] = ...) -> None: ...

class LiveSettings(_message.Message):
    __slots__ = ("tag", "config")
    TAG_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    tag: int
    config: str
    def __init__(self, tag: _Optional[int] = ..., config: _Optional[str] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("run_id", "config", "spec")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    config: str
    spec: str
    def __init__(self, run_id: _Optional[str] = ..., config: _Optional[str] = ..., spec: _Optional[str] = ...) -> None: ...

class EpisodeReport(_message.Message):
    __slots__ = ("total_reward", "length", "success", "info", "terminated", "texts")
    class InfoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class TextsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOTAL_REWARD_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    SUCCESS_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    TERMINATED_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    total_reward: float
    length: int
    success: float
    info: _containers.ScalarMap[str, float]
    terminated: bool
    texts: _containers.ScalarMap[str, str]
    def __init__(self, total_reward: _Optional[float] = ..., length: _Optional[int] = ..., success: _Optional[float] = ..., info: _Optional[_Mapping[str, float]] = ..., terminated: bool = ..., texts: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("sequence", "columns", "env_steps", "elapsed_s", "episodes", "faults", "noise_scale", "policy_updates", "realized_sum", "realized_steps")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ENV_STEPS_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    NOISE_SCALE_FIELD_NUMBER: _ClassVar[int]
    POLICY_UPDATES_FIELD_NUMBER: _ClassVar[int]
    REALIZED_SUM_FIELD_NUMBER: _ClassVar[int]
    REALIZED_STEPS_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    columns: _containers.RepeatedCompositeFieldContainer[_replay_pb2.Column]
    env_steps: int
    elapsed_s: float
    episodes: _containers.RepeatedCompositeFieldContainer[EpisodeReport]
    faults: _containers.RepeatedScalarFieldContainer[str]
    noise_scale: float
    policy_updates: int
    realized_sum: float
    realized_steps: float
    def __init__(self, sequence: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[_replay_pb2.Column, _Mapping]]] = ..., env_steps: _Optional[int] = ..., elapsed_s: _Optional[float] = ..., episodes: _Optional[_Iterable[_Union[EpisodeReport, _Mapping]]] = ..., faults: _Optional[_Iterable[str]] = ..., noise_scale: _Optional[float] = ..., policy_updates: _Optional[int] = ..., realized_sum: _Optional[float] = ..., realized_steps: _Optional[float] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("tag", "episodes", "capped_episodes", "saturation")
    TAG_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    CAPPED_EPISODES_FIELD_NUMBER: _ClassVar[int]
    SATURATION_FIELD_NUMBER: _ClassVar[int]
    tag: int
    episodes: _containers.RepeatedCompositeFieldContainer[EpisodeReport]
    capped_episodes: int
    saturation: float
    def __init__(self, tag: _Optional[int] = ..., episodes: _Optional[_Iterable[_Union[EpisodeReport, _Mapping]]] = ..., capped_episodes: _Optional[int] = ..., saturation: _Optional[float] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("id", "batches", "score", "tag", "queued_rows", "queued_s", "lost_rows", "is_paused", "leaves", "turn_s", "last_env_steps", "live_tag")
    ID_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    QUEUED_ROWS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_S_FIELD_NUMBER: _ClassVar[int]
    LOST_ROWS_FIELD_NUMBER: _ClassVar[int]
    IS_PAUSED_FIELD_NUMBER: _ClassVar[int]
    LEAVES_FIELD_NUMBER: _ClassVar[int]
    TURN_S_FIELD_NUMBER: _ClassVar[int]
    LAST_ENV_STEPS_FIELD_NUMBER: _ClassVar[int]
    LIVE_TAG_FIELD_NUMBER: _ClassVar[int]
    id: str
    batches: _containers.RepeatedCompositeFieldContainer[Batch]
    score: Score
    tag: int
    queued_rows: int
    queued_s: float
    lost_rows: int
    is_paused: bool
    leaves: bool
    turn_s: float
    last_env_steps: int
    live_tag: int
    def __init__(self, id: _Optional[str] = ..., batches: _Optional[_Iterable[_Union[Batch, _Mapping]]] = ..., score: _Optional[_Union[Score, _Mapping]] = ..., tag: _Optional[int] = ..., queued_rows: _Optional[int] = ..., queued_s: _Optional[float] = ..., lost_rows: _Optional[int] = ..., is_paused: bool = ..., leaves: bool = ..., turn_s: _Optional[float] = ..., last_env_steps: _Optional[int] = ..., live_tag: _Optional[int] = ...) -> None: ...

class PublishedWeights(_message.Message):
    __slots__ = ("tag", "updates", "safetensors")
    TAG_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    SAFETENSORS_FIELD_NUMBER: _ClassVar[int]
    tag: int
    updates: int
    safetensors: bytes
    def __init__(self, tag: _Optional[int] = ..., updates: _Optional[int] = ..., safetensors: _Optional[bytes] = ...) -> None: ...

class ExchangeReply(_message.Message):
    __slots__ = ("sequence", "allowance", "weights", "run_env_steps", "gamma", "pause_s", "ended", "spare_env_steps", "live")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    RUN_ENV_STEPS_FIELD_NUMBER: _ClassVar[int]
    GAMMA_FIELD_NUMBER: _ClassVar[int]
    PAUSE_S_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    SPARE_ENV_STEPS_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    allowance: int
    weights: PublishedWeights
    run_env_steps: int
    gamma: float
    pause_s: float
    ended: bool
    spare_env_steps: float
    live: LiveSettings
    def __init__(self, sequence: _Optional[int] = ..., allowance: _Optional[int] = ..., weights: _Optional[_Union[PublishedWeights, _Mapping]] = ..., run_env_steps: _Optional[int] = ..., gamma: _Optional[float] = ..., pause_s: _Optional[float] = ..., ended: bool = ..., spare_env_steps: _Optional[float] = ..., live: _Optional[_Union[LiveSettings, _Mapping]] = ...) -> None: ...
