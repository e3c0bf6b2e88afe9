"""Tapes of whole updates and of acting: compiled, and through torch where LLVM is not usable."""

import os
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

from repertory.learner.acting import ActingPolicy, RolloutPolicy
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.learner import Learner
from repertory.learner.recording.compiler import jit, program
from repertory.learner.recording.compiler.jit import Jit, ObjectCache
from repertory.learner.recording.compiler.listing import TIMED_REPLAYS
from repertory.learner.recording.compiler.program import NativeRun
from repertory.learner.recording.compiler.rules.registry import RULES
from repertory.learner.recording.compiler.targets import host_targets
from repertory.learner.recording.operations import torch_steps
from repertory.learner.recording.playback import NotReplayableError, find_target, record
from repertory.learner.recording.tape import Tape
from repertory.learner.tuning.made_up import resident_replay
from repertory.protos.data import Recency, blank_rows
from repertory.protos.support.errors import InputError
from tests.learner.support import (
    BATCH,
    CASES,
    make_learner,
    same,
    settings_for,
    spec_for,
    trained,
)

OPTIONS = {"batches": 4, "target_period": 3, "max_grad_norm": 1, "layer_norm": True}
WIDE = {"hidden": (128, 128), "batch_size": 128, "batches": 128 // BATCH}


def assert_close_to_eager(name, updates, **options):
    # With Adam's usual epsilon, a gradient that is only rounding noise makes a whole step.
    options["optimizer_kwargs"] = {"eps": 1e-3}
    learners = []
    for graphs in True, False:
        torch.manual_seed(0)
        learners.append(trained(name, updates, graphs=graphs, **options))
    compiled, eager = learners
    assert compiled.update.enabled
    expected = eager.state()
    for key, array in compiled.state().items():
        np.testing.assert_allclose(array, expected[key], atol=1e-5, rtol=1e-4, err_msg=key)
    assert compiled.metrics() == pytest.approx(eager.metrics(), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(("name", "leaves"), CASES)
def test_compiled_updates_equal_eager_autograd(name, leaves):
    assert_close_to_eager(name, 12, leaves=leaves, **OPTIONS)


@pytest.mark.parametrize(
    ("name", "draws"),
    [
        *((name, {"alpha": 0.5}) for name in ALGORITHMS),
        ("td3", {}),
        ("dqn", {}),
        ("sac", {"recency": Recency(100, 0.75)}),
    ],
)
def test_an_update_and_its_sampling_are_one_native_call(name, draws):
    spec = spec_for(name)
    source = resident_replay(spec, BATCH, 1000, **draws)
    learner = Learner(spec, settings_for(name, layer_norm=True), source, seed=0)
    assert learner.update._recordings
    for recording in learner.update._recordings.values():
        (native,) = recording.replay.steps
        assert isinstance(native, NativeRun)
    assert learner.step(4) == 4
    assert learner.update.enabled


@pytest.mark.parametrize("name", ["td3", "sac", "d4pg", "dqn"])
def test_compiled_updates_of_wide_networks_equal_eager_autograd(name):
    assert_close_to_eager(name, 4, **WIDE)


def test_a_users_network_with_dropout_and_batch_norm_is_compiled_too():
    assert_close_to_eager("td3", 8, policy="tests.networks:Fancy", critic="tests.networks:Critic")


@pytest.mark.parametrize("name", ["td3", "sac", "d4pg", "dqn"])
def test_without_llvm_torch_replays_wide_networks_to_the_bit(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    assert "torch's kernels, which are slower: LLVM is not usable here" in find_target()[1]
    taped, eager = (trained(name, 4, graphs=graphs, **WIDE) for graphs in (True, False))
    assert taped.update.enabled
    assert same(taped.state(), eager.state())


@pytest.mark.parametrize(("kernels", "tolerance"), [("torch", 0), ("", 1e-5)])
@pytest.mark.parametrize(("name", "leaves"), CASES)
def test_a_taped_policy_acts_as_a_plain_one_through_new_weights_and_noise_scales(
    name, leaves, kernels, tolerance, monkeypatch
):
    monkeypatch.setenv("REPERTORY_KERNELS", kernels)
    learner, _ = make_learner(name, leaves=leaves, graphs=False, lr=0.1, average_rate=1)
    spec, rng = spec_for(name, leaves), np.random.default_rng(0)
    policies = [kind(spec, learner.settings) for kind in (ActingPolicy, RolloutPolicy)]
    actions = [], []
    for scale in 1, 1, 1, 0, 0, 0, 2, 2:
        learner.step()
        blanks = {part: blank_rows(spec, 7)[f"obs.{part}"] for part in spec.shapes}
        obs = {part: rng.uniform(0, 3, b.shape).astype(b.dtype) for part, b in blanks.items()}
        for policy, own in zip(policies, actions, strict=True):
            policy.load(learner.weights())
            own.append(policy.act(obs, scale))
    np.testing.assert_allclose(*actions, rtol=0, atol=tolerance)


@pytest.mark.parametrize("target", [None, host_targets()[0]])
def test_a_tape_drops_constants_but_not_those_that_are_then_changed(target):
    x = torch.ones(2)
    with Tape() as tape:
        (function := lambda: torch.zeros_like(x).add_(x * (torch.ones(2) * 3)))()
    replay = record(function, target)
    x.fill_(2)
    replay()
    assert (replay().tolist(), len(torch_steps(tape.operations)) < 5) == ([6, 6], True)


@pytest.mark.parametrize("name", ["td3", "sac", "rainbow"])
@pytest.mark.parametrize("draws", [{"alpha": 0.5}, {"recency": Recency(100, 0.75)}])
def test_drawing_ahead_for_many_updates_changes_no_bit(name, draws):
    spec = spec_for(name)
    sources = (resident_replay(spec, BATCH, 1000, **draws) for _ in range(2))
    settings = settings_for(name, layer_norm=True)
    singly, at_once = (Learner(spec, settings, source, seed=0) for source in sources)
    assert sum(singly.step() for _ in range(29)) == at_once.step(29) == 29
    assert same(singly.state(), at_once.state())


@pytest.mark.parametrize("read", [float, bool, torch.nonzero, lambda t: t[t > 0]])
def test_a_tape_notices_each_way_to_wait_for_a_value(read):
    with pytest.raises(NotReplayableError, match="waits for the values"):
        record(lambda: read(torch.ones(1)), None)


def test_a_gradient_that_is_a_symbolic_zero_is_traced_as_a_real_one():
    x = torch.ones(3, requires_grad=True)
    with Tape() as tape:
        (grad,) = torch.autograd.grad(x.sgn().sum(), x)
    assert tape.obstacle and not grad._is_zerotensor() and not grad.any()


def test_a_check_that_torch_makes_is_replayed():
    matrix = torch.eye(2)
    replay = record(lambda: torch.linalg.cholesky(matrix), host_targets()[0])
    matrix.neg_()
    with pytest.raises(torch.linalg.LinAlgError):
        replay()


@pytest.mark.parametrize("fault", ["raises", "miscompiles"])
def test_a_policy_and_a_learner_fall_back_alike(fault, monkeypatch, caplog):
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setitem(RULES, "relu", RULES["neg"] if fault == "miscompiles" else lambda *_: 1 / 0)
    learner, eager = (trained("td3", 8, graphs=graphs) for graphs in (True, False))
    assert same(learner.state(), eager.state())
    assert caplog.text.count("Updates run eagerly") == 1
    policies = [kind(spec_for("td3"), learner.settings) for kind in (ActingPolicy, RolloutPolicy)]
    for obs in np.random.default_rng(0).normal(size=(8, 7, 5)).astype(np.float32):
        np.testing.assert_array_equal(*(policy.act({"vector": obs}) for policy in policies))
    assert caplog.text.count("Policies run eagerly") == 1


def test_a_policy_without_graphs_compiles_nothing(monkeypatch, caplog):
    monkeypatch.setattr("repertory.learner.recording.recorded.Tape", None)
    policy = RolloutPolicy(spec_for("td3"), settings_for("td3"), graphs=False)
    assert policy.act({"vector": np.ones((7, 5), np.float32)}).shape == (7, 3)


@pytest.mark.parametrize("wanted", ["1", "llvm"])
def test_a_switch_prints_each_kernel_with_its_source_and_time(wanted, monkeypatch, capsys):
    monkeypatch.setenv("REPERTORY_SHOW_KERNELS", wanted)
    x = torch.ones(3, 4)
    replay = record(lambda: (x @ x.T + 2).cos().sum(1), host_targets()[0])
    for _ in range(2 * TIMED_REPLAYS):
        torch.testing.assert_close(replay(), (x @ x.T + 2).cos().sum(1))
    printed = capsys.readouterr().err
    assert re.findall(r"\d µs  (\w+)", printed) == ["kernel", "torch", "kernel"]
    assert "s1 = product(t0, t0)" in printed
    assert "aten.cos" in printed and ("define i1 @kernel" in printed) == (wanted == "llvm")


def test_an_instruction_set_can_be_chosen_if_this_cpu_has_it(monkeypatch):
    plainest = host_targets()[-1]
    monkeypatch.setenv("REPERTORY_KERNELS", plainest.name)
    assert trained("dqn").update.method == f"kernels compiled for {plainest.name}"
    monkeypatch.setenv("REPERTORY_KERNELS", "AltiVec")
    with pytest.raises(InputError, match=f"it can be .*{plainest.name} or torch"):
        make_learner("dqn")


SOURCE = "define i32 @kernel() { ret i32 7 }"


def test_code_is_compiled_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "user_cache_path", lambda name: tmp_path)
    compiled, compile_once = [], Jit.compile
    monkeypatch.setattr(Jit, "compile", lambda *args: compiled.append(1) or compile_once(*args))
    assert all(Jit(host_targets()[0]).load(SOURCE) for _ in range(2))
    assert len(compiled) == 1
    (file,) = (tmp_path / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert Jit(host_targets()[0]).load(SOURCE)
    assert Jit(host_targets()[0]._replace(name="other")).load(SOURCE)
    assert len(compiled) == 3


def test_the_cache_is_bounded_and_need_not_be_writable(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "MAX_CACHED_KERNELS", 4)
    for number in range(9):
        ObjectCache(tmp_path).write(str(number), b"code")
        os.utime(tmp_path / str(number), (number, number))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["6", "7", "8"]
    blocked = ObjectCache(tmp_path / "8" / "kernels")
    blocked.write("name", b"code")
    assert blocked.read("name") is None


def test_code_is_compiled_for_a_user_with_no_home(monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert Jit(host_targets()[0]).load(SOURCE)


@pytest.mark.slow
def test_a_bare_process_with_a_cold_cache_gives_the_same_bits_as_one_that_reads_it(
    tmp_path, monkeypatch
):
    """It has no compiler on its path, and can import no Ray, gRPC or Gymnasium."""
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'grpc', 'gymnasium', 'google']));"
        "import numpy, repertory.learner.tuning.__main__, tests.conftest;"
        "import tests.learner.test_graphs as tests;"
        "learner = tests.trained('sac', 9); assert learner.update.enabled;"
        "assert 'torch._dynamo' not in sys.modules;"
        "numpy.savez(sys.argv[1], **learner.state())"
    )
    env = os.environ | {"PATH": "", "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, "-c", script, tmp_path / "cold.npz"]
    subprocess.run(command, env=env, check=True, timeout=120)
    (folder,) = tmp_path.glob("**/kernels")
    assert len(list(folder.iterdir())) > 20

    monkeypatch.setattr(jit, "user_cache_path", lambda name: folder.parent)
    monkeypatch.setattr(program, "jit_for", cache(Jit))
    monkeypatch.setattr(program, "_programs", {})
    monkeypatch.setattr(program, "_kernels", {})
    monkeypatch.setattr(Jit, "compile", None)
    warm = trained("sac", 9)
    assert warm.update.enabled
    with np.load(tmp_path / "cold.npz") as cold:
        assert same(warm.state(), dict(cold))
