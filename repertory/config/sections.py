"""The sections of the config. Those that one role owns are defined with that role."""

import ipaddress
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from repertory.actors.settings import (
    EnvSettings,
    EvalSettings,
    ExplorationSettings,
    SelfPlaySettings,
)
from repertory.control.limits import MAX_ACTORS, MAX_COPIES
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.support.settings import (
    AsKeyword,
    AsList,
    AsNumber,
    Count,
    Fixed,
    IdleWhen,
    Natural,
    NonNegative,
    Positive,
    Rate,
    Real,
    Section,
    Share,
    Trait,
)
from repertory.replay_server.settings import Name, ReplaySettings, ShardSettings

DEFAULT_ENV_STEPS = 1_000_000

Text = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: value.__fspath__() if hasattr(value, "__fspath__") else value),
]
ActorCount = Annotated[int, Field(ge=1, le=MAX_ACTORS), AsNumber]

ThreadCount = Annotated[int, Field(ge=1, le=256), AsNumber]
Port = Annotated[int, Field(ge=1, le=65_535), AsNumber]

ChoseTheRest = Fixed("its networks and its other settings were chosen by it")


class RunSection(Section):
    dir: Annotated[Text | None, Trait.ONE_INVOCATION] = None
    """The directory in which the run is kept. Unset: a new folder under `runs/`."""
    seed: Natural = 0
    """The seed of every environment, network and sampler."""
    env_steps: Annotated[Count | None, Trait.LIVE] = None
    """Finish at this many env steps, counted across resumes. With no limit of any kind, a run
    finishes at 1,000,000, or later with many copies."""
    time_limit_s: Annotated[Positive | None, Trait.ONE_INVOCATION, Trait.LIVE] = None
    """Finish this many seconds after this invocation's first env step."""
    time_limit_spans_resumes: Annotated[bool, Trait.ONE_INVOCATION] = False
    """Count the time of earlier invocations towards `time_limit_s`."""
    stop_return: Annotated[Real | None, Trait.LIVE] = None
    """Finish when a policy's mean return reaches this in two evaluations."""
    stop_success: Annotated[Rate | None, Trait.LIVE] = None
    """Finish when a policy's success rate, from 0 to 1, reaches this in two evaluations."""
    resume: Annotated[bool, Trait.ONE_INVOCATION] = False
    """Continue the run in `dir`, or start it if there is none."""
    init_from: Text | None = None
    """Start from the networks of the run in this directory."""
    inline: bool = False
    """Run the actors, replay buffer, learner and evaluator in this process, in a fixed order and
    without Ray."""
    defaults: Annotated[Literal["fitted", "sample-efficient", "plain"], AsKeyword, ChoseTheRest] = (
        "fitted"
    )
    """Where hyperparameters and other settings that are not given come from. `fitted` suits them to
    the task and the machine, for the best policy in the least time, and `sample-efficient` for that
    in the fewest env steps. `plain` takes the values listed here."""

    @property
    def env_step_budget(self) -> int | None:
        return self.env_steps if self.limits else DEFAULT_ENV_STEPS

    @property
    def has_live_limit(self) -> bool:
        """Whether a run that starts offline is to go live."""
        return bool(self.env_steps or self.time_limit_s)

    @property
    def limits(self) -> list[str]:
        """The settings that can finish the run, of those that are set."""
        names = "env_steps", "time_limit_s", "stop_return", "stop_success"
        return [name for name in names if getattr(self, name) is not None]


class Reservation(Section):
    cpus: NonNegative = 0
    """CPUs that each process of this role reserves on a cluster."""
    gpus: NonNegative = 0
    """GPUs that each process of this role reserves on a cluster."""
    memory_gb: NonNegative = 0
    """Memory, in GB, that each process of this role reserves on a cluster."""
    labels: dict[str, str] = Field(default_factory=dict)
    """Run only on nodes with these Ray labels, as a mapping or `key=value,key=value`."""

    @field_validator("labels", mode="before")
    @classmethod
    def _from_pairs(cls, value: Any) -> Any:
        if isinstance(value, str) and all("=" in pair for pair in value.split(",")):
            return dict(pair.split("=", 1) for pair in value.split(","))
        return value


