"""Users' code gives what eager torch gives, and its present state is what is saved."""

import copy
import functools
import random
import re
import time

import numpy as np
import pytest
import torch

from repertory.learner.acting import ActingPolicy
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.recording.tape import UsersTape
from tests.card import emulated_card
from tests.learner import awkward
from tests.learner.support import make_learner, same, spec_for

UPDATES = 300
# With Adam's usual epsilon, a gradient that is only rounding noise makes a whole step.
SMOOTH = {"optimizer_kwargs": {"eps": 1e-3}, "activation": "tanh"}
OPTIONS = {"hidden": (4,), "target_period": 3, "resident": 0.0} | SMOOTH


def learner_for(name, **options):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    reference = f"{awkward.__name__}:{name}"
    if issubclass(getattr(awkward, name), torch.nn.Module):
        return make_learner("dqn", policy=reference, **OPTIONS | options)[0]
    return make_learner(reference, **OPTIONS | options)[0]


def train(learner, updates):
    goal = learner.updates + updates
    while learner.updates < goal:
        learner.step(min(20, goal - learner.updates))
    return learner


def assert_close(learner, eager):
    found, wanted = learner.state(), eager.state()
    assert found.keys() == wanted.keys()
    for name, array in found.items():
        np.testing.assert_allclose(array, wanted[name], rtol=1e-3, atol=1e-4, err_msg=name)
    assert learner.metrics() == pytest.approx(eager.metrics(), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(("name", "cause"), awkward.CASES.items(), ids=awkward.CASES)
def test_awkward_code_gives_eagers_weights_and_metrics(name, cause, monkeypatch, caplog):
    learners = []
    for graphs in True, False:
        monkeypatch.setattr(awkward, "GAIN", 1.0)
        learner = train(learner_for(name, graphs=graphs), awkward.LATE)
        monkeypatch.setattr(awkward, "GAIN", 2.0)
        learners.append(train(learner, UPDATES - awkward.LATE))
    learner, eager = learners
    if cause is awkward.FAST:
        assert not caplog.messages
        assert sum(each.uses for each in learner.update._recordings.values()) >= 95
        assert_close(learner, eager)
    else:
        (line,) = caplog.messages
        assert re.search(f"^Updates run eagerly.*{cause}", line), line
        assert learner.update.method == "eager torch"
        if name in ("MakesAGenerator", "ReadsWhatAnotherUpdateLeft"):  # Some updates are compiled.
            assert_close(learner, eager)
        else:
            assert same(learner.state(), eager.state()) and learner.metrics() == eager.metrics()


def test_a_value_that_no_watch_can_see_is_found_by_a_later_check(monkeypatch, caplog):
    clock = functools.partial(time.monotonic)  # C calls C, which the interpreter does not report.
    ends = clock() + 1e6
    monkeypatch.setattr(awkward.Calibrates, "bonus", lambda self, batch: float(clock() < ends))
    learner = train(learner_for("Calibrates"), 60)
    assert learner.update.enabled
    monkeypatch.setattr(learner.update._python, "change", lambda: None)
    ends = 0
    assert not train(learner, 400).update.enabled
    assert "not the same each time" in caplog.text


def test_a_hook_that_the_algorithm_does_not_lead_to_is_not_trusted(caplog):
    with torch.nn.modules.module.register_module_forward_hook(lambda *args: None):
        assert not train(learner_for("FollowsAGlobal"), 9).update.enabled
    assert "called from outside" in caplog.text


@pytest.mark.parametrize("name", ["KeepsItsLastRewards", "DrawsFromTorch", "CountsInAClosure"])
def test_the_path_for_a_gpu_undoes_the_calls_that_a_capture_makes(name, monkeypatch):
    monkeypatch.setattr(awkward, "LATE", 20)
    with emulated_card():
        learner = learner_for(name, device="cuda", launch_updates=2)
        state = train(learner, 40).state()
        # A graph would freeze the number that `DrawsFromTorch` draws on the CPU.
        assert learner.update.enabled == (name == "KeepsItsLastRewards")
        assert same(state, train(learner_for(name, device="cuda", graphs=False), 40).state())


def test_a_cpu_tensor_is_an_obstacle_on_a_gpu():
    count = torch.zeros(())
    with UsersTape(0, torch.device("cuda")) as tape:
        count += 1
    assert "not on the learner's device" in tape.obstacle


@pytest.mark.parametrize("name", ["RebindsABuffer", "RebindsAnAttribute"])
def test_actors_get_the_present_value_of_what_was_rebound(name):
    learner = train(learner_for(name, average_rate=1), 30)
    policy = ActingPolicy(spec_for("dqn"), learner.settings)
    policy.load(learner.weights())
    torso, obs = learner.algorithm.policy.module.torso.eval(), {"vector": torch.randn(3, 5)}
    assert torso.centre.all()
    torch.testing.assert_close(policy.network.torso(obs), torso(obs))


@pytest.mark.parametrize(
    "name",
    [
        *("RebindsABuffer", "RebindsAnAttribute", "RebindsATensor", "CountsInAnAttribute"),
        *("CountsInNumpy", "ResetsItsNetwork", "ClipsWeightsThroughData", "Calibrates"),
    ],
)
def test_a_resumed_learner_goes_on_from_the_present_state(name, monkeypatch):
    monkeypatch.setattr(awkward, "LATE", 20)
    first, second = (learner_for(name, graphs=False, resident=None) for _ in range(2))
    second.restore(train(first, 32).state())
    second.source._samples.rng = copy.deepcopy(first.source._samples.rng)
    assert same(train(first, 8).state(), train(second, 8).state())
    of_one_life = dict.fromkeys(("largest_reward", "q_bound", "weight_change"))
    assert first.metrics() | of_one_life == second.metrics() | of_one_life


@pytest.mark.parametrize("name", ["ResetsItsNetwork", "ClipsWeightsThroughData"])
def test_the_published_average_follows_weights_that_have_moved_to_new_memory(name, monkeypatch):
    monkeypatch.setattr(awkward, "LATE", 5)
    learner = train(learner_for(name, average_rate=1), 9)
    before = learner.weights()
    published = train(learner, 1).weights()
    for key, tensor in learner.algorithm.policy.module.state_dict().items():
        np.testing.assert_array_equal(published[f"policy.{key}"], tensor)
        assert (published[f"policy.{key}"] != before[f"policy.{key}"]).any()


def test_constants_and_batches_in_attributes_are_not_published():
    plain = learner_for("FollowsAGlobal").weights().keys()
    for name in "HasALargeConstant", "RebindsAnAttribute":
        assert learner_for(name).weights().keys() == plain
    assert train(learner_for("KeepsItsFeatures"), 9).weights().keys() == plain


@pytest.mark.parametrize("resident", [None, 0.5])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_users_network_is_replayed_from_the_first_update_in_every_algorithm(name, resident):
    learner, _ = make_learner(name, policy="tests.networks:Policy", resident=resident)
    if resident:
        learner.source.copy.take_priorities(0)
    recordings = train(learner, 6).update._recordings
    assert sum(each.uses for each in recordings.values()) == 6
