"""With `--env` alone, a task scores the same in any disguise, and ordinary tasks are solved."""

from functools import cache

import numpy as np
import pytest

import repertory

pytestmark = pytest.mark.slow

TASKS = "tests.ordinary_envs"
# Env steps, and the return of random play.
BUDGETS = {
    "Pendulum-v1": (24_000, -1200),
    "Chase-v0": (12_000, -45),
    "Thermostat-v0": (12_000, -75),
}
DISGUISES = {
    "reward units": {"pay": 1e-4},
    "observation and action units": {"obs_unit": 1e3, "action_unit": 0.01},
    "a constant reward": {"base": 100},
    "idle inputs": {"still": 8, "noisy": 8},
}


def train(folder, env, env_steps, time_limit_s=None, **sections):
    run = {"dir": folder, "inline": True, "env_steps": env_steps, "time_limit_s": time_limit_s}
    return repertory.train(env=env, run=run, replay={"save": False}, quiet=True, **sections)


@pytest.fixture(scope="module")
def gain(tmp_path_factory):
    """Over random play, on the same fresh episodes, in the plain task's units."""

    @cache
    def of(name, disguise=None):
        (env_steps, floor), own = BUDGETS[name], DISGUISES.get(disguise, {})
        env = {"id": f"{TASKS}:Disguised", "kwargs": {"name": name, **own}}
        limit = {} if disguise else {"max_episode_steps": 200}
        result = train(tmp_path_factory.mktemp("run"), env | limit, env_steps)
        score = repertory.evaluate(repertory.load_policy(result.run_dir), 40)
        constant = own.get("base", 0) * score.env_steps / 40
        return (score.mean_return - constant) / own.get("pay", 1) - floor

    return of


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", BUDGETS)
def test_a_disguise_that_also_hides_the_length_costs_under_a_tenth(gain, name, disguise):
    assert gain(name) > 0.7 * -BUDGETS[name][1]
    assert gain(name, disguise) == pytest.approx(gain(name), rel=0.1)


@pytest.mark.parametrize("limit", [50, None])
def test_a_reward_at_the_end_of_an_episode_is_worth_saving_for(tmp_path, limit):
    env = {"id": f"{TASKS}:Saver", "max_episode_steps": limit}
    assert train(tmp_path, env, 60_000).eval_return >= 95


def test_precise_actions_stay_learned(tmp_path):
    env = {"id": f"{TASKS}:Gates", "kwargs": {"gates": 3, "width": 0.3}}
    scores = train(tmp_path, env, 50_000).curves.evaluations.returns
    assert scores[scores.argmax() :].all() and len(scores) - scores.argmax() > 10


def test_a_slow_simulator_leaves_its_warm_up_in_time_to_learn(tmp_path):
    env = {"id": f"{TASKS}:Thermostat", "kwargs": {"step_s": 0.004}}
    result = train(tmp_path, env, None, 4, eval={"episodes": 1, "max_episode_steps": 5})
    assert result.updates > 0 and result.env_steps < 5000


def test_a_small_budget_is_not_all_warm_up(tmp_path):
    """Four fifths of it earn updates, less the steps that wait for their n-step returns."""
    assert 85 <= train(tmp_path, f"{TASKS}:Thermostat", 1000).updates <= 800 * 16 // 128


def test_values_are_reported_in_the_tasks_units_though_rewards_are_centred(tmp_path):
    env = {"id": f"{TASKS}:Disguised", "kwargs": {"name": "Thermostat-v0", "base": 100}}
    train(tmp_path, env, 12_000, algo={"gamma": 0.9})
    policy, obs = repertory.load_policy(tmp_path), np.zeros(1, np.float32)
    assert policy.q(obs, policy.act(obs)) == pytest.approx(1000, abs=5)
