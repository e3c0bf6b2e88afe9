"""Scores a policy without noise."""

from dataclasses import dataclass, field

import numpy as np

from repertory.actors.envs.environments import Environments
from repertory.actors.envs.episodes import Episode, TaskReport
from repertory.actors.policy_state import Policy, PolicyState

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
    # The share of the policy's amounts that were at a bound.
    saturation: float = 0.0

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))


class Evaluator:
    """One evaluation, on newly seeded episodes.

    Each environment owes a fixed number of them. Taking the first to finish would favour the
    short ones.
    """

    def __init__(self, envs: Environments, policy: Policy, episodes: int) -> None:
        self._envs = envs
        self._policy = policy
        self._state = PolicyState(envs.size)
        self._owed = (episodes + np.arange(envs.copies)[::-1]) // envs.copies
        self._episodes: list[Episode] = []
        self._amounts = self._saturated = 0
        envs.reset()

    def step(self) -> Evaluation | None:
        """Steps every environment once. Returns the result when there is one."""
        step = self._state.follow(self._envs.step(self._state.act(self._policy, self._envs.obs)))
        if self._envs.spec.actions.kind == "continuous":
            amounts = step.action[step.valid]
            self._amounts += amounts.size
            self._saturated += int((np.abs(amounts) > AT_A_BOUND).sum())
        for episode in self._envs.episodes:
            if self._owed[episode.env]:
                self._owed[episode.env] -= 1
                self._episodes.append(episode)
            if not self._owed[episode.env]:
                self._envs.suspend(episode.env)
        self._envs.episodes.clear()
        if np.count_nonzero(self._owed):
            return None
        return Evaluation(
            returns=tuple(episode.total_reward for episode in self._episodes),
            env_steps=sum(episode.length for episode in self._episodes),
            capped_episodes=sum(episode.capped for episode in self._episodes),
            saturation=self._saturated / max(self._amounts, 1),
            **TaskReport.of(self._episodes)._asdict(),
        )
