"""The layers and widths of the built-in networks. The driver reads them too, so no torch here."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from repertory.learner.settings import (
    AlgorithmSettings,
    CloningSettings,
    CriticSettings,
    DQNSettings,
    HybridSACSettings,
    SACSettings,
)
from repertory.protos.rows import Schema, SequenceLayout, stride_of
from repertory.protos.spec import VECTOR, EnvSpec, Leaf

# What a shared encoder makes of one image, as in DrQ-v2.
IMAGE_FEATURES = 50
# The network of the DQN paper needs images this large.
MIN_NATURE_SIDE = 36
# The small encoder's first layer reads each pixel once.
PATCHES_A_SIDE = 14

Shape = tuple[int, ...]


class Convolution(NamedTuple):
    channels: int
    filters: int
    kernel: int
    stride: int
    padding: tuple[int, int]
    output: tuple[int, int, int]


def convolution_plan(shape: Shape, spec: EnvSpec, encoder: str) -> Iterator[Convolution]:
    """The layers for images [C, H, W]. Unless the spec `pads_images`, a stride can step over the
    last rows and columns."""
    channels, *sides = shape
    if encoder == "board":
        layers = [(48, min(4, *sides), 1)]
    elif min(sides) < MIN_NATURE_SIDE:
        layers = [(16, 4, 2), (32, 3, 2)] if min(sides) > 16 else [(16, 3, 1)]
    elif encoder == "nature":
        layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    else:
        patch = math.ceil(min(sides) / PATCHES_A_SIDE)
        layers = [(16, patch, patch), (32, 4, 2)]
    for filters, kernel, stride in layers:
        pads = [_padding(side, kernel, stride) if spec.pads_images else 0 for side in sides]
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
    """How many transitions show the same frame in one column."""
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
    if isinstance(settings, CloningSettings):
        return spec.actions.amounts + sum(spec.actions.choices)
    return spec.actions.size * (1 + isinstance(settings, SACSettings))


def critic_outputs(spec: EnvSpec, settings: CriticSettings) -> int:
    if isinstance(settings, HybridSACSettings):
        return 1 + sum(spec.actions.choices)
    return getattr(settings, "atoms", 0) or 1
