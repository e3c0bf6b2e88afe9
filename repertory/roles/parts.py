"""The parts of the plan from which workers build their roles. Each holds what its role needs."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from repertory.actors.settings import EnvSettings
from repertory.config.plan import Part, Plan, Workload
from repertory.config.sections import ReplaySection
from repertory.protos.transport import Access
from repertory.replay_origin import row_origin
from repertory.replay_server.shard import Shard
from repertory.roles.messages import Conditions
from repertory.store.checkpoints import ROLES


@dataclass(frozen=True, kw_only=True)
class RolePlan(Part):
    """What every role gets."""

    access: Access
    # How often the run has been started.
    invocation: int

    def rng(self, role: str, index: int = 0, life: int = 0) -> np.random.Generator:
        """A stream of its own for every worker, restart and resume."""
        key = (ROLES.index(role), index, life, self.invocation)
        return np.random.default_rng(np.random.SeedSequence(self.run.seed, spawn_key=key))


@dataclass(frozen=True, kw_only=True)
class ShardPlan(RolePlan):
    replay: ReplaySection
    ports: range | None

    def new_shard(self, index: int, life: int = 0) -> Shard:
        replay = self.replay
        return Shard(replay.shard_capacity, replay.exponent, self.rng("shard", index, life))


@dataclass(frozen=True, kw_only=True)
class LearnerPlan(Workload, RolePlan):
    pass


@dataclass(frozen=True, kw_only=True)
class RolloutPlan(Workload, RolePlan):
    """The part of the plan that actors and the evaluator get."""

    env: EnvSettings
    run_id: str = ""
    # What the run's transitions mean. Only standalone shards, which outlive a run, are told.
    row_origin: str = ""
    budget_env_steps: int | None = None

    @property
    def conditions(self) -> Conditions:
        return Conditions(self.env.attributes, self.exploration)

    def first_copy_index(self, actor: int) -> int:
        """Of this actor's environments. The evaluator's come first, and then its camera's."""
        return self.eval.envs + 1 + actor * self.actors.envs


class Parts(NamedTuple):
    shard: ShardPlan
    learner: LearnerPlan
    rollout: RolloutPlan

    @classmethod
    def of(cls, plan: Plan, access: Access, invocation: int, run_id: str = "") -> Self:
        common = {"access": access, "invocation": invocation}
        origin = row_origin(plan, run_id) if plan.replay.addresses else ""
        return cls(
            ShardPlan.of(plan, **common, ports=plan.cluster.port_range),
            LearnerPlan.of(plan, **common),
            RolloutPlan.of(plan, **common, run_id=run_id, row_origin=origin),
        )
