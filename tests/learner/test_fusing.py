"""Fused kernels for a GPU. The emulated card runs their IR on the CPU, thread by thread."""

import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
import torch

from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.recording.gpu import driver, launches
from repertory.learner.recording.gpu.lowering import GpuLowering
from repertory.learner.recording.gpu.program import FusedProgram
from repertory.learner.recording.operations import tensors
from repertory.learner.recording.playback import NotReplayableError, Replay
from repertory.learner.recording.tape import Tape
from tests.card import emulated_card
from tests.learner import random_programs
from tests.learner.support import same, trained
from tests.learner.test_graphs import GPU_CASES, HAS_GPU, made

# With Adam's usual epsilon, a gradient that is only rounding noise makes a whole step.
OPTIONS = {"device": "cuda", "target_period": 1, "optimizer_kwargs": {"eps": 1e-3}}
OPTIONS |= {"launch_updates": None if HAS_GPU else 1}
PROGRAMS = 60


def fused(function, target=None):
    with Tape() as tape:
        result = function()
    if tape.obstacle:
        raise NotReplayableError(tape.obstacle)
    return Replay([FusedProgram(tape.operations, tensors(result))], result)


def verdicts(seeds, monkeypatch):
    """Random programs make their tensors on the CPU, where the emulated card's kernels work too."""
    monkeypatch.setattr(GpuLowering, "device_type", "cpu")
    monkeypatch.setattr(random_programs, "record", fused)
    with emulated_card() as card:
        return Counter(random_programs.judge(seed, None) for seed in seeds), card.driver.sources


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "leaves", "resident"), GPU_CASES)
def test_fused_updates_give_the_same_results_as_eager_ones(name, leaves, resident):
    options = OPTIONS | {"leaves": leaves, "resident": resident, "batch_size": 48}
    calls = [10 if HAS_GPU else 4]
    learner = made(name, calls, fuse=True, **options)
    eager = made(name, calls, graphs=False, **options).state()
    assert learner.update.method == "CUDA graphs of fused kernels"
    tolerance = 1e-3 if HAS_GPU else 1e-5  # TF32 makes more of a difference in rounding.
    for key, array in learner.state().items():
        np.testing.assert_allclose(array, eager[key], 10 * tolerance, tolerance, err_msg=key)


def test_random_programs_agree_with_torch(monkeypatch):
    found, sources = verdicts(range(PROGRAMS), monkeypatch)
    assert found["agrees"] >= 0.95 * PROGRAMS and len(sources) > PROGRAMS


def test_a_wide_sac_update_takes_half_the_launches():
    def launches_of_an_update(fuse):
        sizes = {"hidden": (256, 256), "batch_size": 256, "resident": 0.0, "launch_updates": 1}
        with emulated_card() as card:
            learner = trained("sac", 1, device="cuda", fuse=fuse, **sizes)
            before, waits = card.launches, len(card.waits)
            learner.step()
            assert len(card.waits) == waits
            return card.launches - before

    assert launches_of_an_update(True) <= launches_of_an_update(False) / 2


@pytest.mark.cuda
def test_powers_of_a_constant_are_as_exact_as_torchs():
    exponents = torch.zeros(8, dtype=torch.float64, device="cuda")
    replay = fused(lambda: 0.999**exponents)
    exponents.copy_(torch.tensor([0, 1, 7, -300.5, 1e5, 1e9, -1e9, torch.nan]))
    assert isinstance(*replay.steps[0].steps, driver.Launch)
    torch.testing.assert_close(replay(), 0.999**exponents, rtol=1e-13, atol=0, equal_nan=True)


@pytest.mark.cuda
def test_independent_kernels_share_launches_as_far_as_their_arguments_fit(monkeypatch):
    monkeypatch.setattr(launches, "MAX_ARGUMENTS", 6)
    inputs = [torch.ones(size, device="cuda") for size in (1, 33, 200, 5, 7)]
    replay = fused(lambda: [2 * x for x in inputs])
    torch._foreach_add_(inputs, 1)
    assert [each.tolist() for each in replay()] == [[4] * len(x) for x in inputs]
    assert len(replay.steps[0].steps) == 2


def test_an_index_out_of_range_stops_the_card():
    with emulated_card():
        x, index = torch.ones(3, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda")
        replay = fused(lambda: x.gather(0, index))
        index += 3
        with pytest.raises(RuntimeError, match="trapped"):
            replay()


@pytest.mark.parametrize(
    ("call", "cause"),
    [("cuModuleLoadData", "cuModuleLoadData: 218"), ("cuLaunchKernel", "a replay differs")],
)
def test_kernels_that_fail_or_differ_give_way_to_the_plain_graph(call, cause, caplog):
    with emulated_card() as card:
        setattr(card.driver, call, lambda *_: 218 * (call == "cuModuleLoadData"))
        card.driver.cuGetErrorString = lambda *_: 1
        learner = trained("dqn", 3, fuse=True, **OPTIONS)
        assert learner.update.method == "CUDA graphs"
        assert same(learner.state(), trained("dqn", 3, graphs=False, **OPTIONS).state())
    (line,) = caplog.messages
    assert line.startswith(f"Updates run as plain CUDA graphs: cannot fuse them ({cause}")


@pytest.fixture(scope="module")
def ptx():
    with emulated_card() as card:
        for name in ALGORITHMS if HAS_GPU else ["rainbow"]:
            trained(name, 0, fuse=True, resident=0.5, **OPTIONS)
    return [*map(driver.to_ptx, card.driver.sources)]


def test_the_ptx_needs_no_library_and_no_stack(ptx):
    assert ptx and all(".visible .entry kernel(" in text for text in ptx)
    assert not any(word in text for text in ptx for word in (".extern", ".local"))


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs CUDA's ptxas")
def test_nvidias_assembler_takes_the_ptx(ptx, tmp_path):
    for text in ptx:
        (tmp_path / "kernel.ptx").write_text(text)
        subprocess.run(["ptxas", "-arch=sm_80", "kernel.ptx"], cwd=tmp_path, check=True, timeout=60)
