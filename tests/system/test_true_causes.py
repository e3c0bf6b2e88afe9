"""A run scores what it trains on, and says what really ended it or held it up."""

import gymnasium as gym
import numpy as np
import pytest

import repertory
from benchmarks.runs import summary
from tests.system.support import train_inline

QUICK = {"learner": {"graphs": False}}
OPEN = set()


class Task(gym.Env):
    """One step long, and a success if its number is even, whatever the policy does."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, number=0, licence=None):
        self.number, self.licence = number, licence
        assert licence is None or licence not in OPEN
        OPEN.add(licence)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"is_success": self.number % 2 == 0}
        return np.zeros(1, np.float32), float(self.number), True, False, info

    def close(self):
        OPEN.discard(self.licence)


def fifty():
    return gym.vector.SyncVectorEnv([lambda k=k: Task(k) for k in range(50)])


def by_actor(worker_index, copy_index):
    return Task(worker_index, copy_index)


def by_env(env_index, copy_index):
    return Task(env_index, copy_index)


def by_both(worker_index, env_index, copy_index):
    return Task(6 * worker_index + env_index, copy_index)


def batch_by_actor(worker_index):
    return gym.vector.SyncVectorEnv([lambda k=k: Task(4 * worker_index + k) for k in range(4)])


def batch_by_env(env_index):
    return batch_by_actor(env_index)


@pytest.mark.parametrize(
    ("make", "tasks"),
    [
        (fifty, 50),
        (by_actor, 5),
        (by_env, 6),
        (by_both, 30),
        (batch_by_actor, 20),
        (batch_by_env, 4),
    ],
)
def test_evaluation_covers_every_task_that_training_has_alike(tmp_path, make, tasks):
    sizes = {"actors": {"count": 5, "envs": 6}, "eval": {"episodes": 7, "envs": 4}}
    result = train_inline(tmp_path, env=make, run={"env_steps": 256}, **sizes, **QUICK)
    assert result.eval_return == pytest.approx((tasks - 1) / 2)
    returns = repertory.evaluate(repertory.load_policy(tmp_path)).returns
    assert len(set(np.bincount(np.int64(returns), minlength=tasks))) == 1
    assert len(returns) >= 10 and not OPEN - {None}


@pytest.mark.parametrize(
    ("env", "is_named"),
    [({"wrappers": "benchmarks.tasks.broken:Frozen"}, True), ({}, False), (Task, False)],
)
def test_observations_that_never_change_are_named(tmp_path, caplog, env, is_named):
    train_inline(tmp_path, env=env, actors={"count": 1}, **QUICK)
    assert ("The observation never changes" in caplog.text) == is_named


class TrialPruned(Exception):
    """As Optuna's."""


@pytest.mark.parametrize(("error", "status"), [(TrialPruned, "stopped"), (KeyError, "failed")])
def test_a_pruned_trial_has_stopped_and_the_tuner_gets_its_exception(tmp_path, error, status):
    def judge(report):
        raise error

    with pytest.raises(error):
        train_inline(tmp_path, judge, **QUICK)
    assert summary(tmp_path)["status"] == status
    assert error.__name__ in summary(tmp_path)["reason"]
    assert repertory.load_policy(tmp_path).stored.weights.updates


def test_an_inline_run_that_its_simulator_holds_back_names_the_actors(tmp_path):
    seen = []
    train_inline(
        tmp_path,
        lambda _: seen.append(summary(tmp_path)["bottleneck"]),
        env={"kwargs": {"sleep_s": 0.004}},
        run={"env_steps": 512},
        **QUICK,
    )
    assert summary(tmp_path)["bottleneck"] == seen[-1] == "actors"


@pytest.mark.parametrize(
    ("warmup_rows", "cause"),
    [
        (4, "0 updates have sampled 0 of 16 transitions. Likely cause: a pacing"),
        (64, "the replay buffer held 16 transitions"),
    ],
)
def test_a_run_without_an_update_says_why(tmp_path, caplog, warmup_rows, cause):
    train_inline(tmp_path, run={"env_steps": 16}, replay={"warmup_rows": warmup_rows}, **QUICK)
    assert f"No update was made: {cause}" in caplog.text
