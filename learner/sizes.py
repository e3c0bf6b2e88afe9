"""The sizes of the built-in networks and the memory that they need, worked out without torch."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from repertory.learner.settings import (
    AlgorithmSettings,
    CriticSettings,
    DDPGSettings,
    DQNSettings,
    HybridSACSettings,
    SACSettings,
)
from repertory.protos.rows import Schema, SequenceLayout, stride_of
from repertory.protos.spec import VECTOR, EnvSpec, Leaf, Shapes

FLOAT_BYTES = 4
# A recording keeps every intermediate result, and its check copies the state twice: up to about
# three times what the learner takes. Past this size, arithmetic takes nearly all of an update's
# time on a CPU, so a recording would gain little.
RECORDING_COPIES, MAX_RECORDING_BYTES = 3, 2**30
# Tensors of a layer's output size that an update holds at once, backward pass included.
_ACTIVATION_COPIES = 3
# What a shared encoder makes of one image, as in DrQ-v2.
IMAGE_FEATURES = 50


class Network(NamedTuple):
    weights: int = 0
    activations: int = 0  # the outputs of all layers, for one row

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
    def recording_bytes(self) -> int:
        return RECORDING_COPIES * self.learner_bytes


class Convolution(NamedTuple):
    channels: int
    filters: int
    kernel: int
    stride: int
    padding: tuple[int, int]
    output: tuple[int, int, int]


def convolution_plan(shape: tuple[int, ...], padded: bool) -> Iterator[Convolution]:
    """The layers for images [C, H, W]. Unless they are `padded`, a stride can step over the last
    rows and columns."""
    channels, *sides = shape
    if min(sides) >= 36:  # The network of the DQN paper, which needs this much.
        layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    else:
        layers = [(16, 4, 2), (32, 3, 2)] if min(sides) > 16 else [(16, 3, 1)]
    for filters, kernel, stride in layers:
        pads = [_padding(side, kernel, stride) if padded else 0 for side in sides]
        sides = [
            (side + 2 * pad - kernel) // stride + 1 for side, pad in zip(sides, pads, strict=True)
        ]
        output = filters, sides[0], sides[1]
        yield Convolution(channels, filters, kernel, stride, (pads[0], pads[1]), output)
        channels = filters


def _padding(side: int, kernel: int, stride: int) -> int:
    """The least with which the kernel's last position leaves out nothing but padding."""
    return next(pad for pad in range(stride) if (side + 2 * pad - kernel) % stride <= pad)


def dense_plan(widths: Sequence[int], residual: bool) -> list[tuple[int, int]]:
    """Each layer's inputs and outputs. `widths` runs from the network's input to its output."""
    if residual and len(widths) > 3:
        inputs, path, *inner, outputs = widths
        widths = [inputs, path, *(width for each in inner for width in (each, path)), outputs]
    return list(pairwise(widths))


def image_features(spec: EnvSpec) -> int:
    """A whole number for each stacked frame, so that they can stand for a leaf."""
    return math.ceil(IMAGE_FEATURES / spec.frame_stack) * spec.frame_stack


def feature_count(spec: EnvSpec) -> int:
    """The width of what a shared encoder gives."""
    return spec.shapes.get(VECTOR, (0,))[0] + len(spec.seen.images) * image_features(spec)


def sequence_layout(spec: EnvSpec, settings: AlgorithmSettings) -> SequenceLayout | None:
    """None without memory."""
    if not settings.has_memory:
        return None
    length, actions = settings.sequence_length, spec.actions
    state_size = settings.memory_size + 1 + actions.amounts + len(actions.choices)
    burn_in = min(settings.burn_in, stride_of(length))
    return SequenceLayout(length, burn_in, settings.n_step, state_size)


def row_schema(spec: EnvSpec, settings: AlgorithmSettings) -> Schema:
    schema, layout = Schema.for_env(spec), sequence_layout(spec, settings)
    return schema.as_sequences(layout) if layout else schema


