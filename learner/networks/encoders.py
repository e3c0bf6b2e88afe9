"""Encoders: convolutions that turn an observation's images into features."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repertory.learner.networks.layers import Observation
from repertory.learner.sizes import Convolution, convolution_plan
from repertory.protos.spec import VECTOR, EnvSpec, Shapes

# On a game's screen, these bring what moves and what stands still to about the same size.
MOTION_GAIN, STILL_GAIN = 8.0, 0.25


class Encoder(nn.Module):
    """An observation → [B, `size`]: the vector as it is, and each image through convolutions."""

    def __init__(self, shapes: Shapes, spec: EnvSpec, encoder: str, motion: bool = False) -> None:
        super().__init__()
        self.images = nn.ModuleDict(
            {
                name: convolutions(shape, spec, encoder, motion)
                for name, shape in shapes.items()
                if name != VECTOR
            }
        )
        with torch.no_grad():
            blank = {name: torch.zeros(1, *shape) for name, shape in shapes.items()}
            self.size = self(blank).shape[1]

    def forward(self, obs: Observation) -> Tensor:
        parts = [obs[VECTOR]] if VECTOR in obs else []
        parts += [convolve(obs[name]) for name, convolve in self.images.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


class MotionConv2d(nn.Conv2d):
    """A convolution over stacked frames that amplifies their differences from their mean.

    A ball is a few pixels among thousands that never change, and their gradients would drown its
    own. Scaling the filters has the same effect as scaling the frames, and costs far less.
    """

    def __init__(self, layer: Convolution, frames: int) -> None:
        super().__init__(*layer[:5])
        self._frames = frames

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.unflatten(1, (self._frames, -1))
        still = weight.mean(1, keepdim=True)
        weight = (weight - still) * MOTION_GAIN + still * STILL_GAIN
        return F.conv2d(input, weight.flatten(1, 2), self.bias, self.stride, self.padding)


def convolutions(
    shape: tuple[int, ...], spec: EnvSpec, encoder: str, motion: bool = False
) -> nn.Module:
    """[B, C, H, W] → [B, features]. `motion` suits games. It slows a task that turns on a pose."""
    layers: list[nn.Module] = []
    for layer in convolution_plan(shape, spec, encoder):
        if not layers and motion and spec.frame_stack > 1:
            layers.append(MotionConv2d(layer, spec.frame_stack))
        else:
            layers.append(nn.Conv2d(*layer[:5]))
        layers.append(nn.ReLU(inplace=True))
    return nn.Sequential(*layers, nn.Flatten())
