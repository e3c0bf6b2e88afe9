"""Seeded random programs over all that the compiler knows, compiled and compared with eager torch.

    python -m tests.learner.random_programs 50000          on each instruction set of this CPU
    python -m tests.learner.random_programs 1000 --neon    on NEON, under qemu-user

A program is a few steps on views of its inputs and of earlier results. It is recorded on some
values, and replayed twice on others. Every input and some of the results are then compared.
"""

import argparse
import math
import random
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from repertory.learner.networks.pixels import randomly_shifted
from repertory.learner.recording.compiler import jit, program, staging
from repertory.learner.recording.compiler.rules.registry import RULES
from repertory.learner.recording.compiler.targets import host_targets
from repertory.learner.recording.operations import Operation, address, tensors
from repertory.learner.recording.playback import NotReplayableError, record

FLOATS = [torch.float32] * 7 + [torch.float64]
WHOLES = [torch.int64, torch.int32, torch.uint8, torch.bool]
SIZES = [1] * 5 + [2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33, 70] * 2 + [0]
NUMBERS = [0, 1, -1, 2, 3, -7, 300, 0.0, 0.25, 0.5, -0.5, 1.0, 1.7, -2.5, True]
SPECIALS = [0.0, -0.0, math.nan, math.inf, -math.inf]
MAX_ELEMENTS = 3000
TOLERANCE = 1e-4
# What torch makes of NaN and infinities in these depends on the size and the layout of a tensor.
FINITE_ONLY = ("layer_norm", "batch_norm", "aten.gelu", "aten.elu_backward", "hardtanh_backward")
FINITE_ONLY += ("convolution",)


class Program:
    """Its choices depend on the seed alone. Its first run makes `inputs`, which are flat."""

    def __init__(self, seed):
        self.seed, self.inputs = seed, []

    def __call__(self):
        self.rng = rng = random.Random(self.seed)
        self.sizes = rng.choices(SIZES, k=rng.randint(1, 3))
        self.pool, self.log, self.taken, self.leaves = [], [], 0, None
        for step in rng.choices(STEPS, WEIGHTS, k=rng.randint(2, 7)):
            self.log.append(step.__name__)
            self.leaves = [] if rng.random() < step.gradient_share else None
            # torch refuses some dtypes and shapes, whatever the values.
            with suppress(RuntimeError, TypeError, IndexError, ValueError, ZeroDivisionError):
                results = tensors(step(self))
                self.pool += [each.detach() for each in (*results, *self.gradients(results))]
        return [each for each in self.pool[:-1] if rng.random() < 0.6] + self.pool[-1:]

    def gradients(self, results):
        leaves, self.leaves = self.leaves, None
        if not (leaves and results[0].requires_grad):
            return []
        (results[0] * self.tensor(results[0].shape, FLOATS)).sum().backward()
        return [leaf.grad for leaf in leaves if leaf.grad is not None]

    def pick(self, *options):
        self.log.append(choice := self.rng.choice(options))
        return choice

    def shape(self, least=0, most=3):
        while True:
            shape = self.rng.choices(self.sizes, k=self.rng.randint(least, most))
            if math.prod(shape) <= MAX_ELEMENTS:
                return shape
            self.sizes.append(2)

    def dim(self, x):
        return self.pick(*range(-max(x.ndim, 1), max(x.ndim, 1)))

    def dims(self, x):
        some = self.rng.sample(range(x.ndim), self.rng.randint(0, x.ndim))
        return self.pick(self.dim(x), some)

    def tensor(self, shape=None, dtypes=FLOATS * 2 + WHOLES, least=0, writable=False):
        """A view of an earlier result or of an input, in any layout."""
        rng = self.rng
        known = [x for x in self.pool if x.dtype in dtypes and x.numel() <= MAX_ELEMENTS]
        x = rng.choice(known[-rng.choice([1, 1, 9]) :]) if known and rng.random() < 0.75 else None
        if shape is None:
            is_kept = x is not None and x.ndim >= least and rng.random() < 0.8
            shape = x.shape if is_kept else self.shape(least)
        if x is not None and x.numel():
            x = self.fitted(x, shape)
        if x is None or x.shape != tuple(shape) or (writable and 0 in x.stride()):
            self.pool.append(x := self.input(shape, rng.choice(dtypes)))
        self.log.append((x.dtype, tuple(x.shape), x.stride()))
        if self.leaves is not None and x.is_floating_point():
            self.leaves.append(x := x.detach().requires_grad_())
        return x

    def fitted(self, x, shape):
        rng = self.rng
        if rng.random() < 0.25:
            x = x.permute(rng.sample(range(x.ndim), x.ndim))
        while x.ndim > len(shape):
            x = x[rng.randrange(len(x))]
        x = x[(None,) * (len(shape) - x.ndim)]
        for axis, (has, wanted) in enumerate(zip(x.shape, shape, strict=True)):
            length = wanted if wanted <= has else 1
            x = x.narrow(axis, rng.randint(0, has - length), length)
        return x.expand(shape)

    def input(self, shape, dtype):
        rng, strides, size = self.rng, [0] * len(shape), 1
        is_odd = rng.random() < 0.4
        order = rng.sample(range(len(shape)), len(shape)) if is_odd else range(len(shape))[::-1]
        for axis in order:
            strides[axis] = size * rng.randint(1, 1 + is_odd) + rng.randint(0, is_odd)
            size = strides[axis] * max(shape[axis], 1)
        offset = rng.randint(0, 3)
        if self.taken == len(self.inputs):
            self.inputs.append(torch.ones(offset + size + 2, dtype=dtype))
        self.taken += 1
        return self.inputs[self.taken - 1].as_strided(shape, strides, offset)

    def beside(self, x, dtypes=FLOATS * 2 + WHOLES):
        """One that broadcasts to x."""
        shape = [self.rng.choice([1, n, n, n]) for n in x.shape[self.rng.choice([0, 0, 1, 3]) :]]
        return apart(self.tensor(shape, dtypes), x)

    def like(self, x, shape=None, **options):
        return apart(self.tensor(x.shape if shape is None else shape, [x.dtype], **options), x)

    def operand(self, x, **options):
        return self.pick(*NUMBERS) if self.rng.random() < 0.3 else self.beside(x, **options)

    def index(self, shape, limit):
        """Mostly computed on the spot, so that it may share a kernel with its use."""
        index = self.tensor(shape, WHOLES).long() % limit
        return index if self.pick(True, True, False) else index.flip(tuple(range(index.ndim)))

    def method(self, names, x, *args, **kwargs):
        """In its plain form, in place, or with `out`."""
        name, form = self.pick(*names.split()), self.pick("plain", "plain", "in place", "out")
        if self.leaves is None and form == "in place" and 0 not in x.stride():
            return getattr(x, name + "_", getattr(x, name))(*args, **kwargs)
        result = getattr(x, name)(*args, **kwargs)
        if self.leaves is None and form == "out" and hasattr(torch, name):
            out = self.tensor(result.shape, [result.dtype], writable=True)
            if address(out) not in map(address, tensors([x, args])):
                return getattr(torch, name)(x, *args, **kwargs, out=out)
        return result


