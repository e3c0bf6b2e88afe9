"""Stateless losses and targets. Each returns one value per item."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F


def td_loss(value: Tensor, target: Tensor, kind: Literal["mse", "huber"]) -> Tensor:
    """`value` [..., B] against `target` [B] → [..., B]."""
    assert target.ndim == 1 and value.shape[-1] == len(target), (value.shape, target.shape)
    loss = F.mse_loss if kind == "mse" else F.huber_loss
    return loss(value, target.expand_as(value), reduction="none")


def project(positions: Tensor, probabilities: Tensor) -> Tensor:
    """Shares each mass between the two atoms around its position: [B, K] twice → [B, K].

    Positions count in atoms, from 0 to K − 1. Mass beyond either end goes to that end.
    """
    last = positions.shape[1] - 1
    positions = positions.clamp(0, last)
    below = positions.floor().clamp_(max=last - 1)
    upper_mass = probabilities * (positions - below)
    index = below.long()
    projected = torch.zeros_like(probabilities).scatter_add_(1, index, probabilities - upper_mass)
    return projected.scatter_add_(1, index + 1, upper_mass)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """tanh(mean + std·noise) [B, A], and its exact log-density [B]."""
    raw = torch.addcmul(mean, log_std.exp(), noise)
    # log(1 − tanh²x) = 2·(log 2 − x − softplus(−2x)), which stays finite where tanh saturates.
    correction = raw + F.softplus(-2 * raw)
    terms = torch.addcmul(log_std, noise, noise, value=0.5).sub(correction, alpha=2)
    constant = mean.shape[1] * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
    return raw.tanh(), -constant - terms.sum(1)
