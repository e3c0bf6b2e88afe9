"""The plan of a run: every setting, resolved once and frozen."""

from dataclasses import dataclass, fields
from typing import Any, Self

from repertory.actors.settings import REMOTE, EnvSettings, ExplorationSettings, SelfPlaySettings
from repertory.config import sections
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.sizes import frame_sharing, row_schema
from repertory.protos.rows import stride_of
from repertory.protos.spec import EnvSpec
from repertory.replay_server.storage import stored_row_bytes
from repertory.store.changes import Change


@dataclass(frozen=True, kw_only=True)
class Part:
    """Some of a plan's settings."""

    run: sections.RunSection

    @classmethod
    def of(cls, whole: Any, **more: Any) -> Self:
        """Takes each of its fields from `more`, or else from the larger part `whole`."""
        names = (field.name for field in fields(cls) if field.name not in more)
        return cls(**{name: getattr(whole, name) for name in names}, **more)


@dataclass(frozen=True, kw_only=True)
class Workers(Part):
    """The workers of a run."""

    actors: sections.ActorsSection
    learner: sections.LearnerSection
    eval: sections.EvalSection
    offline: sections.OfflineSection
    # Whether only outside actors have environments, if any has.
    is_remote: bool

    @property
    def awaits_outside_actors(self) -> bool:
        return self.is_remote and (self.run.has_live_limit or not self.offline.datasets)

    @property
    def first_actors(self) -> int:
        """How many of its own the run starts with."""
        return 0 if self.is_remote else self.actors.first_count


@dataclass(frozen=True, kw_only=True)
class Setup(Workers):
    """What a run needs in order to start the worker that looks at the task. The plan that follows
    agrees with it, but for its budget, its actors, and who sees privileged observations."""

    env: EnvSettings
    replay: sections.ShardsSection
    checkpoint: sections.CheckpointSection
    cluster: sections.ClusterSection
    metrics: sections.MetricsSection
    # `auto` until the actions have picked one.
    algorithm_name: str
    is_paced: bool
    # Whatever may name the user's own code.
    references: tuple[str, ...]

    @staticmethod
    def facts(built: dict[str, Any]) -> dict[str, Any]:
        """The fields that follow from the sections."""
        algo, env = built["algo"], built["env"]
        networks = (getattr(algo, key, None) for key in ("name", "policy", "critic"))
        opponents = (name for name in built["eval"].opponents if ":" in name)
        return {
            "algorithm_name": algo.name,
            "is_paced": built["pacing"].samples_per_insert is not None,
            "is_remote": env.id == REMOTE,
            "references": (*env.references, *filter(None, networks), *opponents),
        }


@dataclass(frozen=True, kw_only=True)
class Workload(Workers):
    """How the task is learned."""

    spec: EnvSpec
    # Of the environment, in one actor.
    copies: int
    algo: AlgorithmSettings
    exploration: ExplorationSettings
    selfplay: SelfPlaySettings
    replay: sections.ReplaySection

    @property
    def rows_per_env_step(self) -> float:
        """On average, once the transitions that wait for an episode's end have come."""
        if self.algo.has_memory:
            return 1 / stride_of(self.algo.sequence_length)
        return 1 + (self.replay.hindsight or 0)

    @property
    def stored_row_bytes(self) -> int:
        return transition_bytes(self.spec, self.algo, self.replay.prioritized)

    @property
    def datasets(self) -> tuple[str, ...]:
        """Of logged data, as demonstrations or to learn from offline."""
        return self.offline.datasets or self.replay.demos

    @property
    def demo_batch_rows(self) -> int:
        """How many of a live batch's transitions are logged ones."""
        size, replay = self.algo.batch_size, self.replay
        return min(max(round(size * replay.demo_share), 1), size - 1) if self.datasets else 0


@dataclass(frozen=True, kw_only=True)
class Plan(Workload, Setup):
    """Every setting of a run, and what the run has to say of them."""

    replay: sections.ReplaySection
    pacing: sections.PacingSection
    # Whether actors may step fewer environments than `actors.envs`, if those are slow.
    may_have_fewer_envs: bool
    # Whether the warm-up may end before `replay.warmup_rows`, if the time limit calls for that.
    may_cut_warmup: bool
    # The content of `config.yaml`.
    text: str
    # For the start of the run: what was fitted and from what, and what has no effect.
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    changes: dict[str, Change]

    @property
    def budget_env_steps(self) -> int | None:
        return self.run.env_steps

    @property
    def changes_returns(self) -> bool:
        return any(change.shapes_returns for change in self.changes.values())


def transition_bytes(spec: EnvSpec, algo: AlgorithmSettings, prioritized: bool) -> int:
    """An estimate of what one transition, or one sequence, takes in a shard."""
    return stored_row_bytes(row_schema(spec, algo).blank(0), frame_sharing(spec, algo), prioritized)