def apart(other, x):
    """What a step gives whose operand partly overlaps its target is undefined."""
    return other.clone() if other.numel() and address(other) == address(x) else other


STEPS, WEIGHTS = [], []


def step(weight, gradient_share=0.0):
    def register(function):
        function.gradient_share = gradient_share
        STEPS.append(function)
        WEIGHTS.append(weight)

    return register


@step(6, 0.2)
def unary(p):
    names = "neg reciprocal rsqrt sign sgn abs sqrt floor ceil exp log log1p tanh sigmoid erf relu"
    return p.method(f"{names} clone square isnan logical_not bitwise_not cos", p.tensor())


@step(8, 0.2)
def binary(p):
    names = "add sub mul div maximum minimum copysign lt le gt ge eq ne logical_and logical_or"
    x = p.tensor()
    return p.method(f"{names} clamp_min clamp_max", x, x if p.pick(*range(9)) < 1 else p.operand(x))


@step(2)
def whole_numbers(p):
    x = p.tensor(dtypes=WHOLES)
    if p.pick(True, False):
        return p.method("bitwise_and bitwise_or bitwise_xor", x, p.operand(x, dtypes=WHOLES))
    return p.method("remainder", x, p.pick(3, -1, -4, 1, p.beside(x, WHOLES[:3]) | 1))


