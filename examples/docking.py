"""Your own environment and networks. From this folder:

    repertory train docking.yaml

A puck in a rink must come to rest on a mark. The observation is a Dict, and the action is a force
in newtons: Repertory encodes the one and scales the other, so there is no wrapper to write.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn


class Docking(gym.Env):
    observation_space = spaces.Dict(
        offset=spaces.Box(-2, 2, (2,)), velocity=spaces.Box(-np.inf, np.inf, (2,))
    )
    action_space = spaces.Box(-20, 20, (2,))

    def __init__(self, mass_kg=5.0):
        self.mass_kg = mass_kg

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.velocity = self.np_random.uniform(-1, 1, 2), np.zeros(2)
        return self._observe(), {}

    def step(self, force):
        self.velocity += 0.1 * force / self.mass_kg
        self.offset = np.clip(self.offset + 0.1 * self.velocity, -2, 2)
        self.velocity[np.abs(self.offset) == 2] = 0  # The boards stop it dead.
        distance = np.linalg.norm(self.offset)
        docked = distance < 0.1 and np.linalg.norm(self.velocity) < 0.3
        return self._observe(), -distance, bool(docked), False, {}

    def _observe(self):
        return {"offset": np.float32(self.offset), "velocity": np.float32(self.velocity)}


class Gated(nn.Module):
    def __init__(self, inputs, outputs, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(inputs, 2 * width),
            nn.GLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, outputs),
        )


class Policy(Gated):
    """`obs["vector"]` is [B, 4]: both parts of the Dict, joined and normalised."""

    def __init__(self, shapes, outputs):
        super().__init__(shapes["vector"][0], outputs)

    def forward(self, obs):
        return self.layers(obs["vector"])


class Critic(Gated):
    def __init__(self, shapes, action_size, outputs):
        super().__init__(shapes["vector"][0] + action_size, outputs)

    def forward(self, obs, action):
        return self.layers(torch.cat([obs["vector"], action], dim=1))
