"""The user's network of a stored run, which names it."""

import torch
from torch import nn


class Eye(nn.Module):
    """A user's network on images. It keeps the range of those that it was trained on."""

    def __init__(self, shapes, outputs):
        super().__init__()
        self.register_buffer("range", torch.tensor([1.0, 0.0]))
        self.net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, outputs))

    def forward(self, obs):
        images = obs["image0"]
        if self.training:
            self.range[0].clamp_(max=images.min())
            self.range[1].clamp_(min=images.max())
        return self.net(images)
