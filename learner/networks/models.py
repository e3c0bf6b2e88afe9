"""Policy and critic networks: the built-in ones, or the user's behind the same interface."""

from abc import ABC, abstractmethod
from functools import partial

import torch
from torch import Tensor, nn

from learner.networks.layers import Dense, Encoder, Mlp, Observation
from learner.settings import AlgorithmSettings, CriticSettings
from learner.sizes import UserWeights, body_outputs, critic_outputs
from protos.spec import EnvSpec
from protos.support.errors import InputError
from protos.support.references import find_callable


class PolicyNetwork(nn.Module, ABC):
    @abstractmethod
    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        """Actions [B, A] in [-1, 1], or indices [B]. Deterministic when `noise_scale` is 0."""


def user_module(
    reference: str, setting: str, spec: EnvSpec, outputs: int, *sizes: int
) -> nn.Module:
    """Calls `factory(shapes, *sizes, outputs)` and tries the module on a blank batch."""
    factory = find_callable(reference, setting)
    blank = {name: torch.zeros(2, *shape) for name, shape in spec.shapes.items()}
    try:
        module = factory(spec.shapes, *sizes, outputs)
        with torch.no_grad():
            shape = tuple(module.eval()(blank, *(torch.zeros(2, size) for size in sizes)).shape)
    except Exception as error:
        raise InputError(
            f"{setting}: {reference} failed on observations of shapes {spec.shapes}: {error!r}"
        ) from None
    if shape != (2, outputs):
        raise InputError(f"{setting}: {reference} must return [B, {outputs}], not {list(shape)}")
    return module.train()


def count_user_weights(spec: EnvSpec, settings: AlgorithmSettings) -> UserWeights:
    """Builds each of the user's modules once, and drops it."""

    def count(reference: str | None, setting: str, *sizes: int) -> int:
        if reference is None:
            return 0
        with torch.random.fork_rng([]):
            module = user_module(reference, setting, spec, *sizes)
        return sum(parameter.numel() for parameter in module.parameters())

    policy = count(settings.policy, "algo.policy", body_outputs(spec, settings))
    if not isinstance(settings, CriticSettings):
        return UserWeights(policy)
    sizes = critic_outputs(settings), spec.actions.size
    return UserWeights(policy, count(settings.critic, "algo.critic", *sizes))


def policy_body(spec: EnvSpec, settings: AlgorithmSettings, outputs: int) -> nn.Module:
    """An observation → [B, outputs]."""
    if settings.policy:
        return user_module(settings.policy, "algo.policy", spec, outputs)
    encoder = Encoder(spec.shapes)
    widths = (encoder.size, *settings.hidden, outputs)
    return nn.Sequential(encoder, Mlp(widths, settings, settings.layer_norm))


class DeterministicPolicy(PolicyNetwork):
    """Calling it gives the output before tanh, [B, A]."""

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings) -> None:
        super().__init__()
        self.body = policy_body(spec, settings, spec.actions.size)

    def forward(self, obs: Observation) -> Tensor:
        return self.body(obs)

    def act(self, obs: Observation, noise_scale: float, generator: torch.Generator) -> Tensor:
        return self(obs).tanh()


class _Critics(nn.Module):
    """The members share only the convolutions, if there are any."""

    def __init__(self, spec: EnvSpec, settings: CriticSettings, members: int, outputs: int) -> None:
        super().__init__()
        self._members = members
        self.encoder = Encoder(spec.shapes)
        hidden = settings.critic_hidden or settings.hidden
        widths = (self.encoder.size + spec.actions.size, *hidden, outputs)
        layer = partial(Dense, members=members)
        self.mlp = Mlp(widths, settings, settings.critic_layer_norm, layer)

    def forward(self, obs: Observation, action: Tensor, members: int | None = None) -> Tensor:
        x = torch.cat([self.encoder(obs), action], dim=1)
        return self.mlp(x.expand(members or self._members, -1, -1))


class _UserCritics(nn.ModuleList):
    def forward(self, obs: Observation, action: Tensor, members: int | None = None) -> Tensor:
        return torch.stack([critic(obs, action) for critic in list(self)[:members]])


def critics(spec: EnvSpec, settings: CriticSettings, members: int, outputs: int = 1) -> nn.Module:
    """`(obs, action [B, A], members=None)` → [E, B, outputs], from all members or the first few."""
    if settings.critic is None:
        return _Critics(spec, settings, members, outputs)
    build = partial(user_module, settings.critic, "algo.critic", spec, outputs, spec.actions.size)
    return _UserCritics(build() for _ in range(members))