@step(5, 0.2)
def compound(p):
    x, number = p.tensor(), p.pick(*NUMBERS)
    return p.pick(
        lambda: p.method("add sub", x, p.operand(x), alpha=number),
        lambda: torch.rsub(x, p.operand(x), alpha=number),
        lambda: p.method("addcmul addcdiv", x, p.beside(x), p.beside(x), value=number),
        lambda: p.method("lerp", x, p.like(x), p.pick(number, p.like(x))),
        lambda: p.method("clamp", x, p.pick(None, number), p.pick(*NUMBERS)),
        lambda: p.method("clamp", x, p.beside(x), p.pick(None, p.beside(x))),
        lambda: p.method("pow", x, p.pick(0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7, p.beside(x, FLOATS))),
        lambda: p.pick(2, 0.5, 1) ** p.tensor(dtypes=FLOATS),
        lambda: torch.where(p.beside(x, [torch.bool]), x, p.operand(x)),
        lambda: torch.where(p.beside(x) > 0, x, x * 2, out=torch.empty_like(x)),
        lambda: p.method("masked_fill", x, p.beside(x) > 0, p.pick(number, p.like(x, ()))),
    )()


@step(3, 0.1)
def cast(p):
    x, dtype = p.tensor(), p.pick(*FLOATS[-2:], *WHOLES)
    if x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        # A cast of what does not fit is undefined.
        x = torch.where(x.isnan(), 0, x * 3).clamp(0 if dtype == torch.uint8 else -99, 99)
    return x.to(dtype)


@step(4)
def assign(p):
    x = p.tensor(writable=True)
    source = p.beside(x, FLOATS + WHOLES if x.is_floating_point() else WHOLES)
    return p.pick(
        lambda: x.copy_(source),
        lambda: x.fill_(p.pick(*NUMBERS, p.like(x, ()))),
        x.zero_,
        lambda: x[1:].copy_(x[:-1] * 2),
        lambda: x.mT.add_(x.mT.sum(-1, keepdim=True).to(x.dtype)),
        lambda: torch._foreach_add_([x], [p.like(x)], alpha=2),
        lambda: torch._foreach_mul_([x, p.input([3], x.dtype)], p.pick(2, [3, 2], p.like(x, ()))),
        lambda: torch._foreach_lerp_([x], [p.like(x)], 0.25),
        lambda: torch._foreach_addcmul_([x], [p.like(x)], [p.like(x)], p.pick(2, [3])),
        lambda: torch._foreach_copy_([x], [p.like(x)]),
    )()


@step(3)
def constant(p):
    x, number = p.tensor(), p.pick(*NUMBERS)
    return p.pick(
        lambda: p.pick(torch.zeros, torch.ones)(x.shape, dtype=x.dtype),
        lambda: p.pick(torch.zeros_like, torch.ones_like)(x),
        lambda: p.pick(x.new_zeros, x.new_ones)(p.shape()),
        lambda: [torch.full(x.shape, number), torch.full_like(x, number), x.new_full([2], number)],
        lambda: torch.arange(p.pick(*p.sizes), dtype=x.dtype),
        lambda: torch.tensor(number).add_(x.sum()),
        lambda: torch.tensor([1.0, 2.0]).mul_(p.tensor([2], FLOATS)),
    )()


@step(6, 0.2)
def reduction(p):
    x, keepdim = p.tensor(), p.pick(True, False)
    return p.pick(
        lambda: p.pick(x.sum, x.mean, x.amax, x.amin)(p.dims(x), keepdim),
        lambda: p.pick(x.sum, x.mean, x.max, x.min, x.argmax, x.argmin)(),
        lambda: p.pick(x.max, x.min, x.argmax, x.argmin)(p.dim(x), keepdim),
        lambda: x.sum(p.dims(x), dtype=p.pick(*FLOATS[-2:])),
        lambda: torch.linalg.vector_norm(x, p.pick(2, 2, 1), p.dims(x), keepdim),
        lambda: p.method("cumsum", x, p.dim(x)),
    )()


@step(5, 0.25)
def product(p):
    dtypes = [p.pick(*FLOATS, torch.int64)]
    rows, inner, columns = (p.pick(*p.sizes) for _ in range(3))
    batch = p.pick([], [], [1], [2], [3])
    a, b = (p.tensor([*batch, *shape], dtypes) for shape in ([rows, inner], [inner, columns]))
    if p.pick(True, False):
        return p.pick(lambda: a @ b, lambda: a @ b[..., 0], lambda: a[0] @ b[..., 0])()
    bias = p.tensor(p.pick([*batch, rows, columns], [columns], [rows, 1], []), dtypes)
    factors = {"beta": p.pick(1, 1, 0, 2), "alpha": p.pick(1, 1, -3)}
    return p.method(
        "baddbmm" if batch else "addmm", bias, apart(a, bias), apart(b, bias), **factors
    )