class ActorsSection(Reservation):
    count: Annotated[
        ActorCount | Literal["auto"],
        AsKeyword,
        IdleWhen("env.id is remote", lambda plan: plan.is_remote),
        Trait.LIVE,
    ] = "auto"
    """The number of actors (rollout workers). `auto` adds them while the learner waits for data.
    It needs Ray and pacing, and without them there are 2."""
    min_count: ActorCount = 1
    """The fewest actors, when `count` is `auto`."""
    max_count: Annotated[ActorCount | None, Trait.LIVE] = None
    """The most actors, when `count` is `auto`. Unset: as many as the cores and the memory of the
    machine, or the free CPUs of the cluster, allow."""
    envs: Annotated[Count, Field(le=MAX_COPIES)] = 8
    """The number of environments that each actor steps, or the copies in a batched simulator that
    is named by its id. A factory's batch brings its own number. Unless it is given, `auto` actors
    get up to 32, and fewer if they are slow."""
    step_timeout_s: Positive = 60
    """The time limit for one step or reset of one environment, or for one update. A worker that
    exceeds it is replaced."""
    absence_timeout_s: Annotated[Positive, Trait.INCIDENTAL] = 86_400
    """How long a run with only outside actors waits for an env step before it fails."""
    cpus: NonNegative = 1
    """CPUs that each actor reserves on a cluster."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.max_count and self.min_count > self.max_count:
            raise ValueError("actors.min_count is above actors.max_count")
        return self

    @property
    def first_count(self) -> int:
        return self.min_count if self.count == "auto" else self.count


class LearnerSection(Reservation):
    device: Annotated[Literal["auto", "cpu", "cuda"], AsKeyword] = "auto"
    """Where the learner runs. `auto` takes a GPU if any node has one."""
    threads: Annotated[ThreadCount | Literal["auto"], AsKeyword, Trait.INCIDENTAL] = "auto"
    """The most threads of a learner on a CPU. With `auto`, compiled kernels take up to 8 idle
    cores. Torch's own operations then get `cpus` on a cluster, the cores that other roles leave
    free on an embedded Ray, and 1 inline."""
    graphs: bool = True
    """Run updates from a recording, which is faster: a CUDA graph, or its counterpart on the CPU.
    It also applies to the policies of the actors and the evaluator."""
    resident: Annotated[Literal["auto"] | bool, AsKeyword] = "auto"
    """Sample batches from a copy of the replay buffer on the learner's device, and not from the
    shards: `true`, `false`, or `auto` for wherever the copy fits."""
    bf16: bool = False
    """Run wide layers and convolutions in bfloat16. It pays for large networks on a GPU."""
    fuse: bool = False
    """On a GPU, fuse an update's small operations into compiled kernels. Try `repertory gpu`
    first."""
    publish_every_s: Annotated[Positive, Field(le=5), Trait.LIVE] = 0.15
    """Seconds between broadcasts of the policy's weights to the actors. They are more frequent in
    a run's first 25 s."""
    cpus: NonNegative = 1
    """CPUs that the learner reserves on a cluster."""
    gpus: Positive = 1
    """GPUs that the learner reserves when it runs on one. Below 1, runs can share a GPU."""


class ShardsSection(Reservation, ShardSettings):
    """The part of the `replay` section that is never fitted to a task."""


class ReplaySection(ShardsSection, ReplaySettings):
    pass


class OfflineSection(Section):
    datasets: Annotated[tuple[Name, ...], AsList] = ()
    """Minari data sets to learn from before any env step: their ids, or their folders. With
    `run.env_steps` or `run.time_limit_s` the run then goes live, and keeps them in its batches."""
    updates: Count | None = None
    """The number of updates on the data sets alone, counted across resumes."""
    held_out: Annotated[
        Share,
        Field(le=0.5),
        IdleWhen("offline.datasets is empty", lambda plan: not plan.offline.datasets),
    ] = 0
    """The share of the episodes that is not learned from, on which errors are reported. Unset: 0.05
    where there is no environment to evaluate on."""

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if self.datasets and not self.updates:
            raise ValueError("--dataset needs --updates, such as 100000: how long to learn from it")
        if self.updates and not self.datasets:
            raise ValueError("--updates needs --dataset. A live run ends by --env-steps")
        return self


class EvalSection(Reservation, EvalSettings):
    pass


class PacingSection(Section):
    samples_per_insert: Annotated[
        (Annotated[tuple[Positive, ...], Field(min_length=1, max_length=2), AsList] | None),
        Trait.LIVE,
    ] = (16, 256)
    """The replay ratio, as transitions sampled per transition collected: a number, or a range
    `low,high`. Actors pause below it and the learner above. `null` lets both run free."""

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.samples_per_insert and self.samples_per_insert[0] > self.samples_per_insert[-1]:
            raise ValueError("pacing.samples_per_insert goes from low to high")
        return self


