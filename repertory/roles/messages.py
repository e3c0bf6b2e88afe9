"""The messages between the driver and its workers. An order asks for one short turn of work."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from repertory.actors.envs.episodes import NO_EPISODES, Episodes
from repertory.actors.settings import ExplorationSettings
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.data import Arrays

# How long a role that leaves waits for the shards to take its last transitions or priorities.
LEAVE_WAIT_S = 8.0
# How often a call that outlasts any turn shows that it is getting on.
HEARTBEAT_EVERY_S = 1.5

# Each shard that is in service, by index. None where shards are in the same process.
Addresses = dict[int, str] | None


class Identity(NamedTuple):
    """Where a worker's process is."""

    host: str
    pid: int
    available_bytes: int
    ip: str = ""
    node: str = ""
    cores: int = 1


class Answer(NamedTuple):
    """The result of a call. An exception travels as text, since a user's own class may not
    unpickle in the driver."""

    value: Any = None
    warnings: tuple[str, ...] = ()
    error: str | None = None
    # Set where a retry cannot help.
    fatal: Literal["input", "diverged"] | None = None
    core_wait_s: float = 0.0
    # The name of a signal that has asked the process to end. It goes on until it is killed.
    signal: str | None = None


class Conditions(NamedTuple):
    """An actor's settings that can change while the run is live."""

    attributes: dict[str, Any]
    exploration: ExplorationSettings


@dataclass(frozen=True)
class RolloutOrder:
    """One turn of an actor. With no env steps, it only sends the transitions that it holds."""

    max_env_steps: float
    run_env_steps: int
    # The discount that the learner has reached, for the returns that Q is compared with.
    gamma: float
    shards: Addresses = None
    duration_s: float = math.inf
    # None leaves them as they are.
    conditions: Conditions | None = None


@dataclass
class RolloutReport:
    """What an actor did in one turn."""

    env_steps: int = 0
    rows: int = 0
    elapsed_s: float = 0.0
    waited_s: float = 0.0
    # Of the rest of its time, the share in which it wanted a core, and not a simulator's answer.
    busy_share: float = 1.0
    episodes: Episodes = NO_EPISODES
    # Over their steps: the sum of the discounted returns that followed, and how many those are.
    realized: tuple[float, float] = (0.0, 0.0)
    # Whether an environment has got past the end of an episode, in this actor's life.
    has_passed_a_reset: bool = False
    faults: list[str] = field(default_factory=list)
    noise_scale: float = 0.0
    # How many updates lie behind the weights that it acted on. None while it acts at random.
    policy_updates: int | None = None
    # Transitions that no shard has confirmed yet, and those that were given up.
    unstored_rows: int = 0
    lost_rows: int = 0
    # The last error of each shard that does not answer this worker, by address.
    unreachable: dict[str, str] = field(default_factory=dict)
    latencies: list[tuple[str, float]] = field(default_factory=list)
    # The traceback that cut the turn short. The steps before it still count.
    error: str | None = None


class LastRows(NamedTuple):
    """How many transitions an actor made as it left, and how many of all that it made did not reach
    the replay buffer."""

    made: int
    lost: int


@dataclass(frozen=True)
class LearningOrder:
    """One turn of the learner. A snapshot is its whole state, as a checkpoint holds it."""

    max_updates: float
    snapshot: bool = False
    shards: Addresses = None
    duration_s: float = math.inf
    # The share of the run that is still to come, as far as its limits tell.
    share_left: float = 1.0
    # The steps that it is worth looking ahead, once episodes have ended.
    horizon_limit: float | None = None
    # Where the warm-up has been cut short, the transitions that it then takes.
    warmup_rows: int | None = None
    # Its settings as they are by now. None leaves them as they were.
    algo: AlgorithmSettings | None = None
    # Those of the whole run, once it is past any offline updates.
    env_steps: int | None = None
    # The mean discounted return from the actors' recent steps, once episodes have ended.
    realized_q: float | None = None


@dataclass(frozen=True)
class LearningReport:
    """What the learner did in one turn."""

    updates: int
    elapsed_s: float
    waited_s: float
    device: str
    metrics: dict[str, float]
    gpu: dict[str, float]
    weights: Arrays | None
    snapshot: Arrays | None
    latencies: list[tuple[str, float]]
    # As in `RolloutReport`.
    unreachable: dict[str, str] = field(default_factory=dict)
    # Where batches come from, and why. Only in the first report after the choice.
    source_choice: str = ""
    update_method: str = ""
