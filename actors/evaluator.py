"""Scores a policy without noise."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from repertory.actors.envs.copies import Purpose
from repertory.actors.envs.environments import Environments, Expected
from repertory.actors.envs.episodes import Episodes, TaskReport
from repertory.actors.envs.factory import context_names
from repertory.actors.on_device import DeviceRollout
from repertory.actors.policy_state import Policy, PolicyState
from repertory.actors.settings import EnvSettings, EvalSettings, Training

AT_A_BOUND = 0.99


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one evaluation."""

    returns: tuple[float, ...]
    env_steps: int
    capped_episodes: int
    # One more episode, as an MP4 file.
    video: bytes | None = field(default=None, repr=False)
    # None if no episode's last `info` has `is_success` or `success`.
    success_rate: float | None = None
    # The mean of each of `env.info_keys`.
    info: dict[str, float] = field(default_factory=dict, hash=False)
    # The share of the policy's continuous actions that were at a bound.
    saturation: float = 0.0

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))


class Evaluator:
    """Scores policies on newly seeded episodes of every environment that training has.

    A `VectorEnv`'s copies may differ, and so may those of a factory that names `worker_index` or
    `env_index`. Each of them then plays as many episodes as the others, and at least one. They
    take turns in groups, with no more than `settings.envs` of them open.
    """

    def __init__(
        self,
        env: EnvSettings,
        settings: EvalSettings,
        training: Training,
        rng: np.random.Generator,
        expected: Expected | None,
    ) -> None:
        self._env, self._settings, self._rng, self._expected = env, settings, rng, expected
        named = context_names(env)
        self._by_actor, self._by_env = "worker_index" in named, "env_index" in named
        self._envs_each = training.envs_each
        most = 1 if env.one_per_process else settings.envs
        if self._by_env:
            self._size = max(size for size in range(1, most + 1) if not self._envs_each % size)
        else:
            sharers = training.actors if self._by_actor else 1
            self._size = max(1, min(most, settings.episodes) // sharers)
        self._places = most // self._size
        self._open: dict[int, tuple[Purpose, Environments]] = {}
        self.faults: list[str] = []
        if self._group(0, 0, 0).batch:
            self._by_env = False  # An actor builds only one, whatever its `actors.envs`.

    def evaluation(self, policy: Policy, actors: int) -> Iterator[Evaluation | None]:
        """Yields None after each step of the environments, and at last the result."""
        firsts = range(0, self._envs_each, self._size) if self._by_env else range(1)
        groups = list(itertools.product(range(actors if self._by_actor else 1), firsts))
        tally = _Tally()
        for number, (actor, first) in enumerate(groups):
            envs, episodes = self._group(number, actor, first), self._settings.episodes
            if self._by_actor or self._by_env or envs.has_own_count:
                episodes = math.ceil(episodes / len(groups) / envs.copies) * envs.copies
            for _ in _play(envs, policy, episodes, tally):
                self.faults += envs.faults
                envs.faults.clear()
                yield None
        yield tally.result()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()

    def _group(self, number: int, actor: int, first_env: int) -> Environments:
        place = number % self._places
        purpose = Purpose(actor, True, place * self._size, first_env_index=first_env)
        if place in self._open and self._open[place][0] != purpose:
            self._open.pop(place)[1].close()
        if place not in self._open:
            cap = self._settings.max_episode_steps
            envs = Environments(self._env, self._size, self._rng, purpose, self._expected, cap)
            self._open[place] = purpose, envs
        return self._open[place][1]


@dataclass
class _Tally:
    episodes: list[Episodes] = field(default_factory=list)
    # Elements of continuous actions, and those of them at a bound.
    elements: int = 0
    saturated: int = 0

    def result(self) -> Evaluation:
        episodes = Episodes.join(self.episodes)
        return Evaluation(
            returns=tuple(episodes.returns.tolist()),
            env_steps=int(episodes.lengths.sum()),
            capped_episodes=int(episodes.capped.sum()),
            saturation=self.saturated / max(self.elements, 1),
            **TaskReport.of(episodes)._asdict(),
        )


def _play(envs: Environments, policy: Policy, episodes: int, tally: _Tally) -> Iterator[None]:
    """Each copy owes a fixed number of episodes. The first to finish would be the short ones."""
    state, owed = PolicyState(envs.size), (episodes + np.arange(envs.copies)[::-1]) // envs.copies
    envs.reset()
    on_device = DeviceRollout.if_possible(envs, policy)
    while np.count_nonzero(owed):
        for actions in on_device.play(policy) if on_device else [state.act(policy, envs.obs)]:
            step = state.follow(envs.step(actions))
            if envs.spec.actions.kind == "continuous":
                taken = step.action[step.valid]
                tally.elements += taken.size
                tally.saturated += int((np.abs(taken) > AT_A_BOUND).sum())
            if finished := envs.take_episodes():
                tally.episodes.append(counted := finished[owed[finished.copies] > 0])
                owed[counted.copies] -= 1
                envs.suspend(owed == 0)
        yield
