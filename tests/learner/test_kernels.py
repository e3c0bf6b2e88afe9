"""Compiled kernels against eager torch and autograd, on every instruction set that runs here."""

import itertools
import math
import re
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from repertory.learner.recording.compiler import program
from repertory.learner.recording.compiler.fusion import Kernel
from repertory.learner.recording.compiler.jit import Jit
from repertory.learner.recording.compiler.program import NativeRun, generate, plan_kernels
from repertory.learner.recording.compiler.targets import INSTRUCTION_SETS, host_targets
from repertory.learner.recording.operations import tensors
from repertory.learner.recording.playback import record
from repertory.learner.recording.tape import Tape
from tests.learner.support import make_learner

HOST = host_targets()[0]
# NEON's tiles can be checked with any CPU's instructions.
_NEON = INSTRUCTION_SETS["neon"]._replace(triple=HOST.triple, cpu=HOST.cpu, features=HOST.features)
TARGETS = list(dict.fromkeys([*host_targets(), _NEON]))
every_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
SPECIALS = [0.0, -0.0, 1e-42, 1e-30, -1e-6, 0.3, -0.9, 1, -1, 17, -21, 88.5, -100, 1e30, -1e30]
SPECIALS += [math.inf, -math.inf, math.nan]


def draw(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def with_gradients(function):
    """Also gives the gradient of a weighted sum of its result, for each float input."""

    def run(*inputs):
        leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
        result = function(*leaves)
        weights = (torch.arange(result.numel()) % 5 - 1.5).view(result.shape)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return result.detach(), torch.autograd.grad(result, wanted, weights)

    return run


def check(function, inputs, target=HOST, compiled=True, **tolerances):
    """Records on zeros, and replays on the inputs."""
    blanks = [torch.zeros_like(tensor) for tensor in inputs]
    replay = record(partial(function, *blanks), target)
    assert all(isinstance(step, NativeRun) for step in replay.steps) == compiled, replay.steps
    for blank, tensor in zip(blanks, inputs, strict=True):
        blank.copy_(tensor)
    found, copies = replay(), [tensor.clone() for tensor in inputs]
    tolerances = {"rtol": 2e-5, "atol": 2e-5} | tolerances
    expected = function(*copies)
    torch.testing.assert_close((found, blanks), (expected, copies), equal_nan=True, **tolerances)
    return found


def count_kernels(function):
    with Tape() as tape:
        result = function()
    plan = plan_kernels(tape.operations, tensors(result))
    assert all(isinstance(step, Kernel) for step in plan)
    return len(plan)


@every_target
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 7, 5), (5, 7, 1), (5, 1, 7), (2, 2, 2), (13, 17, 3), (33, 35, 83)]
)
def test_dense_layers_and_their_gradients(target, sizes):
    rows, inputs, outputs = sizes
    single = draw((rows, inputs), (outputs, inputs), (outputs,))
    check(with_gradients(lambda x, w, b: F.linear(x, w, b).relu_()), single, target)

    def ensemble(x, w, b):
        return torch.baddbmm(b, x.expand(3, -1, -1), w).relu()

    shapes = (rows, inputs), (3, inputs, outputs), (3, 1, outputs)
    check(with_gradients(ensemble), draw(*shapes), target)


@every_target
def test_products_of_any_layout(target):
    layouts = [lambda t: t[:19, :19], lambda t: t[:19, :19].T, lambda t: t[1::2, 2::2]]
    for left, right in itertools.product(layouts, repeat=2):

        def product(a, b, left=left, right=right):
            return torch.addmm(a[0, :19], left(a), right(b), beta=2, alpha=-3)

        check(product, draw((39, 40), (39, 40)), target, atol=1e-4)


