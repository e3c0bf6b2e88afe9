"""Policy and critic networks: the built-in ones, or the user's behind the same interface."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor, nn

from repertory.learner.networks.encoders import Encoder
from repertory.learner.networks.layers import (
    Dense,
    Mlp,
    Observation,
    critic_view,
    policy_view,
)
from repertory.learner.networks.users import user_module
from repertory.learner.settings import AlgorithmSettings, CriticSettings
from repertory.protos.spec import NOISE, EnvSpec


class PolicyNetwork(nn.Module, ABC):
    @abstractmethod
    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        """Internal actions, as protos/actions.py has them: legal ones, if `obs` has a mask.
        Deterministic when `noise_scale` is 0."""


def exploration_noise(
    obs: Observation, like: Tensor, scale: float, generator: torch.Generator
) -> Tensor:
    """Normal noise [B, A] of this deviation: from the actor's draws if it gives any."""
    if NOISE in obs:
        return scale * obs[NOISE]
    return torch.empty_like(like).normal_(std=scale, generator=generator)


def policy_body(spec: EnvSpec, settings: AlgorithmSettings, outputs: int) -> nn.Module:
    """The `policy_view` of an observation → [B, outputs]."""
    if settings.policy:
        return user_module(settings.policy, "algo.policy", spec.shapes, outputs)
    encoder = Encoder(spec.shapes, spec, settings.encoder)
    widths = (encoder.size, *settings.hidden, outputs)
    mlp = Mlp(widths, settings, settings.layer_norm, residual=settings.residual)
    return nn.Sequential(encoder, mlp)


class DeterministicPolicy(PolicyNetwork):
    """Calling it gives the output before tanh, [B, A]."""

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings) -> None:
        super().__init__()
        self.body = policy_body(spec, settings, spec.actions.size)

    def forward(self, obs: Observation) -> Tensor:
        return self.body(policy_view(obs))

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        return self(obs).tanh()


class _Critics(nn.Module):
    """The members share only the convolutions, if there are any."""

    def __init__(self, spec: EnvSpec, settings: CriticSettings, members: int, outputs: int) -> None:
        super().__init__()
        self._members = members
        self.encoder = Encoder(spec.critic_shapes, spec, settings.encoder)
        hidden = settings.critic_hidden or settings.hidden
        widths = (self.encoder.size + spec.actions.amounts, *hidden, outputs)
        layer = partial(Dense, members=members)
        self.mlp = Mlp(
            widths, settings, settings.critic_layer_norm, layer, settings.critic_residual
        )

    def forward(self, obs: Observation, action: Tensor, members: int | None = None) -> Tensor:
        x = self.encoder(critic_view(obs))
        x = torch.cat([x, action], dim=1) if action.shape[1] else x
        return self.mlp(x.expand(members or self._members, -1, -1))


class _UserCritics(nn.ModuleList):
    def forward(self, obs: Observation, action: Tensor, members: int | None = None) -> Tensor:
        return torch.stack([critic(critic_view(obs), action) for critic in list(self)[:members]])


def critics(spec: EnvSpec, settings: CriticSettings, members: int, outputs: int = 1) -> nn.Module:
    """A critic: `(obs, continuous actions [B, A], members=None)` → [E, B, outputs], from all
    members or the first."""
    if settings.critic is None:
        return _Critics(spec, settings, members, outputs)
    sizes = outputs, spec.actions.amounts
    build = partial(user_module, settings.critic, "algo.critic", spec.critic_shapes, *sizes)
    return _UserCritics(build() for _ in range(members))
