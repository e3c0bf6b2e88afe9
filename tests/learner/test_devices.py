"""The GPU path, as far as a machine without one can run it."""

import gc
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import graphs
from repertory.learner import values
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.recording.cuda import REHEARSALS, capture
from repertory.learner.recording.playback import Replay
from tests.learner.support import IMAGE, VECTOR, make_learner, same, trained

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


class OnMetaOnly(TorchDispatchMode):
    """A CPU tensor in a graph is read once, at capture, even where CUDA accepts it."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        assert all(tensor.is_meta for tensor in tensors), f"{op} has a CPU tensor"
        return result


def update_on_meta(name, **options):
    """`meta` tensors have no values, so reading one fails too."""
    learner, _ = make_learner(name, device="meta", graphs=False, target_period=2, **options)
    learner._is_calibrated = True  # That alone reads values, once.
    learner.source.ready(0)
    with OnMetaOnly():
        assert learner.step(4) == 4


@pytest.mark.parametrize(
    ("name", "resident"), [*((name, 0.5) for name in ALGORITHMS), ("sac", None), ("rainbow", 0.0)]
)
def test_an_update_and_its_draw_stay_on_the_device(name, resident):
    update_on_meta(name, leaves=(VECTOR, IMAGE), resident=resident, batches=4, bf16=bool(resident))


@pytest.mark.parametrize("stray", [lambda: torch.ones(()), lambda: torch.arange(3)])
def test_a_missing_device_is_caught_on_meta(monkeypatch, stray):
    loss = values.td_loss
    monkeypatch.setattr(values, "td_loss", lambda *args: loss(*args) * stray().sum())
    with pytest.raises(AssertionError, match="has a CPU tensor"):
        update_on_meta("td3", resident=0.0)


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


class FakeGenerator:
    def __init__(self, state=None):
        self.state = state or SimpleNamespace(capturing=False)

    def clone_state(self):
        return FakeGenerator()

    def graphsafe_set_state(self, other):
        self.state = other.state


class FakeCuda:
    """Keeps the books as torch 2.11 does: a `capture_end` that fails closes none of them."""

    def __init__(self):
        self.default_generators = [FakeGenerator()]
        self.current = self.home = mock.Mock()
        self.sync_mode, self.is_capturing, self.is_broken, self.open_pools = 0, False, False, set()
        self._generators = [*self.default_generators]
        self.Stream, self.synchronize, self.replay = mock.Mock, mock.Mock(), mock.Mock()
        self.CUDAGraph = lambda: self
        self.current_stream = lambda: self.current
        self.current_device = lambda: 0
        self.graph_pool_handle = lambda: (0, 1)
        self.get_sync_debug_mode = lambda: self.sync_mode
        self.register_generator_state = self._generators.append

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    @contextmanager
    def stream(self, stream):
        self.current = stream
        try:
            yield
        finally:
            self.current = self.home

    def capture_begin(self, pool, capture_error_mode):
        assert self.current is not self.home
        self.is_capturing, self.open_pools = True, {pool}
        for generator in self._generators:
            generator.state.capturing = True

    def capture_end(self):
        self.is_capturing = False
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.open_pools = set()
        for generator in self._generators:
            generator.state.capturing = False


@pytest.mark.parametrize("fault", [None, "raises", "breaks silently"])
def test_a_capture_leaves_cuda_as_it_found_it(monkeypatch, fault):
    cuda, generator, calls = FakeCuda(), FakeGenerator(), []
    monkeypatch.setattr(torch, "cuda", cuda)
    end_pool = lambda device, pool: cuda.open_pools.remove(pool)  # noqa: E731
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end_pool, raising=False)

    def function():
        calls.append((cuda.is_capturing, cuda.sync_mode, gc.isenabled()))
        cuda.is_broken = cuda.is_capturing and bool(fault)
        if cuda.is_broken and fault == "raises":
            raise RuntimeError("the first cause")
        return len(calls)

    if fault:
        with pytest.raises(RuntimeError, match="first cause" if fault == "raises" else "previous"):
            capture(function, generator)
    else:
        assert capture(function, generator) == (cuda.replay, REHEARSALS + 1)
    assert calls == [(False, "error", True)] * REHEARSALS + [(True, 0, False)]
    assert cuda.current is cuda.home and gc.isenabled()
    assert not (cuda.is_capturing or cuda.open_pools)
    assert not any(each.state.capturing for each in (generator, *cuda.default_generators))


def test_the_command_for_a_gpu_fails_when_a_recording_is_wrong(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("REPERTORY_KERNELS", "torch")  # As on a GPU, nothing is compiled.
    monkeypatch.chdir(tmp_path)
    arguments = ["--check", "--only", "td3", "HalfCheetah"]
    graphs.main(arguments)
    assert "| True |" in capsys.readouterr().out
    monkeypatch.setattr(
        "repertory.learner.recording.recorded.compile_tape",
        lambda tape, result, target: Replay([], result),
    )
    with pytest.raises(SystemExit, match="td3 on HalfCheetah"):
        graphs.main(arguments)
