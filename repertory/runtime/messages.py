"""What the driver asks of its workers, and what they answer. One order is one short turn."""

import math
from dataclasses import dataclass, field

from actors.environments import Episode
from protos.data import Arrays

# Each shard that is in service, by index. None where shards are in the same process.
Addresses = dict[int, str] | None


@dataclass(frozen=True)
class RolloutOrder:
    max_env_steps: float
    run_env_steps: int
    noise_multiplier: float
    shards: Addresses = None
    duration_s: float = math.inf


@dataclass
class RolloutReport:
    env_steps: int = 0
    elapsed_s: float = 0.0
    waited_s: float = 0.0
    episodes: list[Episode] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    noise_scale: float = 0.0
    # How many updates lie behind the weights that it acted on. None while it acts at random.
    policy_updates: int | None = None
    lost_rows: int = 0
    latencies: list[tuple[str, float]] = field(default_factory=list)
    # The traceback that cut the turn short. The steps before it still count.
    error: str | None = None


@dataclass(frozen=True)
class LearningOrder:
    max_updates: float
    snapshot: bool = False
    shards: Addresses = None
    duration_s: float = math.inf


@dataclass(frozen=True)
class LearningReport:
    updates: int
    elapsed_s: float
    waited_s: float
    device: str
    metrics: dict[str, float]
    gpu: dict[str, float]
    weights: Arrays | None
    snapshot: Arrays | None
    latencies: list[tuple[str, float]]
    # Where batches come from, and why. Only in the first report after the choice.
    source_choice: str = ""
    update_method: str = ""
