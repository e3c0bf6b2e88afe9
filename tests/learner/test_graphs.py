"""Recorded updates, on the CPU and on a GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from learner.algorithms import ALGORITHMS
from learner.recording.tape import Tape
from tests.learner.support import IMAGE, VECTOR, make_learner, same, trained

CASES = [(name, leaves) for name in ALGORITHMS for leaves in [(VECTOR,), (VECTOR, IMAGE)]]
OPTIONS = {"batches": 4, "target_period": 3, "max_grad_norm": 1, "layer_norm": True}


@pytest.mark.parametrize(("name", "leaves"), CASES)
def test_a_tape_gives_the_same_results_as_eager_autograd(name, leaves, monkeypatch):
    monkeypatch.setenv("REPERTORY_KERNELS", "torch")  # Compiled ones round in their own way.
    taped = trained(name, 12, leaves=leaves, **OPTIONS)
    eager = trained(name, 12, leaves=leaves, graphs=False, **OPTIONS)
    assert taped.update.enabled
    assert same(taped.state(), eager.state())
    assert taped.metrics() == eager.metrics()


@pytest.mark.parametrize(("name", "leaves"), CASES)
def test_a_step_never_waits_for_a_tensors_value(name, leaves, monkeypatch):
    learner, _ = make_learner(name, leaves=leaves, graphs=False, **OPTIONS | {"batches": 8})
    learner.step()
    for escape in "numpy", "tolist", "cpu":  # These bypass the dispatcher, and so the tape.
        monkeypatch.setattr(torch.Tensor, escape, None)
    with Tape():
        assert all(learner.step() for _ in range(7))


def test_dropout_batch_norm_and_frozen_layers_replay(monkeypatch):
    monkeypatch.setenv("REPERTORY_KERNELS", "torch")
    states = []
    for graphs in True, False:
        torch.manual_seed(0)
        learner = trained("td3", 8, policy="tests.networks:Fancy", graphs=graphs)
        assert learner.update.enabled == graphs
        states.append(learner.state())
    first = make_learner("td3", policy="tests.networks:Fancy")[0].state()
    assert same(*states)
    np.testing.assert_array_equal(
        states[0]["policy.body.net.0.weight"], first["policy.body.net.0.weight"]
    )
    assert states[0]["average.body.net.1.0.running_mean"].any()


@pytest.mark.parametrize("module", ["Branching", "ThroughNumpy"])
def test_an_update_that_cannot_be_replayed_warns_and_runs_eagerly(module, caplog):
    learner = trained("ddpg", policy=f"tests.networks:{module}")
    assert "Updates run eagerly" in caplog.text
    assert same(
        learner.state(), trained("ddpg", policy=f"tests.networks:{module}", graphs=False).state()
    )


@pytest.mark.slow
def test_the_learner_and_its_benchmark_need_no_ray_grpc_or_gymnasium():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'grpc', 'gymnasium', 'google']));"
        "import benchmarks.learner_updates, tests.conftest, tests.learner.test_graphs as tests;"
        "print(tests.trained('sac').updates)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "6\n"


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "leaves"), CASES)
def test_a_cuda_graph_gives_the_same_results_as_eager_updates(name, leaves):
    graphed = trained(name, 12, leaves=leaves, device="cuda", **OPTIONS)
    eager = trained(name, 12, leaves=leaves, device="cuda", graphs=False, **OPTIONS).state()
    assert graphed.update.enabled
    for key, array in graphed.state().items():
        np.testing.assert_allclose(array, eager[key], atol=1e-4, rtol=1e-3, err_msg=key)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ALGORITHMS)
def test_cuda_steps_do_not_synchronise(name):
    learner, replay = make_learner(name, device="cuda", **OPTIONS)
    for _ in range(12):
        learner.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(learner.step() for _ in range(12))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    learner.step()
    assert len(replay.priorities) == 6


@pytest.mark.cuda
def test_a_module_that_synchronises_falls_back_on_cuda(caplog):
    assert trained("ddpg", device="cuda", policy="tests.networks:Branching").updates == 6
    assert "Updates run eagerly" in caplog.text


@pytest.mark.cuda
def test_state_moves_between_devices():
    on_gpu, (on_cpu, _) = trained("sac", device="cuda"), make_learner("sac")
    on_cpu.restore(on_gpu.state())
    assert same(on_cpu.weights(), on_gpu.weights())
