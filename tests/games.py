"""Small games whose every figure can be worked out by hand."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Nim(AECEnv):
    """Players take 1 to 3 stones in turn, and the last stone wins: so leave a multiple of 4. The
    loser's reward comes on the winner's turn."""

    metadata: ClassVar = {"name": "nim"}

    def __init__(self, stones=(5, 6, 7, 9, 10, 11), players=2):
        self.possible_agents, self.piles = [f"p{seat}" for seat in range(players)], stones

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Discrete(12), action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.stones = self.possible_agents[:], int(self.rng.choice(self.piles))
        self.rewards, self._cumulative_rewards = self.each(0), self.each(0)
        self.terminations, self.truncations = self.each(False), self.each(False)
        self.infos, self.agent_selection = self.each({}), self.agents[0]

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def observe(self, agent):
        mask = np.arange(1, 4) <= self.stones
        return {"observation": self.stones, "action_mask": mask.astype(np.int8)}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        assert 1 <= action <= min(3, self.stones)
        self.stones -= int(action)
        if not self.stones:
            self.rewards, self.terminations = self.each(-1) | {mover: 1}, self.each(True)
        self.agent_selection = self.agents[(self.agents.index(mover) + 1) % len(self.agents)]


def take_one(obs):
    return 1


def take_three(obs):
    return 3


def perfect(obs, rng, mask):
    return obs["observation"] % 4 or 1 + rng.choice(np.flatnonzero(mask))


class Throws(ParallelEnv):
    """Five rounds of rock, paper, scissors, in which a win by rock counts thrice. So equal shares
    lose 2/3 a round to rock. Each player sees the round."""

    PAYOFFS = np.array([[0, -1, 3], [1, 0, -1], [-3, 1, 0]])
    possible_agents: ClassVar = ["left", "right"]

    def observation_space(self, agent):
        return spaces.Discrete(6)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self.round = self.possible_agents[:], 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.round += 1
        lead = self.PAYOFFS[actions["left"], actions["right"]]
        agents, self.agents = self.agents, self.agents * (self.round < 5)
        obs, ended, cut, infos = (
            dict.fromkeys(agents, value) for value in (self.round, not self.agents, False, {})
        )
        return obs, {"left": lead, "right": -lead}, ended, cut, infos