@step(4, 0.6)
def activation(p):
    x = p.tensor(dtypes=FLOATS)
    inplace = {"inplace": p.leaves is None and 0 not in x.stride() and p.pick(True, False)}
    return p.pick(
        lambda: p.pick(F.relu, F.silu, F.selu, F.relu6)(x, **inplace),
        lambda: p.pick(F.leaky_relu, F.elu)(x * 1, p.pick(0.2, 1.0), inplace=p.pick(True, False)),
        lambda: F.hardtanh(x, -0.5, 1, **inplace),
        lambda: F.gelu(x, approximate=p.pick("none", "none", "tanh")),
        lambda: F.softplus(x, p.pick(1, 2), p.pick(20, 1)),
        lambda: p.pick(x.softmax, x.log_softmax)(p.dim(x)),
        lambda: p.pick(x.tanh, x.sigmoid)(),
    )()


@step(3, 0.6)
def layer(p):
    x = p.tensor(dtypes=FLOATS, least=1)
    shape, reduction = x.shape[-p.pick(1, 1, 2) :], p.pick("none", "mean", "sum")

    def maybe(shape):
        return p.like(x, shape) if p.pick(True, False) else None

    def batch_norm():
        x = p.tensor(p.shape(2, 2), FLOATS[:1])
        weight, bias = (p.like(x, x.shape[1:]).contiguous() for _ in range(2))
        running = [p.input(x.shape[1:], x.dtype).contiguous() for _ in range(2)]
        return F.batch_norm(x, *running, weight, bias, p.pick(True, True, False), 0.3, 0.1), running

    return p.pick(
        lambda: F.layer_norm(x, shape, maybe(shape), maybe(shape), 0.1),
        lambda: F.rms_norm(x, shape, maybe(shape), 0.1),
        batch_norm,
        lambda: F.mse_loss(x, p.like(x), reduction=reduction),
        lambda: F.huber_loss(x, p.like(x), reduction=reduction, delta=0.7),
    )()


@step(3, 0.4)
def rearrange(p):
    x = p.tensor(least=1)
    dim = p.dim(x)
    longer = [*x.shape]
    longer[dim] = p.pick(*p.sizes)
    return p.pick(
        lambda: torch.cat([x, p.tensor(longer), x][: p.pick(1, 2, 3)], dim),
        lambda: torch.stack([x, p.tensor(x.shape)], dim),
        lambda: x.select(dim, p.pick(0, -1)),
        lambda: x[..., p.pick(None, 1, -2) : p.pick(None, -1, 99) : p.pick(1, 2, 3)],
        lambda: p.pick(x.flatten, x.contiguous)(),
        lambda: x.diagonal(),
    )()


@step(6, 0.2)
def lookup(p):
    x = p.tensor(least=1)
    dim, count = p.dim(x), p.pick(1, *p.sizes)
    some, slices = [p.pick(n, n, min(n, 1)) for n in x.shape], [*x.shape]
    some[dim] = slices[dim] = count
    limit = x.shape[dim]
    if not limit:
        return []
    return p.pick(
        lambda: p.method("gather", x, dim, apart(p.index(some, limit), x)),
        lambda: p.method("index_select", x, dim, p.index([count], limit)),
        lambda: p.method("scatter scatter_add", x, dim, p.index(some, limit), p.like(x, slices)),
        lambda: p.method("scatter", x, dim, p.index(some, limit), p.pick(1, 7)),
        lambda: p.method(
            "index_add index_copy", x, dim, p.index([count], limit), p.like(x, slices)
        ),
    )()


@step(4, 0.7)
def convolution(p):
    rng, axes = p.rng, p.pick(2, 2, 2, 1, 3)
    sides = [rng.randint(1, (40, 12, 4)[axes - 1]) for _ in range(axes)]
    batch, channels, filters = p.pick(1, 2, 3, 4), p.pick(1, 2, 3, 9), p.pick(1, 2, 5, 16, 17, 70)
    padding, stride, dilation = (
        [rng.choice(n) for _ in sides] for n in ([0, 0, 1, 2], [1, 2, 3], [1, 1, 2])
    )
    kernel = [rng.randint(1, min(side, 4)) for side in sides]
    if p.pick(True, False):
        x = p.tensor([batch, channels, *sides], FLOATS[:1])
    else:
        x = frames(p, [batch, channels, *sides])
    weight, bias = (p.like(x, shape) for shape in ([filters, channels, *kernel], [filters]))
    convolve = getattr(F, f"conv{axes}d")
    result = convolve(x, weight * 0.3, p.pick(bias, bias, None), stride, padding, dilation)
    return result.relu_() if p.pick(True, False) else result


