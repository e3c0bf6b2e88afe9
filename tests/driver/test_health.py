from itertools import chain, repeat

import numpy as np
import pytest

import repertory
from repertory import Config
from repertory.actors.envs.episodes import Episodes
from repertory.actors.evaluator import Evaluation
from repertory.driver.health import HealthWatch
from repertory.roles.messages import LearningReport


def watch(name="td3", earlier_best=None, **settings):
    return HealthWatch(Config(env="any", algo={"name": name, **settings}).algo, earlier_best)


def score(health, means, spread=1.0, saturation=0.0, updates_each=20_000):
    for number, mean in enumerate(means):
        returns = tuple(mean + spread * np.linspace(-1, 1, 10))
        evaluation = Evaluation(returns, 10, 0, saturation=saturation)
        health.hear_evaluation(evaluation, number * updates_each)


def learn(health, values):
    for q in values:
        report = LearningReport(400, 1, 0, "cpu", {"q": q}, {}, None, None, [], value_bound=100)
        health.hear_learning(report)


def test_a_collapse_is_named_once_with_a_setting_to_try(caplog):
    score(watch(lr=0.003), [-1000, -500, -100, -900, -800, -950, -900, -900])
    (line,) = caplog.messages
    assert "collapsed: its return is -950, from -100 at best" in line
    assert "algo.lr=0.001" in line


@pytest.mark.parametrize(
    ("means", "options"),
    [
        ([0, 100, 10, 10, 90, 10, 10], {}),  # dips
        ([0, 100, 60, 60, 60], {}),  # most of the gain is kept
        ([0, 100, 10, 10, 10], {"spread": 300}),  # noise
        ([0, 100, 10, 10, 10], {"updates_each": 100}),  # a young run
        ([0, 100, 100, 100, 100], {"saturation": 1}),  # bang-bang control that works
        ([0, 0, 0, 0, 0], {"saturation": 0.5}),
    ],
)
def test_ordinary_runs_are_left_alone(means, options, caplog):
    score(watch(), means, **options)
    assert not caplog.messages


def test_one_fall_is_named_if_the_run_ends_on_it(caplog):
    score(health := watch(), [200, 5000, 5200, 950])
    assert not caplog.messages
    health.hear_end()
    (line,) = caplog.messages
    assert "far below the best: its return is 950, against 5,200. Give --best" in line


@pytest.mark.parametrize(
    ("means", "spread"),
    [([], 1), ([0, 100, 10, 90], 1), ([0, 100, 10], 300), ([100, 100, 90], 1)],
    ids=["no score", "recovered", "noise", "a dip"],
)
def test_an_ordinary_end_is_left_alone(means, spread, caplog):
    score(health := watch(), means, spread)
    health.hear_end()
    assert not caplog.messages


@pytest.mark.parametrize(
    ("means", "earlier_best", "training"),
    [
        ([0, 100, 10], None, []),
        ([100, 100, 10], None, []),
        ([10], 100, []),
        ([1100, 1010], None, [1000] * 9),
    ],
    ids=["a short run", "a good first score", "a resume", "a gain over the first episodes"],
)
def test_a_last_policy_far_below_the_best_is_named_in_any_run(
    means, earlier_best, training, caplog
):
    health = watch(earlier_best=earlier_best)
    health.hear_training(Episodes.of(training))
    score(health, means, updates_each=10)
    health.hear_end()
    assert "far below the best" in caplog.text


@pytest.mark.parametrize(("faults", "is_named"), [([], True), ([(15, "stop")], False)])
def test_a_run_speaks_of_its_last_policy_only_if_it_was_evaluated(
    faults, is_named, play, monkeypatch, caplog
):
    scores, hear = chain([0.0, 100.0], repeat(10.0)), HealthWatch.hear_evaluation

    def hear_a_fall(health, *_):  # The fake backend's own scores only rise.
        hear(health, Evaluation((next(scores),), 100, 0), 20_000)

    monkeypatch.setattr(HealthWatch, "hear_evaluation", hear_a_fall)
    play(*faults, eval={"every_env_steps": 100})
    assert "The policy has collapsed" in caplog.text
    assert ("The last policy is far below the best" in caplog.text) == is_named


@pytest.mark.parametrize(
    ("name", "settings", "advice"),
    [
        ("td3", {"saturation_penalty": 0}, "algo.saturation_penalty=0.001"),
        ("sac", {}, "algo.target_entropy=0"),
        ("sac", {"normalize_obs": False}, "algo.normalize_obs=true"),
    ],
)
def test_a_policy_stuck_at_its_bounds_is_named(name, settings, advice, caplog):
    score(watch(name, **settings), [5, 5, 4, 5], saturation=0.99)
    (line,) = caplog.messages
    assert "saturated" in line
    assert advice in line


def test_values_must_stay_far_out_to_be_named(caplog):
    learn(health := watch(), [250, 250, 250, 900, 900, 50, 900])
    assert not caplog.messages
    learn(health, [-900, -900, -900])
    (line,) = caplog.messages
    assert "Q is -900, and the rewards so far allow at most ±100" in line
    assert "algo.critic_layer_norm=true" in line


@pytest.mark.parametrize(("lowest_atom", "is_named"), [(0, False), (50, True)])
def test_a_real_run_knows_what_its_rewards_allow(lowest_atom, is_named, tmp_path, caplog):
    """Rewards of 1 at γ 0.5 are worth 2 at most."""
    support = {"atoms": 5, "v_min": lowest_atom, "v_max": lowest_atom + 2}
    repertory.train(
        env="tests.envs:Counter",
        run={"inline": True, "dir": tmp_path, "env_steps": 1500},
        algo={"name": "d4pg", "gamma": 0.5, "n_step": 1, "hidden": 4, "batch_size": 8, **support},
        replay={"warmup_rows": 100},
        pacing={"samples_per_insert": 8},
        quiet=True,
    )
    assert ("allow at most ±2." in caplog.text) == is_named
