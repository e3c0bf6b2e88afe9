"""All that a worker needs in order to build its role."""

from dataclasses import dataclass

import numpy as np

from protos.errors import InputError
from protos.spec import EnvSpec
from protos.transport import Access
from repertory.config.schema import Config
from repertory.store.checkpoints import ROLES


@dataclass(frozen=True)
class Plan:
    config: Config
    spec: EnvSpec
    access: Access
    invocation: int

    def rng(self, role: str, index: int = 0, life: int = 0) -> np.random.Generator:
        """A stream of its own for every worker, restart and resume."""
        key = (ROLES.index(role), index, life, self.invocation)
        return np.random.default_rng(np.random.SeedSequence(self.config.run.seed, spawn_key=key))


def require_same_spaces(found: EnvSpec, expected: EnvSpec, owner: str) -> None:
    for part in EnvSpec.model_fields:
        if getattr(found, part) != getattr(expected, part):
            raise InputError(
                f"the environment's spaces differ from those of {owner}: it has "
                f"{getattr(found, part)!r}, not {getattr(expected, part)!r}"
            )
