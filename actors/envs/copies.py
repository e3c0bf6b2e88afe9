"""Builds a worker's copies of an environment, and checks that they are separate and alike."""

import math
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from repertory.actors import heartbeat
from repertory.actors.envs.attributes import Attributes
from repertory.actors.envs.closing import close_or_warn, closed_on_error
from repertory.actors.envs.factory import import_env_modules, make_env
from repertory.actors.envs.multi_agent import is_multi_agent, kind_of_game, known_agents
from repertory.actors.envs.seeding import seed_global_generators
from repertory.actors.envs.spaces import describe
from repertory.actors.envs.wrappers import layers, warn_of_wrappers
from repertory.actors.settings import EnvSettings
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError
from repertory.protos.wording import differences, require_same_spaces


class Purpose(NamedTuple):
    """Who the copies of an environment are for. Their factory is told."""

    worker_index: int = 0
    evaluation: bool = False
    first_copy_index: int = 0
    render_mode: str | None = None
    first_env_index: int = 0


# Who holds each open environment in this process, by its `id`.
_holders: "weakref.WeakValueDictionary[int, Copies]" = weakref.WeakValueDictionary()


class Copies:
    """`count` environments, or one `VectorEnv`: of that many, or as its factory chooses.

    After the first, no more are begun once `build_s` have passed.
    """

    def __init__(
        self,
        settings: EnvSettings,
        count: int,
        rng: np.random.Generator,
        purpose: Purpose,
        build_s: float = math.inf,
    ) -> None:
        self.envs: list[Any] = []
        self._settings = settings
        # A module may seed the generators as it is imported, and a constructor as it runs.
        import_env_modules(settings)
        seed_global_generators(rng)
        with closed_on_error(self):
            deadline = math.inf
            while len(self.envs) < count and time.monotonic() < deadline:
                heartbeat.beat()
                self._add(make_env(settings, count, **_context(purpose, len(self.envs), rng)))
                if isinstance(self.envs[0], VectorEnv):
                    break
                deadline = min(deadline, time.monotonic() + build_s)
            self.attributes = Attributes(self.envs)
            self.attributes.set(settings.attributes)
            self.observation_space, self.action_space, self.spec = self._describe()
            seed_global_generators(rng)
            warn_of_wrappers(self.envs[0])

    def close(self) -> None:
        for key in [key for key, holder in _holders.items() if holder is self]:
            del _holders[key]
        while self.envs:
            close_or_warn(self.envs.pop())

    def _add(self, env: Any) -> None:
        innermost = getattr(list(layers(env))[-1], "unwrapped", env)
        if id(innermost) in _holders:
            raise InputError(
                f"env.id: {self._settings.id} returned the same object twice, and each call must "
                "build a new environment. If only one can exist, set env.one_per_process=true"
            )
        _holders[id(innermost)] = self
        self.envs.append(env)

    def _describe(self) -> tuple[Any, Any, EnvSpec]:
        spaces = [list(_spaces(env)) for env in self.envs]
        first_agent, observation_space, action_space = spaces[0][0]
        is_batch = isinstance(self.envs[0], VectorEnv)
        spec = describe(observation_space, action_space, self._settings, is_batch)
        for agent, *own in spaces[0][1:]:
            for difference in differences(describe(own[0], own[1], self._settings), spec):
                raise InputError(
                    f"agents share one policy, so they need the same spaces. Those of {agent!r} "
                    f"differ from those of {first_agent!r}: {difference}. A wrapper in "
                    "env.wrappers can pad them, as SuperSuit's do"
                )
        for _, *own in (each[0] for each in spaces[1:]):
            require_same_spaces(describe(own[0], own[1], self._settings), spec, "its first copy")
        changes = {
            "is_multi_agent": is_multi_agent(self.envs[0]),
            "game": kind_of_game(self.envs[0]),
        }
        changes["has_tasks"] = bool(self._settings.task_key)
        return observation_space, action_space, spec.model_copy(update=changes)


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31 - 2**16))  # Some simulators take only 32-bit seeds.


def _context(purpose: Purpose, env_index: int, rng: np.random.Generator) -> dict[str, Any]:
    return {
        "worker_index": purpose.worker_index,
        "env_index": purpose.first_env_index + env_index,
        "copy_index": purpose.first_copy_index + env_index,
        "evaluation": purpose.evaluation,
        "seed": draw_seed(rng),
    } | ({"render_mode": purpose.render_mode} if purpose.render_mode else {})


def _spaces(env: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each agent, with its observation space and its action space."""
    if is_multi_agent(env):
        for agent in known_agents(env):
            yield agent, env.observation_space(agent), env.action_space(agent)
        return
    prefix = "single_" * isinstance(env, VectorEnv)
    names = f"{prefix}observation_space", f"{prefix}action_space"
    for name in names:
        if getattr(env, name, None) is None:
            raise InputError(f"the environment has no {name}. Set it in its constructor")
    yield None, getattr(env, names[0]), getattr(env, names[1])
