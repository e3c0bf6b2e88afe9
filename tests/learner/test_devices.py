"""The GPU path, as far as a machine without one can run it."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from repertory.learner import values
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.recording.cuda import REHEARSALS, capture
from tests.card import emulated_card
from tests.card.runtime import Graph
from tests.learner.support import IMAGE, VECTOR, make_learner, same, trained

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


def first_updates(name, **options):
    """The card, with what has happened on it from the first survey on."""
    with emulated_card() as card:
        learner, _ = make_learner(name, device="cuda", graphs=False, target_period=2, **options)
        card.waits.clear()
        assert learner.step(4) == 4
    return card


@pytest.mark.parametrize(
    ("name", "resident"), [*((name, 0.5) for name in ALGORITHMS), ("sac", None), ("rainbow", 0.0)]
)
def test_surveys_draws_and_updates_stay_on_the_device_and_never_wait(name, resident):
    options = {"leaves": (VECTOR, IMAGE), "resident": resident, "bf16": bool(resident)}
    card = first_updates(name, batches=4, **options)
    assert (card.waits, card.strays) == ([], [])


def test_a_stray_cpu_tensor_and_a_wait_in_an_update_are_caught(monkeypatch):
    def with_factor(factor, loss=values.td_loss):
        monkeypatch.setattr(values, "td_loss", lambda *args: loss(*args) * factor(args[0]))
        return first_updates("td3", resident=0.0)

    assert "aten.mul.Tensor" in with_factor(lambda q: torch.ones(())).strays
    assert len(with_factor(lambda q: q.max().item()).waits) == 4
    with pytest.raises(RuntimeError, match="same device"):
        with_factor(lambda q: torch.ones(q.shape))


def test_bf16_takes_the_wide_products_both_ways_and_leaves_values_in_float32():
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if (name := op.overloadpacket.__name__) in PRODUCTS:
                is_wide = "conv" in name or min(*args[-1].shape[-2:], *args[-2].shape[-2:]) >= 64
                seen.add((is_wide, args[1].dtype))
            return op(*args, **(kwargs or {}))

    seen = set()
    sizes = {"hidden": (64, 64), "batch_size": 64, "resident": 0.0, "leaves": (VECTOR, IMAGE)}
    with Products():
        learner = trained("sac", 1, bf16=True, graphs=False, **sizes)
    assert {dtype for is_wide, dtype in seen if not is_wide} == {torch.float32}
    assert (True, torch.bfloat16) in seen
    exact = trained("sac", 1, graphs=False, **sizes)
    assert learner.metrics() != exact.metrics()
    assert learner.metrics() == pytest.approx(exact.metrics(), rel=0.02, abs=1e-3)
    recorded = trained("sac", 3, bf16=True, **sizes)
    assert recorded.update.enabled and not same(
        recorded.state(), trained("sac", 3, **sizes).state()
    )


def test_a_learner_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        learner = trained("td3", resident=0.5)
        parts = [weakref.ref(part) for part in (learner, learner.update, learner.source.copy)]
        del learner
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("fault", [None, "raises", "breaks silently"])
def test_a_capture_leaves_cuda_as_it_found_it(fault):
    def function():
        calls.append((bool(card.capture), card.sync_mode, gc.isenabled()))
        if card.capture and fault:
            card.capture.is_broken = True
            if fault == "raises":
                raise RuntimeError("the first cause")
        return torch.ones(2, device="cuda")

    with emulated_card() as card:
        generator, calls = torch.Generator("cuda"), []
        if fault:
            with pytest.raises(RuntimeError, match="first" if fault == "raises" else "previous"):
                capture(function, generator)
        else:
            launch, result = capture(function, generator)
            launch()
            assert result.tolist() == [1, 1]
        assert torch.cuda.current_stream() is torch.cuda.default_stream() and gc.isenabled()
    assert calls == [(False, 2, True)] * REHEARSALS + [(True, 0, False)]
    assert not (card.capture or card.runtime.open_pools or card.sync_mode)
    assert not (generator.is_captured or card.default_generator.is_captured)


@pytest.mark.cuda
def test_graphs_share_a_pool_and_keep_their_results():
    x, generator = torch.ones(3, device="cuda"), torch.Generator("cuda")
    for _ in range(2):  # The first pool has ended with its graphs.
        first, doubled = capture(lambda: (x + 1).clone(), generator)
        second, tripled = capture(lambda: x * 3, generator)
        second()
        first()
        assert (doubled.tolist(), tripled.tolist()) == ([2] * 3, [3] * 3)
        assert first.__self__.pool() == second.__self__.pool()
        del first, second
        gc.collect()


def test_a_learners_graphs_have_one_stream_and_one_pool():
    with emulated_card() as card:
        learner = trained("td3", 2, device="cuda", launch_updates=2)
    (graphs,) = card.runtime.pools.values()
    assert len(graphs) == len(learner.update._recordings) > 1
    assert len({graph().stream for graph in graphs}) == 1


@pytest.mark.parametrize("version", ["2.13.0+cu130", "2.14.0a0+4fdf77b", "3.0.0"])
def test_graphs_draw_afresh_with_and_without_register_generator_state(version, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    with emulated_card() as card:
        if not version.startswith("2.13"):
            monkeypatch.delattr(Graph, "register_generator_state")
            card.runtime.registers_lazily = True
        generator = torch.Generator("cuda")
        launch, noise = capture(
            lambda: torch.rand(1, device="cuda", generator=generator), generator
        )
        assert len({launch() or noise.item() for _ in range(3)}) == 3


@pytest.mark.cuda
@pytest.mark.parametrize("graphs", [False, True])
def test_tf32_is_on_in_a_gpus_updates_alone(graphs, monkeypatch):
    matmul, loss, seen = torch.backends.cuda.matmul, values.td_loss, set()
    before = matmul.fp32_precision
    monkeypatch.setattr(values, "td_loss", lambda *args: seen.add(matmul.allow_tf32) or loss(*args))
    trained("ddpg", 1, device="cuda", graphs=graphs, launch_updates=1)
    assert seen == {True} and (matmul.fp32_precision, matmul.allow_tf32) == (before, False)
    trained("ddpg", 1, graphs=False)
    assert seen == {True, False}