def frame_sharing(spec: EnvSpec, settings: AlgorithmSettings) -> int:
    """How many rows of one column show the same frame."""
    layout = sequence_layout(spec, settings)
    return spec.frame_stack * (layout.observations // layout.stride if layout else 1)


def encoded(spec: EnvSpec, settings: AlgorithmSettings) -> EnvSpec:
    """The spec as the algorithm meets it: a shared encoder's features in place of its images, or
    with memory, one vector in place of all that the policy sees."""
    if settings.has_memory:
        leaf = Leaf(path=(), kind="real", shape=(feature_count(spec) + settings.memory_size,))
        return spec.model_copy(update={"leaves": (leaf,), "frame_stack": 1})
    if not getattr(settings, "shared_encoder", False):
        return spec
    shape, images = (image_features(spec) // spec.frame_stack,), spec.seen.images.values()
    leaves = (
        Leaf(path=leaf.path, kind="real", shape=shape) if leaf in images else leaf
        for leaf in spec.leaves
    )
    return spec.model_copy(update={"leaves": tuple(leaves)})


def body_outputs(spec: EnvSpec, settings: AlgorithmSettings) -> int:
    """Of the part of a policy that `algo.policy` replaces."""
    if isinstance(settings, DQNSettings):
        return settings.hidden[0]
    if isinstance(settings, HybridSACSettings):
        return sum(spec.actions.choices) + settings.hidden[-1] * bool(spec.actions.amounts)
    return spec.actions.size * (1 + isinstance(settings, SACSettings))


def critic_outputs(spec: EnvSpec, settings: CriticSettings) -> int:
    if isinstance(settings, HybridSACSettings):
        return 1 + sum(spec.actions.choices)
    return getattr(settings, "atoms", 0) or 1


def footprint(
    spec: EnvSpec, settings: AlgorithmSettings, user_weights: UserWeights = _NO_USER_WEIGHTS
) -> Footprint:
    """The layers inside users' networks are not known, so only their weights count."""
    inner = encoded(spec, settings)
    head = _policy(inner, settings, user_weights.policy)
    policy = head if inner is spec else head.plus(_shared_encoder(spec))
    if layout := sequence_layout(spec, settings):
        size = settings.memory_size
        policy = policy.plus(_dense([feature_count(spec), size, 6 * size]))
    critics = _critics(inner, settings, user_weights.critic)
    both, largest = policy.weights + critics.weights, max(policy.weights, critics.weights)
    has_target_policy = getattr(
        settings, "target_policy", not isinstance(settings, HybridSACSettings)
    )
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
    body, features = _encoder(spec.shapes, spec.pads_images)
    widths = [features, *settings.hidden]
    if settings.policy:
        body, widths = Network(user_weights), list(settings.hidden)
    if isinstance(settings, DQNSettings):
        outputs = (spec.actions.size + settings.dueling) * (settings.atoms or 1)
        head = _dense([*widths, outputs], settings.residual)
        return body.plus(head._replace(weights=head.weights * (1 + settings.noisy)))
    outputs = body_outputs(spec, settings)
    body = body if settings.policy else body.plus(_dense([*widths, outputs], settings.residual))
    if isinstance(settings, HybridSACSettings) and spec.actions.amounts:
        return body.plus(_dense([outputs, settings.hidden[-1], 2 * spec.actions.amounts]))
    return body


def _critics(spec: EnvSpec, settings: AlgorithmSettings, user_weights: int) -> Network:
    if not isinstance(settings, CriticSettings):
        return Network()
    members = getattr(settings, "critics", 1 if isinstance(settings, DDPGSettings) else 2)
    if settings.critic:
        return Network(members * user_weights)
    encoder, features = _encoder(spec.critic_shapes, spec.pads_images)
    hidden = settings.critic_hidden or settings.hidden
    widths = [features + spec.actions.amounts, *hidden, critic_outputs(spec, settings)]
    return encoder.plus(_dense(widths, settings.critic_residual), members)


def _dense(widths: Sequence[int], residual: bool = False) -> Network:
    plan = dense_plan(widths, residual)
    return Network(sum((i + 1) * o for i, o in plan), sum(o for _, o in plan))


def _shared_encoder(spec: EnvSpec) -> Network:
    network = Network()
    for name in spec.seen.images:
        convolutions, features = _encoder({name: spec.shapes[name]}, spec.pads_images)
        network = network.plus(convolutions).plus(_dense([features, image_features(spec)]))
    return network


def _encoder(shapes: Shapes, padded: bool) -> tuple[Network, int]:
    """The convolutions, and how many features they and the vector give."""
    network, features = Network(), 0
    for name, shape in shapes.items():
        for layer in convolution_plan(shape, padded) if name != VECTOR else ():
            weights, shape = layer.filters * (layer.channels * layer.kernel**2 + 1), layer.output
            network = network.plus(Network(weights, math.prod(shape)))
        features += math.prod(shape)
    return network, features