def frames(p, shape):
    """Floats that are made of bytes, as a batch of images is."""
    pool = p.input([5, *shape[2:]], torch.uint8)
    x = pool.index_select(0, p.index([shape[0] * shape[1]], 5)).unflatten(0, shape[:2])
    if len(shape) == 4 and p.pick(True, False):
        x = randomly_shifted(x, p.pick(1, 2), torch.default_generator)
    mean = p.input(p.pick(shape[1:], shape[-1:], shape), torch.float32)
    x = p.pick(lambda: x, lambda: x.roll(1, 0), lambda: x[:1].expand(shape))()
    scaled = ((x - mean) / 64).clamp_(max=3)
    p.pick(lambda: None, lambda: None, lambda: pool.add_(1), lambda: mean.neg_(), scaled[0].neg_)()
    return scaled


@step(2, 0.6)
def pooling(p):
    rng = p.rng
    x = p.tensor([p.pick(1, 2), p.pick(1, 3, 17), rng.randint(1, 7), p.pick(2, 5, 8, 37)], FLOATS)
    kernel = p.pick(2, 3, [1, 3], [3, 2])
    options = kernel, p.pick(None, 1, 2, 2, [3, 1]), p.pick(0, 0, 1, [0, 1])
    pads, ceil_mode = [rng.randint(0, 3) for _ in range(4)], p.pick(False, False, True)
    return p.pick(
        lambda: F.max_pool2d(x, *options, ceil_mode=ceil_mode),
        lambda: F.max_pool2d(x, *options, p.pick(1, 1, 2), ceil_mode, return_indices=True),
        lambda: F.avg_pool2d(x, *options, ceil_mode, p.pick(True, False), p.pick(None, None, 3)),
        lambda: F.pad(x, pads, p.pick("replicate", "constant")),
    )()


@step(1)
def adam(p):
    size, dtype = p.pick(*p.sizes), p.pick(*FLOATS)
    state = [p.input([size], dtype).clone() for _ in range(4)]
    count = p.input([], torch.uint8).float() + 1
    p.pick(torch._fused_adam_, torch._fused_adamw_)(
        *([each] for each in (*state[:3], state[3].abs_())),
        [],
        [count],
        lr=p.pick(0.1, torch.tensor(0.2)),
        beta1=0.8,
        beta2=0.99,
        weight_decay=p.pick(0.0, 0.2),
        eps=1e-3,
        amsgrad=False,
        maximize=p.pick(False, False, True),
    )
    return state


@step(3, 0.3)
def through_torch(p):
    x = p.tensor(least=1)
    return p.pick(
        lambda: torch.fft.rfft(x.float().nan_to_num(0, 0, 0)).conj().imag,
        lambda: x.sort(dim=p.dim(x), stable=True),
        lambda: x.flip(p.dim(x)),
        lambda: x.bfloat16().float(),
        lambda: torch.empty(x.shape).normal_(),
        lambda: torch.rand_like(x),
        lambda: p.method("tril", x),
        lambda: F.smooth_l1_loss(x, p.like(x), reduction=p.pick("none", "mean")),
        lambda: x[p.index([2], len(x))] if len(x) else [],
        lambda: F.pad(x, (1, 2)),
        lambda: x.logsumexp(p.dim(x)),
    )()


