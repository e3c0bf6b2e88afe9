"""Acting on the card of a simulator that gives tensors there."""

import numpy as np
import pytest

from repertory.actors.actor import Actor
from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.on_device import CHUNK_STEPS
from repertory.actors.settings import ExplorationSettings
from repertory.learner.acting import RolloutPolicy
from repertory.learner.learner import Learner
from repertory.learner.settings import SACSettings
from repertory.learner.tuning.made_up import resident_replay
from repertory.protos.support.settings import ReturnSettings
from tests.actors.support import ListWriter, evaluator, score
from tests.actors.test_batched import SHAPES, build, finished_rows, require_true_counts
from tests.card import emulated_card

ALGO = SACSettings(name="sac", hidden=(8,))


def policy_for(spec, seed=0):
    learner = Learner(spec, ALGO, resident_replay(spec, 1, 1), seed=seed, graphs=False)
    policy = RolloutPolicy(spec, ALGO, graphs=False)
    policy.load(learner.weights())
    return policy, learner.weights()


def actor_on(device, name="IsaacLab", exploration=None, env=None, **kwargs):
    env = {"critic_only": "critic"} | (env or {})
    envs = build(f"tests.batched_envs:{name}", env=env, device=device, **kwargs)
    settings = ExplorationSettings(**exploration or {"kind": "none", "scale": 0})
    explorer = Explorer(settings, envs.spec.actions, envs.size, np.random.default_rng(0))
    adder, writer = NStepAdder(ReturnSettings(n_step=2, gamma=0.5), envs.size), ListWriter()
    actor = Actor(envs, explorer, adder, writer)
    actor.policy = policy_for(envs.spec)[0]
    return actor, writer


def play(actor, steps, noise_scale=1.0):
    goal = actor.envs.env_steps + steps * actor.envs.size
    while (left := goal - actor.envs.env_steps) > 0:
        actor.step(0, noise_scale, left)


@pytest.mark.cuda
@pytest.mark.parametrize(("name", "kwargs", "keeps_final"), SHAPES)
def test_every_row_is_true_in_each_shape(name, kwargs, keeps_final):
    actor, writer = actor_on("cuda", name, {"kind": "pink", "hold_steps": 4}, **kwargs)
    play(actor, 40)
    assert actor.envs.env_steps == 240
    require_true_counts(finished_rows(actor, writer), 2, keeps_final)


@pytest.mark.cuda
def test_a_card_gives_the_cpus_rows_with_each_new_policy():
    def rows(device):
        actor, writer = actor_on(device, env={"action_bounds": (-1, 3)})
        play(actor, 20, noise_scale=0)
        actor.policy.load(policy_for(actor.envs.spec, seed=1)[1])
        play(actor, 20, noise_scale=0)
        return finished_rows(actor, writer)

    on_cpu, on_card = rows("cpu"), rows("cuda")
    for name, column in on_cpu.items():
        np.testing.assert_allclose(on_card[name], column, atol=1e-3)


def test_the_host_waits_once_for_a_chunk():
    with emulated_card() as card:
        actor, _ = actor_on("cuda")
        play(actor, 1)
        before = len(card.waits)
        play(actor, 3 * CHUNK_STEPS)
        assert len(card.waits) - before == 3


@pytest.mark.cuda
def test_a_fault_within_a_chunk_voids_the_steps_after_it():
    actor, writer = actor_on("cuda", poisoned_step=5)
    play(actor, 40)
    rows = finished_rows(actor, writer)
    assert len(actor.envs.faults) == 1 and all(np.isfinite(each).all() for each in rows.values())
    np.testing.assert_array_equal(rows["obs.vector"][:, :2], rows["next_obs.vector"][:, :2])


@pytest.mark.cuda
def test_what_cannot_act_on_the_card_says_so_and_goes_on(caplog):
    actor, writer = actor_on("cuda", env={"frame_stack": 2})
    play(actor, 10)
    assert "With env.frame_stack, the policy acts on the CPU" in caplog.text
    assert len(finished_rows(actor, writer)["reward"]) > 30


@pytest.mark.cuda
def test_an_evaluation_on_the_card_scores_each_copys_first_episode():
    judge = evaluator("tests.batched_envs:IsaacLab", 6, kwargs={"device": "cuda"})
    policy, _ = policy_for(build("tests.batched_envs:IsaacLab").spec)
    assert sorted(score(judge, policy).returns) == [10, 10, 28, 28, 28, 28]
