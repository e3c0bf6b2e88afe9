"""Compiled convolutions and pooling against eager torch."""

import pytest
import torch
from torch.nn import functional as F

from repertory.learner.networks.pixels import randomly_shifted
from repertory.learner.recording.compiler.planning import plan_kernels
from repertory.learner.recording.operations import tensors
from repertory.learner.recording.tape import Tape
from tests.learner.test_kernels import check, draw, every_target, with_gradients

CLOSE = {"rtol": 1e-4, "atol": 2e-3}


@every_target
@pytest.mark.parametrize(
    ("images", "weights", "options"),
    [
        ((4, 4, 20, 28), (32, 4, 8, 8), {"stride": 4}),
        ((6, 17, 9, 7), (70, 17, 3, 2), {"stride": (2, 1), "padding": (1, 2)}),
        ((1, 3, 11, 11), (5, 3, 3, 3), {"stride": 3, "dilation": 2}),
        ((5, 2, 3, 3), (16, 2, 3, 3), {}),
    ],
)
def test_a_convolution_and_its_gradients(target, images, weights, options):
    def layer(x, weight, bias):
        return F.conv2d(x, weight, bias, **options).relu_()

    check(with_gradients(layer), draw(images, weights, weights[:1]), target, **CLOSE)


@every_target
@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
@pytest.mark.parametrize("options", [(2,), (3, 2, 1)])
def test_pooling_and_its_gradient_with_ties(target, pool, options):
    (x,) = draw((2, 3, 9, 41))
    check(with_gradients(lambda x: pool(x, *options)), [x.round()], target)


def from_bytes(frames, places, weight, padding=0, reach=0, between=lambda frames: None):
    images = frames.index_select(0, places.flatten()).unflatten(0, places.shape)
    if reach:
        images = randomly_shifted(images, reach, torch.default_generator)
    scaled = ((images - 100.0) / 64).clamp_(-2, 2)
    between(frames)
    return with_gradients(lambda w: F.conv2d(scaled, w, stride=4, padding=padding))(weight)


def byte_inputs():
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(256, (9, 84, 84), generator=generator, dtype=torch.uint8)
    return [frames, torch.randint(9, (6, 4), generator=generator), *draw((16, 4, 8, 8))]


@every_target
@pytest.mark.parametrize("padding", [0, 2])
def test_a_convolution_of_byte_frames(target, padding):
    check(lambda *inputs: from_bytes(*inputs, padding), byte_inputs(), target, **CLOSE)


def test_frames_that_change_before_the_convolution_are_read_as_they_were():
    check(lambda *inputs: from_bytes(*inputs, between=lambda x: x.add_(9)), byte_inputs(), **CLOSE)


@pytest.mark.parametrize(("padding", "reach"), [(0, 0), (2, 0), (0, 4)])
def test_no_copy_of_a_batch_of_frames_is_made(padding, reach):
    with Tape() as tape:
        results = tensors(from_bytes(*byte_inputs(), padding, reach))
    stored = [
        view for k in plan_kernels(tape.operations, results) for view in getattr(k, "stored", ())
    ]
    assert stored and max(torch.Size(view.shape).numel() for view in stored) < 6 * 4 * 84 * 84
