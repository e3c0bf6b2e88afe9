"""Rules for activations, normalisation, softmax and losses, for their gradients, and for Adam."""

import math
from functools import partial

import torch

from repertory.learner.recording.compiler import functions as fn
from repertory.learner.recording.compiler.expressions import (
    Expr,
    Operand,
    UnsupportedError,
    load,
    where,
)
from repertory.learner.recording.compiler.rules.registry import (
    Assignment,
    Assignments,
    procedure,
    rule,
)
from repertory.learner.recording.compiler.views import View

Optional = Expr | None

rule("relu")(lambda x: fn.clamp(x, 0))
rule("threshold_backward")(lambda grad, x, threshold: where(x <= threshold, 0, grad))
rule("leaky_relu")(lambda x, slope=0.01: where(x > 0, x, x * slope))
rule("leaky_relu_backward")(lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope))
rule("hardtanh")(lambda x, low=-1, high=1: fn.clamp(x, low, high))
rule("hardtanh_backward")(lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
rule("tanh_backward")(lambda grad, y: grad * (1 - y * y))
rule("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
rule("silu")(lambda x: x / (fn.exp(-x) + 1))


@rule("silu_backward")
def silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = fn.sigmoid(x)
    return grad * gate * (x * (1 - gate) + 1)


@rule("elu")
def elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(x > 0, x, fn.expm1(x * input_scale) * alpha) * scale


@rule("elu_backward")
def elu_backward(
    grad: Expr, alpha: float, scale: float, input_scale: float, is_result: bool, x: Expr
) -> Expr:
    slope = x + alpha * scale if is_result else fn.exp(x * input_scale) * (alpha * scale)
    return grad * where(x > 0, scale, slope * input_scale)


def _normal_cdf(x: Expr) -> Expr:
    return (fn.rough_erf(x * math.sqrt(0.5)) + 1) * 0.5


rule("gelu")(lambda x: x * _normal_cdf(x))


@rule("gelu_backward")
def gelu_backward(grad: Expr, x: Expr) -> Expr:
    return grad * (_normal_cdf(x) + x * fn.exp(x * x * -0.5) * (2 * math.pi) ** -0.5)


@rule("softplus")
def softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    return where(x * beta > threshold, x, fn.log1p(fn.exp(x * beta)) * (1 / beta))


@rule("softplus_backward")
def softplus_backward(grad: Expr, x: Expr, beta: float, threshold: float) -> Expr:
    return where(x * beta > threshold, grad, grad * fn.sigmoid(x * beta))


@rule("_softmax")
def softmax(x: Expr, dim: int, half_to_float: bool) -> Expr:
    weights = fn.exp(x - x.reduce("max", dim)).stored()
    return weights * (1 / weights.sum(dim))


@rule("_softmax_backward_data")
def softmax_backward(grad: Expr, y: Expr, dim: int, input_dtype: object) -> Expr:
    return y * (grad - (grad * y).sum(dim))


@rule("_log_softmax")
def log_softmax(x: Expr, dim: int, half_to_float: bool) -> Expr:
    shifted = x - x.reduce("max", dim)
    return shifted - fn.log(fn.exp(shifted).sum(dim))


@rule("_log_softmax_backward_data")
def log_softmax_backward(grad: Expr, y: Expr, dim: int, input_dtype: object) -> Expr:
    return grad - fn.exp(y) * grad.sum(dim)


def _reduced(losses: Expr, reduction: int) -> Expr:
    """torch numbers them none, mean and sum."""
    return (losses, losses.mean(None), losses.sum(None))[reduction]


def _unreduced(grad: Expr, slopes: Expr, reduction: int) -> Expr:
    return grad * slopes * (1 / math.prod(slopes.shape) if reduction == 1 else 1)


@rule("mse_loss")
def mse(x: Expr, target: Expr, reduction: int = 1) -> Expr:
    error = x - target
    return _reduced(error * error, reduction)


@rule("mse_loss_backward")
def mse_backward(grad: Expr, x: Expr, target: Expr, reduction: int) -> Expr:
    return _unreduced(grad, (x - target) * 2, reduction)


@rule("huber_loss")
def huber(x: Expr, target: Expr, reduction: int = 1, delta: float = 1) -> Expr:
    error = fn.absolute(x - target)
    losses = where(error < delta, error * error * 0.5, (error - 0.5 * delta) * delta)
    return _reduced(losses, reduction)


@rule("huber_loss_backward")
def huber_backward(grad: Expr, x: Expr, target: Expr, reduction: int, delta: float) -> Expr:
    return _unreduced(grad, fn.clamp(x - target, -delta, delta), reduction)


def _moments(x: Expr, axes: list[int]) -> tuple[Expr, Expr]:
    mean = x.mean(axes)
    centred = x - mean
    return mean, (centred * centred).mean(axes)


def _affine(x: Expr, weight: Optional, bias: Optional = None) -> Expr:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_moments(grad: Expr, normal: Expr, axes: list[int]) -> Expr:
    """The gradient, less what the mean and the variance take back."""
    return grad - grad.mean(axes) - normal * (grad * normal).mean(axes)


@rule("native_layer_norm")
def layer_norm(
    x: Expr, shape: list[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Expr, ...]:
    mean, variance = _moments(x, list(range(-len(shape), 0)))
    gain = 1 / fn.sqrt(variance + eps)
    return _affine((x - mean) * gain, weight, bias), mean, gain


@rule("native_layer_norm_backward")
def layer_norm_backward(
    grad: Expr, x: Expr, shape: list[int], mean: Expr, gain: Expr, weight: Optional, *_: object
) -> tuple[Expr, ...]:
    normal, leading = (x - mean) * gain, list(range(len(x.shape) - len(shape)))
    if not leading:
        raise UnsupportedError("LayerNorm without a batch")
    inputs = _through_moments(_affine(grad, weight), normal, list(range(-len(shape), 0))) * gain
    return inputs, (grad * normal).sum(leading), grad.sum(leading)


def _batch_axes(x: Expr, training: bool) -> list[int]:
    if len(x.shape) != 2 or not training:
        raise UnsupportedError("BatchNorm of anything but a training batch of vectors")
    return [0]


@procedure("native_batch_norm")
def batch_norm(
    outputs: list[Expr],
    x: Expr,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> Assignments:
    mean, variance = _moments(x, _batch_axes(x, training))
    gain = 1 / fn.sqrt(variance + eps)
    values = _affine((x - mean) * gain, weight, bias), mean, gain
    yield from (Assignment(out.view, value) for out, value in zip(outputs, values, strict=True))
    unbiased = variance * (x.shape[0] / (x.shape[0] - 1))
    for running, fresh in (running_mean, mean), (running_variance, unbiased):
        if running is not None:
            yield Assignment(running.view, running * (1 - momentum) + fresh * momentum)


@rule("native_batch_norm_backward")
def batch_norm_backward(
    grad: Expr,
    x: Expr,
    weight: Optional,
    running_mean: Optional,
    running_variance: Optional,
    mean: Expr,
    gain: Expr,
    training: bool,
    *_: object,
) -> tuple[Expr, ...]:
    axes, normal = _batch_axes(x, training), (x - mean) * gain
    inputs = _through_moments(grad, normal, axes) * _affine(gain, weight)
    return inputs, (grad * normal).sum(axes), grad.sum(axes)


def adam(
    decoupled: bool,
    outputs: list[Expr],
    *tensors: list[Expr],
    lr: Operand,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
) -> Assignments:
    """torch's fused step. Most other optimisers are chains of elementwise operations."""
    if amsgrad or maximize:
        raise UnsupportedError("a variant of Adam")
    *state, _, steps = tensors
    for weight, grad, mean, square, step in zip(*state, steps, strict=True):
        count, dtype = step.to(torch.float64), weight.dtype
        rate = lr.to(dtype) if isinstance(lr, Expr) else lr
        # The scalars come first, so that one pass over the arrays can do all the rest.
        step_size, unbias = (load(View.scratch((), dtype)) for _ in range(2))
        yield Assignment(step_size.view, (1 / (1 - beta1**count)).to(dtype) * rate)
        yield Assignment(unbias.view, 1 / fn.sqrt(1 - beta2**count))
        kept = weight * (1 - rate * weight_decay) if decoupled and weight_decay else weight
        if weight_decay and not decoupled:
            grad += weight * weight_decay
        yield Assignment(mean.view, mean + (grad - mean) * (1 - beta1))
        yield Assignment(square.view, square * beta2 + grad * grad * (1 - beta2))
        yield Assignment(weight.view, kept - mean * step_size / (fn.sqrt(square) * unbias + eps))


procedure("_fused_adam")(partial(adam, False))
procedure("_fused_adamw")(partial(adam, True))