class ClusterSection(Section):
    address: Annotated[Text | None, Trait.ONE_INVOCATION] = None
    """The Ray cluster to join, or `auto`. Unset: `RAY_ADDRESS`, or else an embedded Ray."""
    host: Text | None = None
    """The address that the control service listens on, and on a cluster the shards too. Unset:
    loopback for an embedded or inline run, and each node's own address on a cluster."""
    ports: tuple[Port, Port] | None = None
    """The ports that the control service and the shards may take, one each, as in `20000-20099`.
    Unset: any free ones."""
    files: Annotated[tuple[Text, ...], AsList] = ()
    """Files and folders in the current directory that workers need, beyond imported modules."""
    placement_timeout_s: Positive = 90
    """How long to wait at the start for a node that fits each role, and one actor."""
    replacement_timeout_s: Positive = 1800
    """How long to wait for a node that fits a role, after a node is lost."""
    startup_timeout_s: Positive = 300
    """How long a worker may take to build one environment, or its networks."""
    ping_timeout_s: Positive = 10
    """A shard or idle worker that is silent for this many seconds is replaced."""
    stall_timeout_s: Positive = 120
    """How long actors or the learner may be unable to reach the replay buffer before the run
    fails."""
    max_failures: Count = 5
    """The run fails when one worker fails this many times in a row. Lost nodes do not count."""
    tls: Annotated[Literal["auto"] | bool, AsKeyword] = "auto"
    """Use TLS for the replay shards and the control service: `true`, `false`, or `auto` for
    wherever they listen beyond loopback. The certificate is made from the token, so callers need
    nothing else."""
    tls_certificate: Annotated[Text | None, Trait.PATH] = None
    """A PEM certificate of your own, for the name `repertory`. TLS is then on everywhere."""
    tls_key: Annotated[Text | None, Trait.PATH] = None
    """The private key of `tls_certificate`."""

    @field_validator("host")
    @classmethod
    def _is_only_a_host(cls, value: str | None) -> str | None:
        if value is None or re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", value):
            return value
        try:
            return str(ipaddress.IPv6Address(value.removeprefix("[").removesuffix("]")))
        except ValueError:
            raise ValueError(
                "expected an IP address or a host name, without a port: see cluster.ports"
            ) from None

    @field_validator("ports", mode="before")
    @classmethod
    def _as_first_and_last(cls, value: Any) -> Any:
        if value is None:
            return None
        ends = re.split(r"[-\u2013,]", value.strip("[]() ")) if isinstance(value, str) else value
        ends = ends if isinstance(ends, list | tuple) else [ends]
        if len(ends) not in (1, 2) or not all(re.fullmatch(r"[\d_ ]+", str(end)) for end in ends):
            raise ValueError("expected one port, or the first and last as in 20000-20099")
        return ends[0], ends[-1]

    @field_validator("ports")
    @classmethod
    def _rises(cls, value: tuple[int, int] | None) -> tuple[int, int] | None:
        if value and value[0] > value[1]:
            raise ValueError("the range goes from low to high")
        return value

    @property
    def port_range(self) -> range | None:
        return range(self.ports[0], self.ports[1] + 1) if self.ports else None

    @model_validator(mode="after")
    def _has_both_halves(self) -> Self:
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise ValueError("cluster.tls_certificate and cluster.tls_key go together")
        if self.tls is False and self.tls_certificate:
            raise ValueError("cluster.tls is false, so it cannot have a cluster.tls_certificate")
        return self


class MetricsSection(Section):
    port: Annotated[Annotated[Natural, Field(le=65_535)] | None, Trait.ONE_INVOCATION] = None
    """The Prometheus endpoint's port. Unset: the first free one from 9464 to 9495, or else any."""
    host: Text | None = None
    """The address that the Prometheus endpoint listens on. Unset: loopback. It speaks plain HTTP,
    and asks for no token."""
    trackers: Annotated[tuple[Annotated[Literal["wandb", "mlflow"], AsKeyword], ...], AsList] = ()
    """Experiment trackers that also receive the run's metrics: any of `wandb` and `mlflow`. Their
    own environment variables set them up."""


class CheckpointSection(Section):
    every_s: Annotated[Positive, Trait.LIVE] = 30
    """Seconds between checkpoints of the learner."""
    replay_every_s: Annotated[Positive, Trait.LIVE] = 300
    """Seconds between saves of the replay buffer."""
    keep: Annotated[Count, Field(ge=2)] = 3
    """The number of checkpoints to keep."""
    policies: Annotated[Count, Field(ge=2, le=200)] = 24
    """The number of earlier policies to keep for `eval --at`, spread over the whole run."""
    mirror: Annotated[Text | None, Trait.PATH] = None
    """An fsspec URI or a path that receives a copy of the run directory."""


class UnchosenAlgorithm(Section):
    """Holds `algo` settings until the action space has picked the algorithm."""

    model_config = ConfigDict(extra="allow")
    name: Literal["auto"] = "auto"


SECTIONS: dict[str, type[Section]] = {
    "run": RunSection,
    "env": EnvSettings,
    "algo": AlgorithmSettings,
    "exploration": ExplorationSettings,
    "actors": ActorsSection,
    "replay": ReplaySection,
    "offline": OfflineSection,
    "selfplay": SelfPlaySettings,
    "learner": LearnerSection,
    "pacing": PacingSection,
    "eval": EvalSection,
    "checkpoint": CheckpointSection,
    "cluster": ClusterSection,
    "metrics": MetricsSection,
}
