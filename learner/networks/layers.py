"""Layers. With `members`, one layer holds an ensemble and runs as one batched product."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from repertory.learner.settings import Activation, AlgorithmSettings, Initializer
from repertory.learner.sizes import dense_plan
from repertory.protos.spec import CRITIC, MASK, NOISE, VECTOR

Observation = dict[str, Tensor]

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "elu": F.elu,
    "gelu": F.gelu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "leaky_relu": F.leaky_relu,
}
_INITIALIZERS: dict[Initializer, Callable[[Tensor], Tensor]] = {
    "fan_in": lambda weight: nn.init.kaiming_uniform_(weight, a=math.sqrt(5)),
    "xavier": nn.init.xavier_uniform_,
    "he": nn.init.kaiming_uniform_,
    "orthogonal": nn.init.orthogonal_,
}


def policy_view(obs: Observation) -> Observation:
    """The parts that a policy's network gets, as in `EnvSpec.shapes`."""
    return {name: obs[name] for name in obs if not name.startswith((MASK, NOISE, CRITIC))}


def critic_view(obs: Observation) -> Observation:
    """The parts that a critic's network gets, as in `EnvSpec.critic_shapes`."""
    parts = {name: part for name, part in obs.items() if name != MASK}
    if (own := parts.pop(CRITIC + VECTOR, None)) is not None:
        parts[VECTOR] = torch.cat([parts[VECTOR], own], dim=1) if VECTOR in parts else own
    return parts


class Dense(nn.Module):
    """[B, I] → [B, O], or with `members`, [E, B, I] → [E, B, O] for the first E of them."""

    def __init__(
        self, inputs: int, outputs: int, initializer: Initializer, members: int | None = None
    ) -> None:
        super().__init__()
        initialize = _INITIALIZERS[initializer]
        weight = torch.stack(
            [initialize(torch.empty(outputs, inputs)) for _ in range(members or 1)]
        )
        bias = torch.zeros(members or 1, 1, outputs)
        if initializer == "fan_in":
            bias.uniform_(-(inputs**-0.5), inputs**-0.5)
        # An ensemble's is [E, I, O], the layout in which autograd delivers its gradient.
        self.weight = nn.Parameter(weight.mT.contiguous() if members else weight[0])
        self.bias = nn.Parameter(bias if members else bias[0, 0])

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            return F.linear(x, self.weight, self.bias)
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if len(x) < len(weight):
            weight, bias = weight[: len(x)], bias[: len(x)]
        if weight.shape[2] == 1:  # BLAS is quick with a vector only if it has a row's strides.
            weight = weight.view(len(x), 1, -1).mT
        return torch.baddbmm(bias, x, weight)


class NoisyDense(Dense):
    """A dense layer with factorised Gaussian noise, which stays until `redraw`."""

    input_noise: Tensor
    output_noise: Tensor

    def __init__(self, inputs: int, outputs: int, initializer: Initializer, sigma: float) -> None:
        super().__init__(inputs, outputs, initializer)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / inputs**0.5))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / inputs**0.5))
        self.register_buffer("input_noise", torch.zeros(inputs), persistent=False)
        self.register_buffer("output_noise", torch.zeros(outputs), persistent=False)

    def redraw(self, generator: torch.Generator, scale: float) -> None:
        if not scale:
            self.output_noise.zero_()
            return
        for noise, factor in (self.input_noise, 1.0), (self.output_noise, scale):
            noise.normal_(generator=generator)
            torch.copysign(noise.abs().sqrt_(), noise, out=noise).mul_(factor)

    def forward(self, x: Tensor) -> Tensor:
        noise = torch.outer(self.output_noise, self.input_noise)
        weight = torch.addcmul(self.weight, self.weight_sigma, noise)
        return F.linear(x, weight, torch.addcmul(self.bias, self.bias_sigma, self.output_noise))


class Mlp(nn.Module):
    """`widths` runs from the input to the output, which is left linear."""

    def __init__(
        self,
        widths: Sequence[int],
        settings: AlgorithmSettings,
        layer_norm: bool,
        layer: Callable[[int, int, Initializer], Dense] = Dense,
        residual: bool = False,
    ) -> None:
        super().__init__()
        plan = dense_plan(widths, residual)
        self.layers = nn.ModuleList(layer(*pair, settings.initializer) for pair in plan)
        self._activation = _ACTIVATIONS[settings.activation]
        self._layer_norm, self._is_residual = layer_norm, residual and len(plan) > 2

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        if self._is_residual:
            x = hidden[0](x)
            for widen, narrow in zip(hidden[1::2], hidden[2::2], strict=True):
                x = x + narrow(self._activation(widen(normalized(x))))
            return last(normalized(x))
        for layer in hidden:
            x = layer(x)
            x = self._activation(normalized(x) if self._layer_norm else x)
        return last(x)


def normalized(x: Tensor) -> Tensor:
    """LayerNorm without a gain or a bias, which the next layer's weights make up for."""
    return F.layer_norm(x, x.shape[-1:])
