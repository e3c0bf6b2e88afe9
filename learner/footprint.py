"""The memory that an algorithm needs, worked out without torch.

Real networks on torch's `meta` device would say it too. But that device imports torch's compiler,
which adds 0.7 s to a start, and building there empties any frozen layers that a user's networks
share. tests/learner/test_memory.py holds these sums to the real networks instead.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from repertory.learner.settings import (
    ActorCriticSettings,
    AlgorithmSettings,
    CloningSettings,
    CriticSettings,
    DDPGSettings,
    DQNSettings,
    HybridSACSettings,
)
from repertory.learner.sizes import (
    body_outputs,
    convolution_plan,
    critic_outputs,
    dense_plan,
    encoded,
    feature_count,
    image_features,
    sequence_layout,
)
from repertory.protos.rows import Schema
from repertory.protos.spec import VECTOR, EnvSpec, Shapes

FLOAT_BYTES = 4
# A recording keeps every intermediate result, and its check copies the state twice: up to about
# three times what the learner takes. Past this size, arithmetic takes nearly all of an update's
# time on a CPU, so a recording would gain little.
RECORDING_COPIES, MAX_RECORDING_BYTES = 3, 2**30
# Tensors of a layer's output size that an update holds at once, backward pass included.
_ACTIVATION_COPIES = 3


class Network(NamedTuple):
    weights: int = 0
    activations: int = 0  # the outputs of all layers, for one transition

    def plus(self, other: "Network", times: int = 1) -> "Network":
        return Network(*(own + times * more for own, more in zip(self, other, strict=True)))


class UserWeights(NamedTuple):
    """How many weights one module of `algo.policy` has, and one of `algo.critic`."""

    policy: int = 0
    critic: int = 0


_NO_USER_WEIGHTS = UserWeights()


class Footprint(NamedTuple):
    """An estimate of an algorithm's memory."""

    policy_bytes: int  # one copy of the policy's weights
    acting_row_bytes: int  # what acting takes for each environment
    state_bytes: int  # networks, targets and optimiser state: all that a checkpoint holds
    gradient_bytes: int
    batch_bytes: int  # one batch, and its passes through the networks

    @property
    def learner_bytes(self) -> int:
        return self.state_bytes + self.gradient_bytes + self.batch_bytes

    @property
    def graph_bytes(self) -> int:
        """On a GPU, at any size: the graphs' pool, and their check's two copies of the state."""
        return self.batch_bytes + self.gradient_bytes + 2 * self.state_bytes

    @property
    def recording_bytes(self) -> int:
        return RECORDING_COPIES * self.learner_bytes


def footprint(
    spec: EnvSpec, settings: AlgorithmSettings, user_weights: UserWeights = _NO_USER_WEIGHTS
) -> Footprint:
    """The layers inside users' networks are not known, so only their weights count."""
    inner = encoded(spec, settings)
    head = _policy(inner, settings, user_weights.policy)
    policy = head if inner is spec else head.plus(_shared_encoder(spec, settings))
    if layout := sequence_layout(spec, settings):
        size = settings.memory_size
        inputs = feature_count(spec) + 1 + spec.actions.amounts + sum(spec.actions.choices)
        policy = policy.plus(_dense([inputs, size, 6 * size]))
    critics = _critics(inner, settings, user_weights.critic)
    both, largest = policy.weights + critics.weights, max(policy.weights, critics.weights)
    if isinstance(settings, ActorCriticSettings) and settings.conservatism:  # It learns a clone.
        both += _body(inner, settings, user_weights.policy, inner.actions.size).weights
    never_has_one = isinstance(settings, HybridSACSettings | CloningSettings)
    has_target_policy = getattr(settings, "target_policy", not never_has_one)
    followers = critics.weights + policy.weights + head.weights * has_target_policy
    # A noisy layer forms its weights anew in each pass.
    formed = policy.weights * (isinstance(settings, DQNSettings) and settings.noisy)
    inputs = sum(map(math.prod, spec.critic_shapes.values()))
    passes = 2 * inputs + _ACTIVATION_COPIES * (policy.activations + critics.activations)
    row_bytes = Schema.for_env(spec).row_bytes + FLOAT_BYTES * passes
    return Footprint(
        policy_bytes=FLOAT_BYTES * policy.weights,
        acting_row_bytes=FLOAT_BYTES * (2 * inputs + _ACTIVATION_COPIES * policy.activations),
        state_bytes=FLOAT_BYTES * (both * (1 + _moments(settings)) + followers),
        gradient_bytes=FLOAT_BYTES * (both + largest + formed),
        batch_bytes=settings.batch_size * row_bytes * (layout.observations if layout else 1),
    )


