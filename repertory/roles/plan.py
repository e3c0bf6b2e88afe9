"""The plan: all that a worker needs in order to build its role."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repertory.config.origin import row_origin
from repertory.config.schema import Config
from repertory.protos.spec import EnvSpec
from repertory.protos.transport import Access
from repertory.replay_server.memory import require_memory
from repertory.replay_server.shard import Shard
from repertory.store.checkpoints import ROLES


@dataclass(frozen=True)
class Plan:
    """The config with its algorithm chosen, and the environment's spaces."""

    config: Config
    spec: EnvSpec
    access: Access
    invocation: int
    run_id: str = ""

    @cached_property
    def row_origin(self) -> str:
        """What this run's rows mean. Only standalone shards, which outlive a run, are told."""
        is_needed = self.config.replay.addresses
        return row_origin(self.config, self.spec, self.run_id) if is_needed else ""

    def require_replay_memory(self, shards_on_machine: int, available_bytes: int) -> None:
        replay, row_bytes = self.config.replay, self.config.stored_row_bytes(self.spec)
        require_memory(replay.shard_capacity * shards_on_machine, row_bytes, available_bytes)

    def first_copy_index(self, actor: int) -> int:
        """Of this actor's environments. The evaluator's come first, and then its camera's."""
        return self.config.eval.envs + 1 + actor * self.config.actors.envs

    def new_shard(self, index: int, life: int = 0) -> Shard:
        replay = self.config.replay
        return Shard(replay.shard_capacity, replay.exponent, self.rng("shard", index, life))

    def rng(self, role: str, index: int = 0, life: int = 0) -> np.random.Generator:
        """A stream of its own for every worker, restart and resume."""
        key = (ROLES.index(role), index, life, self.invocation)
        return np.random.default_rng(np.random.SeedSequence(self.config.run.seed, spawn_key=key))