def fill(inputs, seed):
    """With ties and zeros in some programs, and with NaN and infinities in a few."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    has_ties, has_specials = rng.random() < 0.3, rng.random() < 0.15
    for x in inputs:
        values = torch.randn(len(x), generator=generator) * 1.5
        if x.is_floating_point():
            x.copy_(values.round() if has_ties else values)
            x[rng.randrange(len(x))] = rng.choice(SPECIALS) if has_specials else 1
        else:
            x.copy_(values > 0 if x.dtype == torch.bool else (values * 4).long())


class Rounding(TorchDispatchMode):
    """Moves each result by a few units in the last place, as another order of sums might. It
    scrambles those that torch leaves undefined, and the signs of zero and of NaN."""

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)
        self.cancels = bool(seed % 2)

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.native_layer_norm.default:  # It rounds its mean, on the way.
            noise = torch.randn(args[0].shape, generator=self.generator) * 1e-7
            args = args[0] + args[0] * noise, *args[1:]
        result = op(*args, **(kwargs or {}))
        operation = Operation(op, args, kwargs or {}, [result])
        if any(name in str(op) for name in FINITE_ONLY) and is_unbounded(operation.inputs):
            for x in operation.written:
                other = torch.tensor(SPECIALS)[torch.randint(5, x.shape, generator=self.generator)]
                x.data.copy_(other)
        for x in operation.written if operation.computes else ():
            if x.is_floating_point() and x.numel() and 0 not in x.stride():
                size = x.detach().nan_to_num(0, 0, 0).abs()
                noise = torch.randn(x.shape, generator=self.generator) * 3e-7
                # Inputs are of size 1, so what is as small as their error may be an exact 0.
                is_zero = (size < 3 * noise.abs()) & x.isfinite() & self.cancels
                x.data.add_(noise * (size + size.median())).masked_fill_(is_zero, 0)
                x.data.copy_(torch.where((x == 0) | x.isnan(), x.copysign(noise), x))
        return result


def is_unbounded(values):
    return not all(each.isfinite().all() for each in values)


def differences(found, wanted):
    """For each tensor, where it differs."""

    def differs(got, want):
        if not want.is_floating_point():
            return got != want
        return ~torch.isclose(got, want, TOLERANCE, TOLERANCE, equal_nan=True)

    return [differs(*pair) for pair in zip(found, wanted, strict=True)]


def judge(seed, target):
    """`agrees`, or `unstable` where it differs only in elements that rounding decides in torch's
    own results too, such as the floor of an inexact sum, or `refused` where a run would be eager.
    Otherwise it raises."""
    function = Program(seed)

    def outcome(run):
        fill(function.inputs, seed)
        torch.manual_seed(seed)
        first = [each.clone() for each in run()]
        return [*first, *(each.clone() for each in (*run(), *function.inputs))]

    def rounded(trial):
        with Rounding(trial):
            return function()

    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        function()
        try:
            with mock.patch.object(staging, "MIN_ITEM_BYTES", 1):
                replay = record(function, target)
        except NotReplayableError:
            return "refused"
        found, wanted = outcome(replay), outcome(function)
        wrong, verdict = differences(found, wanted), "agrees"
        for trial in range(40):
            if not any(each.any() for each in wrong):
                return verdict
            unstable = differences(outcome(partial(rounded, trial)), wanted)
            wrong, verdict = [a & ~b for a, b in zip(wrong, unstable, strict=True)], "unstable"
    pairs = [(got[at], want[at]) for got, want, at in zip(found, wanted, wrong, strict=True)]
    got, want = next(pair for pair in pairs if len(pair[0]))
    steps = [getattr(each, "__code__", each) for each in function.log]
    steps = [f"line {s.co_firstlineno}" if hasattr(s, "co_name") else s for s in steps]
    raise AssertionError(f"{got[:4].tolist()} for torch's {want[:4].tolist()} in {steps}")


@contextmanager
def unused_rules():
    """Gives the names of all rules, and takes each out when it is used."""
    unused = set(RULES)

    def noting(name, rule):
        return lambda *args, **kwargs: unused.discard(name) or rule(*args, **kwargs)

    with mock.patch.dict(RULES, {name: noting(name, rule) for name, rule in RULES.items()}):
        yield unused


@contextmanager
def own_code(make_jit=jit.Jit):
    """Keeps these kernels out of the user's cache, and frees them afterwards."""
    with (
        mock.patch.object(jit.ObjectCache, "write"),
        mock.patch.multiple(program, jit_for=cache(make_jit), _programs={}, _kernels={}),
    ):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--neon", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    verdicts, seeds = Counter(), range(args.first, args.first + args.count)
    with ExitStack() as stack:
        targets, make_jit, unused = host_targets(), jit.Jit, stack.enter_context(unused_rules())
        if args.neon:
            from tests.learner.emulation import NEON, emulated

            targets, make_jit = [NEON], stack.enter_context(emulated())
        for start in range(0, len(seeds), 250):
            with own_code(make_jit):
                for seed in seeds[start : start + 250]:
                    target = targets[seed % len(targets)]
                    try:
                        verdicts[judge(seed, target)] += 1
                    except Exception as error:
                        verdicts["fails"] += 1
                        print(f"Seed {seed} on {target.name}: {error!r}", flush=True)
            print(dict(verdicts), flush=True)
    print("Rules that no program used:", ", ".join(sorted(unused)) or "none")
    raise SystemExit(bool(verdicts["fails"]))


if __name__ == "__main__":
    main()
