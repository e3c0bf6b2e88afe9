"""Learning from cameras, after DrQ-v2 (Yarats et al., 2021): one encoder, and random shifts."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repertory.learner.networks.encoders import convolutions
from repertory.learner.networks.layers import Dense, Observation, normalized
from repertory.learner.networks.models import PolicyNetwork
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.sizes import convolution_plan, image_features
from repertory.protos.spec import VECTOR, EnvSpec


class SharedEncoder(nn.Module):
    """Replaces the images that a policy sees by features, at the end of the vector."""

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings) -> None:
        super().__init__()
        self.images = nn.ModuleDict()
        for name in spec.seen.images:
            design = spec.shapes[name], spec, settings.encoder
            *_, last = convolution_plan(*design)
            dense = Dense(math.prod(last.output), image_features(spec), settings.initializer)
            self.images[name] = nn.Sequential(convolutions(*design), dense)

    def forward(self, obs: Observation) -> Observation:
        parts = [obs[VECTOR]] if VECTOR in obs else []
        parts += [normalized(encode(obs[name])).tanh() for name, encode in self.images.items()]
        others = {name: part for name, part in obs.items() if name not in self.images}
        return others | {VECTOR: torch.cat(parts, dim=1)}


class EncodedPolicy(PolicyNetwork):
    """A policy behind a shared encoder, as it is published."""

    def __init__(self, encoder: nn.Module, head: PolicyNetwork) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        return self.head.act(self.encoder(obs), noise_scale, generator)


def randomly_shifted(images: Tensor, reach: int, generator: torch.Generator) -> Tensor:
    """Moves each of [B, C, H, W] by up to `reach` pixels along both sides, repeating its edges."""
    draws = torch.empty(2, len(images), 1, device=images.device).uniform_(generator=generator)
    down, right = (draws * (2 * reach + 1)).long()
    padded = F.pad(images, [reach] * 4, mode="replicate").contiguous()
    image, plane, row, _ = padded.stride()
    # Every window of each padded image, by the offset of its corner. Their rows are unbroken.
    shape = len(images), 2 * reach * (row + 1) + 1, *images.shape[1:]
    windows = padded.as_strided(shape, (image, 1, plane, row, 1))
    corners = (down * row + right)[:, :, None, None, None]
    return windows.gather(1, corners.expand(-1, -1, *images.shape[1:]))[:, 0]
