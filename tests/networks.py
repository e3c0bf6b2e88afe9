"""Users' own modules, as `tests.networks:NAME`."""

import os
from pathlib import Path

import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self, shapes, outputs):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(shapes["vector"][0], 32), nn.Tanh(), nn.Linear(32, outputs)
        )

    def forward(self, obs):
        return self.net(obs["vector"])


def noting_threads(shapes, outputs):
    """Leaves a file, in the folder that `THREADS_SEEN` names, with its process's thread count."""
    Path(os.environ["THREADS_SEEN"], str(torch.get_num_threads())).touch()
    return Policy(shapes, outputs)


class Critic(nn.Module):
    def __init__(self, shapes, action_size, outputs):
        super().__init__()
        inputs = shapes["vector"][0] + action_size
        self.net = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))

    def forward(self, obs, action):
        return self.net(torch.cat([obs["vector"], action], 1))


class Fancy(Policy):
    """With dropout, running statistics, a frozen layer and an unused one."""

    def __init__(self, shapes, outputs):
        super().__init__(shapes, outputs)
        self.net.insert(1, nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.1)))
        self.net[0].requires_grad_(False)
        self.unused = nn.Linear(2, 2)


class Normalized(Policy):
    """BatchNorm cancels the bias before it, whose gradient is then only rounding noise."""

    def __init__(self, shapes, outputs):
        super().__init__(shapes, outputs)
        self.net.insert(1, nn.BatchNorm1d(32))


class Branching(Policy):
    def forward(self, obs):
        return super().forward(obs) * (2 if obs["vector"].sum() > 0 else 1)


class ThroughNumpy(Policy):
    def forward(self, obs):
        return self.net(torch.from_numpy(obs["vector"].numpy() * 2))


def wrong_size(shapes, outputs):
    return Policy(shapes, outputs + 1)


class BreaksCaptures(Policy):
    """It passes the rehearsal, and then waits for the GPU inside the capture."""

    def forward(self, obs):
        if obs["vector"].is_cuda and torch.cuda.is_current_stream_capturing():
            obs["vector"].sum().item()
        return nn.functional.dropout(super().forward(obs), 0.1, self.training)
