"""Whole inline runs that learn small tasks."""

import numpy as np
import pytest

import repertory
from repertory.learner.algorithms import ALGORITHMS
from repertory.store.journal import read_journal
from tests.envs import OBSERVATIONS, Match
from tests.system.support import LIVE_ALGORITHMS

pytestmark = pytest.mark.slow


def train(tmp_path, env, kwargs, algo, env_steps, **sections):
    config = repertory.Config(
        run={"dir": tmp_path, "inline": True, "env_steps": env_steps},
        env={"id": f"tests.envs:{env}", "kwargs": kwargs},
        algo={"hidden": (32, 32), "batch_size": 32, "lr": 0.003, "tau": 0.05, "target_period": 1}
        | algo,
        replay={"warmup_rows": 500, "capacity": 10_000, "save": False},
        pacing={"samples_per_insert": 8},
        eval={"every_env_steps": 10**6, "episodes": 30},
    )
    return repertory.train(config, quiet=True, **sections)


def until(mark):
    """Ends a run once an evaluation, and a second one of the same policy, reach this return."""
    return {"run": {"stop_return": mark}, "eval": {"every_env_steps": 256}}


def is_discrete(name):
    return ALGORITHMS[name].algorithm.actions != "continuous"


@pytest.mark.parametrize("name", LIVE_ALGORITHMS)
def test_each_algorithm_learns_a_task_that_needs_bootstrapping(tmp_path, name):
    algo = {"name": name, "n_step": 1, "gamma": 0.9}
    if "saturation_penalty" in ALGORITHMS[name].Settings.model_fields:
        # Values here are flat on each side of 0, so a policy that saturates early stays there.
        algo["saturation_penalty"] = 0.02
    assert train(tmp_path, "Corridor", {"discrete": is_discrete(name)}, algo, 4000).eval_return == 1


@pytest.mark.parametrize("name", ["td3", "sac", "d4pg"])
@pytest.mark.parametrize("pay", [1e-3, 1e3])
def test_the_best_action_in_uneven_bounds_is_learned_at_any_reward_scale(tmp_path, name, pay):
    train(tmp_path, "Target", {"pay": pay}, {"name": name}, 5000)
    action = repertory.load_policy(tmp_path).act(np.zeros(1, np.float32))
    assert (np.abs(action - [0.1, -9]) < [0.05, 0.4]).all(), action


@pytest.mark.parametrize(("ending", "value"), [("truncated", 10), ("both", 1 / 0.28)])
def test_only_termination_ends_the_bootstrap(tmp_path, ending, value):
    algo = {"name": "ddpg", "gamma": 0.9, "n_step": 1, "lr": 0.001, "batch_size": 128}
    train(tmp_path, "Constant", {"ending": ending}, algo, 8000, pacing={"samples_per_insert": 32})
    # With termination, one row in five has no future: Q = 1 + 0.8 · 0.9 · Q.
    assert read_journal(tmp_path / "metrics.jsonl")[-1]["q"] == pytest.approx(
        value, rel=0.02 if value == 10 else 0.15
    )


def score(run_dir, **kwargs):
    """Through the saved policy, with raw observations."""
    policy, env = repertory.load_policy(run_dir), Match(**kwargs)
    return np.mean([env.step(policy.act(env.reset(seed=seed)[0]))[1] for seed in range(30)])


@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_every_kind_of_observation_trains(tmp_path, observation):
    algo = {"name": "dqn", "lr": 0.001, "batch_size": 16, "average_rate": 0.5}
    # Updates on large images are slow, so fewer come between evaluations: 150 in all, not 500.
    steps, reuse = (1700, 2) if observation in ("rgb", "stacked") else (1500, 8)
    sections = until(1) | {"pacing": {"samples_per_insert": reuse}}
    train(tmp_path, "Match", {"observation": observation}, algo, steps, **sections)
    assert score(tmp_path, observation=observation) == 1


def test_continuous_control_from_an_image_and_a_vector_with_prioritised_shards(tmp_path):
    kwargs = {"observation": "mixed", "discrete": False}
    replay = {"prioritized": True, "shards": 2}
    train(tmp_path, "Match", kwargs, {"name": "sac"}, 3000, replay=replay, **until(0.95))
    assert score(tmp_path, **kwargs) > 0.9


@pytest.mark.parametrize("name", ["td3", "rainbow"])
def test_users_own_networks_train_and_load(tmp_path, name):
    algo = {"name": name, "policy": "tests.networks:Policy"}
    algo |= {} if is_discrete(name) else {"critic": "tests.networks:Critic"}
    train(tmp_path, "Match", {"discrete": is_discrete(name)}, algo, 4000)
    assert score(tmp_path, discrete=is_discrete(name)) > 0.9