def _moments(settings: AlgorithmSettings) -> int:
    """How many values the optimiser keeps for each weight."""
    extras = (settings.optimizer_kwargs.get(key) for key in ("momentum", "centered", "amsgrad"))
    return {"sgd": 0, "rmsprop": 1}.get(settings.optimizer, 2) + sum(map(bool, extras))


def _policy(spec: EnvSpec, settings: AlgorithmSettings, user_weights: int) -> Network:
    if isinstance(settings, DQNSettings):
        torso, features = _encoder(spec.shapes, spec, settings)
        widths = [features, *settings.hidden]
        if settings.policy:
            torso, widths = Network(user_weights), list(settings.hidden)
        outputs = (spec.actions.size + settings.dueling) * (settings.atoms or 1)
        head = _dense([*widths, outputs], settings.residual)
        return torso.plus(head._replace(weights=head.weights * (1 + settings.noisy)))
    body = _body(spec, settings, user_weights, outputs := body_outputs(spec, settings))
    if isinstance(settings, HybridSACSettings) and spec.actions.amounts:
        return body.plus(_dense([outputs, settings.hidden[-1], 2 * spec.actions.amounts]))
    return body


def _body(spec: EnvSpec, settings: AlgorithmSettings, user_weights: int, outputs: int) -> Network:
    if settings.policy:
        return Network(user_weights)
    encoder, features = _encoder(spec.shapes, spec, settings)
    return encoder.plus(_dense([features, *settings.hidden, outputs], settings.residual))


def _critics(spec: EnvSpec, settings: AlgorithmSettings, user_weights: int) -> Network:
    if not isinstance(settings, CriticSettings):
        return Network()
    members = getattr(settings, "critics", 1 if isinstance(settings, DDPGSettings) else 2)
    if settings.critic:
        return Network(members * user_weights)
    encoder, features = _encoder(spec.critic_shapes, spec, settings)
    hidden = settings.critic_hidden or settings.hidden
    widths = [features + spec.actions.amounts, *hidden, critic_outputs(spec, settings)]
    return encoder.plus(_dense(widths, settings.critic_residual), members)


def _dense(widths: Sequence[int], residual: bool = False) -> Network:
    plan = dense_plan(widths, residual)
    return Network(sum((i + 1) * o for i, o in plan), sum(o for _, o in plan))


def _shared_encoder(spec: EnvSpec, settings: AlgorithmSettings) -> Network:
    network = Network()
    for name in spec.seen.images:
        convolutions, features = _encoder({name: spec.shapes[name]}, spec, settings)
        network = network.plus(convolutions).plus(_dense([features, image_features(spec)]))
    return network


def _encoder(shapes: Shapes, spec: EnvSpec, settings: AlgorithmSettings) -> tuple[Network, int]:
    """The convolutions, and how many features they and the vector give."""
    network, features = Network(), 0
    for name, shape in shapes.items():
        for layer in convolution_plan(shape, spec, settings.encoder) if name != VECTOR else ():
            weights, shape = layer.filters * (layer.channels * layer.kernel**2 + 1), layer.output
            network = network.plus(Network(weights, math.prod(shape)))
        features += math.prod(shape)
    return network, features