@pytest.mark.parametrize(
    ("threads", "side", "compiled"), [(2, 256, True), (4, 256, False), (4, 64, True)]
)
def test_large_products_go_to_blas_where_there_are_threads_for_it(
    threads, side, compiled, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check(lambda a, b: (a @ b).relu(), draw(*[(side, side)] * 2), compiled=compiled, atol=1e-3)


UNARY = {
    "exp": torch.exp,
    "erf": torch.erf,
    "log": torch.log,
    "log1p": torch.log1p,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "reciprocal": torch.reciprocal,
    "abs": torch.abs,
    "neg": torch.neg,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "square": torch.square,
    "power": lambda x: x**1.7,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "hardtanh": F.hardtanh,
    "elu": F.elu,
    "silu": F.silu,
    "softplus": partial(F.softplus, beta=2),
    "clamp": lambda x: x.clamp(-0.5, 2),
    "clamp_max": lambda x: x.clamp_max(0.2),
}
# Their error is small against 1, and not against a small result.
ABSOLUTE = {"gelu": F.gelu}


@pytest.mark.parametrize("name", UNARY | ABSOLUTE)
def test_elementwise_functions_and_their_gradients(name):
    function = (UNARY | ABSOLUTE)[name]
    check(with_gradients(function), [3 * draw((7, 19))[0]])
    sweep = torch.logspace(-12, 1.9, 999)
    # torch's own GELU of infinity depends on the CPU.
    specials = [x for x in SPECIALS if name != "gelu" or not math.isinf(x)]
    values = torch.cat([torch.tensor(specials), sweep, -sweep])
    check(function, [values], rtol=1e-6, atol=2e-6 if name in ABSOLUTE else 1e-37)


@every_target
def test_a_chain_of_broadcast_and_strided_steps(target):
    def chain(x, row, column, scalar):
        y = torch.addcmul(x[:, 1::2], row, column, value=0.5).sub(scalar, alpha=2)
        y = torch.lerp(y, x[:, :-1:2], column.sigmoid()) / (1 + row.abs())
        y = torch.where(y > 0, torch.maximum(y, row), torch.minimum(3 - y, column))
        return torch.cat([y.T, torch.stack([row, -row], 1)], 1).masked_fill(row[:, None] > 1, 7)

    check(with_gradients(chain), draw((5, 43), (21,), (5, 1), ()), target)


@every_target
def test_integers_bytes_and_booleans(target):
    def mixed(x, pixels, count):
        whole = (x * 40).long()
        flags = (whole > 2.5) & ~(pixels <= 100) | (x.double() == 0)
        wrapped = whole % 7, whole.remainder(count), whole % -1, (whole * 3 - 1).int(), pixels + 200
        return pixels / 255, pixels.clone(), flags, flags.sum(0), flags.amax(1), *wrapped

    pixels = torch.arange(3 * 75, dtype=torch.uint8).view(3, 75)
    check(lambda x, p: mixed(x, p, torch.full((), -5)), [*draw((3, 75)), pixels], target)


@every_target
@pytest.mark.parametrize("dim", [0, 1, 2, (0, 2)])
def test_reductions_along_each_axis(target, dim):
    def reductions(x):
        found = [x.sum(dim), x.mean(dim, keepdim=True), x.amax(dim), x.amin(dim), x.sum(), x.max()]
        found.append(torch.linalg.vector_norm(x, dim=dim))
        if isinstance(dim, int):
            found += [x.argmax(dim), x.argmin(dim), *x.min(dim), x.cumsum(dim)]
        return found

    (x,) = draw((3, 21, 67))
    check(reductions, [x.round()], target)  # With ties.
    x[1, 20, 66] = x[2, 3, 0] = math.nan
    check(reductions, [x], target)


LAYERS = {
    "softmax": lambda x, w, b: (x * 30).softmax(-1) @ w + b[0],
    "softmax over rows": lambda x, w, b: (x * w + b).softmax(0),
    "cross-entropy": lambda x, w, b: -((w + b).softmax(0) * (x * 30).log_softmax(-1)).sum(-1),
    "LayerNorm": lambda x, w, b: F.layer_norm(x + 3, w.shape, w, b),
    "plain LayerNorm": lambda x, w, b: F.layer_norm(x * w + b, w.shape),
    "RMSNorm": lambda x, w, b: F.rms_norm(x + b, w.shape, w),
    "BatchNorm": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
    "unit sphere": lambda x, w, b: F.normalize(x * w + b, dim=1),
    "residual": lambda x, w, b: x + F.silu(F.layer_norm(x, w.shape, w, b)),
    "mse": lambda x, w, b: F.mse_loss(x, (w + b).expand_as(x)),
    "huber": lambda x, w, b: F.huber_loss(x, (w + b).expand_as(x), reduction="none", delta=0.7),
    "minimum": lambda x, w, b: (x * w + b).min(0).values,
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shape", [(3, 3), (19, 51), (5, 133)])
def test_layers_and_their_gradients(name, shape):
    inputs = draw(shape, shape[1:], shape[1:])
    check(with_gradients(LAYERS[name]), inputs, atol=2e-4)
    inputs[0][-1, -1] = math.nan
    assert check(LAYERS[name], inputs, atol=2e-4).isnan().any()


def test_batch_norm_keeps_its_running_statistics():
    def train(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.3)

    check(train, draw((9, 21), (21,), (21,)))


@every_target
@pytest.mark.parametrize("dim", [0, 1])
def test_gathers_and_scatters_with_repeated_indices(target, dim):
    generator = torch.Generator().manual_seed(0)
    index, rows = torch.randint(9, (9, 21), generator=generator), torch.tensor([8, 0, 3, 3, 5])

    def moves(x, index, rows):
        picked = x.index_select(dim, rows)
        added = x.scatter_add(dim, index, x * 2).index_add(dim, rows, picked)
        return added.gather(dim, index) + picked.sum()

    check(with_gradients(moves), [*draw((9, 21)), index, rows], target, atol=1e-4)

    def writes(x, index, rows):
        x.index_copy_(dim, rows[:3], x.index_select(dim, rows[2:]) + 1)
        return x.scatter(dim, index, x * 2), x.scatter(dim, index[:2, :2], 7.0)

    check(writes, [*draw((9, 21)), index, rows], target)


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
def test_an_index_out_of_range_raises_and_touches_no_other_memory(bad):
    memory, index = torch.zeros(3, 5), torch.zeros(20, dtype=torch.int64)
    reads = record(lambda: memory[1].gather(0, index), HOST)
    writes = record(lambda: memory[1].scatter_add_(0, index, torch.ones(20)), HOST)
    index[17] = bad
    for replay in reads, writes:
        with pytest.raises(IndexError):
            replay()
    assert not memory[::2].any()


@pytest.mark.parametrize("size", [1, 37, 4099])
@pytest.mark.parametrize("kernel", [torch._fused_adam_, torch._fused_adamw_])
@pytest.mark.parametrize("step", [1, 1000])
def test_adam_and_polyak_steps(size, kernel, step):
    def update(weight, grad, mean, square, target, copy, count):
        options = {"lr": 0.1, "beta1": 0.8, "beta2": 0.99, "weight_decay": 0.2, "eps": 1e-3}
        state = [weight], [grad], [mean], [square.abs_()], [], [count.add_(1)]
        kernel(*state, **options, amsgrad=False, maximize=False)
        target.lerp_(weight, 0.02)
        return copy.lerp_(weight, 1) == weight

    inputs = [*draw(*[(size,)] * 6), torch.tensor(step - 1.0)]
    assert check(update, inputs).all()
    inputs[1][-1] = math.nan
    assert not check(update, inputs)[-1]


def test_writes_through_overlapping_views_keep_their_order():
    def shifts(x):
        before = x[:, 1:] * 2
        x[:, :-1] = before
        x[1:].mul_(x[:-1].clone())
        x.copy_(x.T + x.sum(0))
        return before + x[:, 1:], (x @ x).add_(x.T), x.copy_(x @ x)

    check(shifts, draw((21, 21)), rtol=1e-3, atol=1e-2)


@every_target
def test_a_gather_of_one_element_takes_an_index_from_its_own_kernel(target):
    table = torch.arange(10.0)
    check(lambda x: table.index_select(0, (x * 10).long()), [torch.tensor([0.75])], target)


@every_target
@pytest.mark.parametrize("length", [5, 17, 18, 33])
def test_idle_lanes_of_a_division_stay_out_of_its_sum(target, length):
    check(lambda x, y: (ratio := x / y, ratio.sum()), draw((length,), (length,)), target)


def test_a_step_in_place_computes_in_the_wider_integers():
    inputs = [torch.tensor([3, 200], dtype=torch.uint8), torch.tensor([-2, 300])]
    check(lambda x, y: x.clamp_(min=y), inputs, compiled=False)


def test_a_view_that_is_negated_lazily_keeps_its_sign():
    check(lambda x: torch.fft.rfft(x).conj().imag * 2, draw((3, 8)), compiled=False)


def test_steps_with_no_compiled_form_run_through_torch_in_between():
    def network(x, kernel, weight):
        features = F.conv2d(x * 2, kernel, groups=2).relu().flatten(1)
        return F.gelu(features @ weight, approximate="tanh").sort(1).values.cos()[[2, 0]] + 1

    inputs = draw((3, 2, 5, 5), (4, 1, 3, 3), (36, 7))
    check(with_gradients(network), inputs, compiled=False, atol=1e-3)


@pytest.mark.parametrize("is_fill", [True, False])
def test_random_numbers_are_torchs_own_and_are_drawn_before_the_kernels(is_fill):
    generator, (x,) = torch.Generator(), draw((5, 7))
    normal = torch.Tensor.normal_ if is_fill else torch.normal

    def noisy():
        y = x.exp() + normal(x.clone() if is_fill else x, generator=generator)
        return y.sum(0) * torch.empty(7).uniform_(generator=generator)

    replay = record(noisy, HOST)
    generator.manual_seed(1)
    found = [replay().clone() for _ in range(2)]
    generator.manual_seed(1)
    torch.testing.assert_close(found, [noisy(), noisy()])
    assert [isinstance(step, NativeRun) for step in replay.steps] == [False] * (not is_fill) + [
        True
    ]


def test_a_tape_is_compiled_once_for_any_memory_and_each_replay_keeps_its_own(monkeypatch):
    def layer(x, w):
        return ((x @ w).softmax(1).cos() @ w.T).sum(0)

    inputs = [draw((9, 20), (20, 30), seed=seed) for seed in range(2)]
    first = record(partial(layer, *inputs[0]), HOST)
    monkeypatch.setattr(program, "plan_kernels", None)
    second = record(partial(layer, *inputs[1]), HOST)
    for x, _ in inputs:
        x.neg_()
    torch.testing.assert_close([first(), second()], [layer(*each) for each in inputs])


def test_kernels_that_share_code_would_each_have_generated_it(monkeypatch):
    texts, load = defaultdict(list), program._load

    def noting(kernel, target):
        code_address, division, views = load(kernel, target)
        own = generate(kernel, target)
        texts[code_address].append(own.text())
        for view, wanted in zip(views, own.arguments, strict=True):
            assert view == wanted or is_panel(kernel, view, wanted)
        assert division == own.division
        return code_address, division, views

    def is_panel(kernel, view, wanted):
        others = {each.buffer for each in (*kernel.reads, *kernel.writes)}
        is_private = others.isdisjoint([view.buffer, wanted.buffer])
        return is_private and view.buffer.size_bytes == wanted.buffer.size_bytes

    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(program, "_load", noting)
    assert make_learner("rainbow", resident=0.5)[0].update.enabled
    assert {len(set(same)) for same in texts.values()} == {1}
    assert sum(map(len, texts.values())) > 1.5 * len(texts)


def test_tapes_that_differ_in_any_detail_get_code_of_their_own():
    variants = [
        lambda x, y: x[:4] * 0.0 * y[:4],
        lambda x, y: x[:4] * -0.0 * y[:4],
        lambda x, y: x[:4] * 2.0 * y[:4],
        lambda x, y: x[:4] * 2.0 * x[:4],
        lambda x, y: x[:4] * 2.0 * y[1:5],
        lambda x, y: x[:4] * 2.0 * y[::2],
        lambda x, y: x[:4] * 2.0 * y[:1],
        lambda x, y: x[:4] * 2.0 * y[:4].view(torch.int32),
        lambda x, y: x[:4] * 2.0 + y[:4],
        lambda x, y: torch.add(x[:4] * 2.0, y[:4], alpha=3),
        lambda x, y: [twice := x[:4] * 2.0, twice + y[:4]][0],
    ]
    inputs = draw((8,), (8,))
    for variant in variants:
        assert torch.equal(check(variant, inputs).signbit(), variant(*inputs).signbit())


def test_epilogues_and_chains_are_fused_and_unused_results_dropped():
    x, weight, bias = draw((9, 20), (30, 20), (30,))
    assert count_kernels(lambda: F.linear(x, weight, bias).relu()) == 1
    assert count_kernels(lambda: ((x * 2).tanh() + x).square().sum(1)) == 1
    assert count_kernels(lambda: [x @ weight.T, x + 1][1]) == 1


@pytest.mark.parametrize("target", INSTRUCTION_SETS.values(), ids=lambda target: target.name)
def test_code_is_generated_for_each_instruction_set_with_its_own_vectors(target):
    layer = with_gradients(lambda x, w: F.layer_norm(x @ w.T, [37]).softmax(1))
    inputs = draw((9, 20), (37, 20))
    with Tape() as tape:
        result = layer(*inputs)
    plan = plan_kernels(tape.operations, tensors(result))
    jit = Jit(target)
    sources = [generate(kernel, target).text() for kernel in plan]
    assert all(jit.compile(source).startswith(b"\x7fELF") for source in sources)
    assembly = jit.machine.emit_assembly(jit.parse(sources[0]))
    multiply = {"AVX-512": r"vfmadd.*zmm", "AVX2": r"vfmadd.*ymm", "SSE2": "mulps", "NEON": "fmla"}
    assert re.search(multiply[target.name], assembly)
