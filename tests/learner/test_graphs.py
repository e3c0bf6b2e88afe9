"""Recorded updates, on the CPU and on a GPU."""

import numpy as np
import pytest
import torch

from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.recording.tape import Tape
from repertory.learner.tuning.made_up import made_up_tail
from tests.learner.support import IMAGE, VECTOR, make_learner, same, spec_for, trained

CASES = [(name, leaves) for name in ALGORITHMS for leaves in [(VECTOR,), (VECTOR, IMAGE)]]
OPTIONS = {"batches": 4, "target_period": 3, "max_grad_norm": 1, "layer_norm": True}
# The emulated card is slow. It takes short launches, and each algorithm in one of the six ways.
HAS_GPU = torch.cuda.is_available()
ON_GPU = {"device": "cuda", "launch_updates": None if HAS_GPU else 2}
WAYS = [(leaves, alpha) for alpha in (None, 0.0, 0.5) for leaves in [(VECTOR,), (VECTOR, IMAGE)]]
GPU_CASES = [
    (name, *way)
    for number, name in enumerate(ALGORITHMS)
    for way in (WAYS if HAS_GPU else [WAYS[number % len(WAYS)]])
]


@pytest.mark.parametrize(("name", "leaves"), CASES)
def test_a_tape_gives_the_same_results_as_eager_autograd(name, leaves, monkeypatch):
    monkeypatch.setenv("REPERTORY_KERNELS", "torch")  # Compiled ones round in their own way.
    taped = trained(name, 12, leaves=leaves, **OPTIONS)
    eager = trained(name, 12, leaves=leaves, graphs=False, **OPTIONS)
    assert taped.update.enabled
    assert same(taped.state(), eager.state())
    assert taped.metrics() == eager.metrics()


def made(name, calls, **options):
    """A learner that has made exactly these numbers of updates, one after another."""
    learner, _ = make_learner(name, **OPTIONS | options)
    for updates in calls:
        while updates:
            updates -= learner.step(updates)
    assert learner.updates == sum(calls)
    return learner


@pytest.mark.parametrize(("name", "resident"), [("td3", 0.0), ("rainbow", 0.5), ("sac", None)])
def test_long_launches_in_any_calls_equal_single_eager_updates(name, resident, monkeypatch):
    monkeypatch.setenv("REPERTORY_KERNELS", "torch")
    options = {"leaves": (VECTOR, IMAGE), "resident": resident, "batches": 8}
    launched = made(name, [1, 13, 3, 23], launch_updates=4, **options)
    eager = made(name, [1] * 40, graphs=False, **options)
    assert max(map(len, launched.update._recordings)) == 4
    assert same(launched.state(), eager.state())
    assert launched.metrics() == eager.metrics()


def test_updates_are_recorded_before_any_row_has_come(monkeypatch):
    learner, _ = make_learner("td3", resident=0.5, target_period=3)
    assert len(learner.source.copy) == 0
    monkeypatch.setattr("repertory.learner.recording.recorded.compile_tape", None)
    assert learner.step(12) == 12
    assert learner.update.enabled


def test_a_gradient_that_is_only_rounding_noise_passes_the_check():
    assert trained("td3", policy="tests.networks:Normalized", resident=0.0).update.enabled


@pytest.mark.parametrize(("name", "leaves"), CASES)
def test_a_step_never_waits_for_a_tensors_value(name, leaves, monkeypatch):
    learner, _ = make_learner(name, leaves=leaves, graphs=False, **OPTIONS | {"batches": 8})
    learner.step()
    for escape in "numpy", "tolist", "cpu":  # These bypass the dispatcher, and so the tape.
        monkeypatch.setattr(torch.Tensor, escape, None)
    with Tape() as tape:
        assert all(learner.step() for _ in range(7))
    assert tape.obstacle is None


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


@pytest.mark.parametrize("resident", [None, 0.5])
@pytest.mark.parametrize("module", ["Branching", "ThroughNumpy"])
def test_an_update_that_cannot_be_replayed_warns_and_runs_eagerly(module, resident, caplog):
    options = {"policy": f"tests.networks:{module}", "resident": resident}
    learner = trained("ddpg", **options)
    assert "Updates run eagerly" in caplog.text
    assert same(learner.state(), trained("ddpg", graphs=False, **options).state())


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "leaves", "resident"), GPU_CASES)
def test_a_cuda_graph_gives_the_same_results_as_eager_updates(name, leaves, resident):
    options = {"leaves": leaves, "resident": resident, "batches": 12} | ON_GPU
    graphed = made(name, [12], **options)
    eager = made(name, [12], graphs=False, **options).state()
    assert graphed.update.enabled
    for key, array in graphed.state().items():
        np.testing.assert_allclose(array, eager[key], atol=1e-4, rtol=1e-3, err_msg=key)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["sac", "dqn"])
def test_an_offline_penalty_fades_inside_a_cuda_graph(name):
    def state(env_steps, **options):
        learner = made(name, [4], resident=0.0, conservatism=100, **ON_GPU, **options)
        learner.follow_run(1, env_steps=env_steps)
        assert learner.step(4) == 4 and learner.update.enabled == options.get("graphs", True)
        return np.concatenate([a.ravel() for k, a in learner.state().items() if "policy" in k])

    faded = state(10**7)
    np.testing.assert_allclose(faded, state(10**7, graphs=False), atol=1e-4, rtol=1e-3)
    assert not np.allclose(faded, state(0), atol=1e-4, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ALGORITHMS if HAS_GPU else ["td3", "rainbow"])
def test_cuda_steps_do_not_synchronise(name):
    learner, replay = make_learner(name, **OPTIONS | ON_GPU)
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
@pytest.mark.parametrize("resident", [0.0, 0.5])
def test_taking_in_rows_and_drawing_them_do_not_synchronise(resident):
    learner = made("rainbow", [1, 40], leaves=(VECTOR, IMAGE), resident=resident, **ON_GPU)
    tail = made_up_tail(spec_for("rainbow", (VECTOR, IMAGE)), 100)._replace(oldest=100, first=300)
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.source.copy.append(0, tail)
        assert all(learner.step(16) for _ in range(8))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("module", ["Branching", "BreaksCaptures"])
def test_a_module_that_synchronises_falls_back_on_cuda(module, caplog):
    assert trained("td3", policy=f"tests.networks:{module}", **ON_GPU).metrics()
    assert "Updates run eagerly" in caplog.text
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert trained("td3", **ON_GPU).update.enabled


@pytest.mark.cuda
def test_dropout_and_batch_norm_replay_on_cuda():
    states = []
    for graphs in True, False:
        torch.manual_seed(0)
        learner = trained("td3", 8, policy="tests.networks:Fancy", graphs=graphs, **ON_GPU)
        assert learner.update.enabled == graphs
        states.append(learner.weights())
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


@pytest.mark.cuda
def test_bf16_products_can_be_captured():
    sizes = {"hidden": (64, 64), "leaves": (VECTOR, IMAGE), "resident": 0.0}
    assert made("sac", [12], bf16=True, **sizes | ON_GPU).update.enabled


@pytest.mark.cuda
def test_state_moves_between_devices():
    on_gpu, (on_cpu, _) = trained("sac", **ON_GPU), make_learner("sac")
    on_cpu.restore(on_gpu.state())
    assert same(on_cpu.weights(), on_gpu.weights())
