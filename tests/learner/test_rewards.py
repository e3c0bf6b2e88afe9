"""Centred rewards, and the discount that grows."""

import numpy as np
import pytest
import torch

from repertory.learner.horizon import AGREEMENT, FIRST, SHORTEST, STRETCH_UPDATES, USUAL, Horizon
from repertory.learner.rewards import RewardScaler
from tests.learner.support import make_learner, same, settings_for, trained

CPU = torch.device("cpu")
AUTO = {"gamma": "auto", "n_step": 3, "center_rewards": True}


def transitions(base=0.0, pay=1.0, ending_share=0.0, spread=1.0):
    """Of up to three steps, as an adder stores them."""
    rng, count = np.random.default_rng(0), 4000
    weights = 0.999 ** np.arange(3) * (np.arange(3) < rng.choice([1, 2, 3, 3, 3], (count, 1)))
    rewards = (weights * (pay * spread * rng.normal(size=(count, 3)) + base)).sum(1)
    discounts = 0.999 ** (weights > 0).sum(1) * (rng.random(count) >= ending_share)
    return torch.tensor(rewards).float(), torch.tensor(discounts).float()


def fitted(rewards, discounts, tasks=None):
    settings = settings_for("sac", **AUTO)
    horizon = Horizon(settings, CPU)
    scaler = RewardScaler(settings, horizon, 3, CPU, has_tasks=tasks is not None)
    largest = np.sort(rewards.abs().numpy())[::-1][:64]
    scaler.observe(rewards, discounts, len(rewards), largest, tasks)
    return scaler, horizon


def learned(rewards, discounts, tasks=None):
    scaler, horizon = fitted(rewards, discounts, tasks)
    return scaler(rewards, horizon(discounts), tasks)


@pytest.mark.parametrize(("base", "pay"), [(100, 1), (-1000, 1), (0, 1e-6), (5e6, 1e5)])
def test_the_same_is_learned_with_any_constant_and_in_any_units(base, pay):
    plain = learned(*transitions())
    assert plain.square().mean() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(learned(*transitions(base, pay)), plain, atol=0.03, rtol=0)


@pytest.mark.parametrize("ending_share", [0, 0.0003, 0.1])
def test_centring_lowers_every_value_alike_with_or_without_terminations(ending_share):
    rewards, stored = transitions(7, ending_share=ending_share)
    scaler, horizon = fitted(rewards, stored)
    discounts, next_values = horizon(stored), torch.linspace(-30, 30, len(rewards))
    values = scaler(rewards, discounts) + discounts * next_values
    expected = rewards + discounts * scaler.in_task_units(next_values)
    torch.testing.assert_close(scaler.in_task_units(values), expected, atol=1e-3, rtol=1e-5)


def test_rewards_that_never_vary_stay_as_they_are():
    rewards, discounts = transitions(-1, spread=0)
    torch.testing.assert_close(
        learned(rewards, discounts), rewards / rewards.square().mean() ** 0.5
    )


def test_each_task_gets_its_own_scale_and_centre():
    small, discounts = transitions(pay=0.01)
    large, _ = transitions(base=5000, pay=100)
    tasks = torch.tensor([17.0, 4.0]).repeat_interleave(len(small))
    both = learned(torch.cat([small, large]), discounts.repeat(2), tasks)
    torch.testing.assert_close(both, learned(small, discounts).repeat(2), atol=0.03, rtol=0)


def test_stored_discounts_become_those_of_the_present_horizon():
    horizon = Horizon(settings_for("sac", **AUTO), CPU)
    gamma = 1 - 1 / FIRST
    found = horizon(torch.tensor([0.999**3, 0.999, 0, 0.5]))
    assert found.tolist() == pytest.approx([gamma**3, gamma, 0, 0.5 * gamma**3], abs=0.03)
    assert (found[0], found[2]) == (pytest.approx(gamma**3, abs=1e-5), 0)


def test_the_horizon_grows_as_far_as_the_episodes_reach():
    horizon = Horizon(settings_for("sac", **AUTO), CPU)

    def after(updates, limit=None):
        if limit:
            horizon.limit_to(limit)
        horizon.grow(updates)
        return 1 / (1 - horizon.gamma)

    assert FIRST < after(1000) < USUAL
    assert after(1e9) == pytest.approx(USUAL)
    assert USUAL < after(1000, limit=400) < 200
    assert [after(1e9, each) for each in (400, 1, 1e6)] == pytest.approx([400, SHORTEST, 1000])


@pytest.mark.parametrize(
    ("last", "limit", "steps"), [(0.5, 1000, FIRST), (0, 1000, USUAL), (0, 70, 70)]
)
def test_a_termination_lifts_the_horizon_at_once(last, limit, steps):
    horizon = Horizon(settings_for("sac", **AUTO), CPU)
    horizon.limit_to(limit)
    horizon.heed_terminations(torch.tensor([0.997, last]))
    horizon.grow(0)
    assert 1 / (1 - horizon.gamma) == pytest.approx(steps)


def test_the_horizon_stretches_while_critics_agree_and_gives_that_back_when_they_part():
    plain, horizon = (Horizon(settings_for("sac", **AUTO), CPU) for _ in range(2))

    def stretch_after(updates, gap):
        for each, given in (plain, None), (horizon, torch.tensor(gap)):
            each.limit_to(1000)
            each.grow(updates, given)
        return (1 - plain.gamma) / (1 - horizon.gamma)

    assert stretch_after(STRETCH_UPDATES, 5 * AGREEMENT) == pytest.approx(1, rel=1e-3)
    assert stretch_after(STRETCH_UPDATES, AGREEMENT / 3) == pytest.approx(3, rel=1e-3)
    assert stretch_after(STRETCH_UPDATES, 2 * AGREEMENT) == pytest.approx(1.5, rel=1e-3)
    stretch_after(3 * STRETCH_UPDATES, 0.0)
    assert horizon.gamma == pytest.approx(0.999)
    assert stretch_after(3 * STRETCH_UPDATES, 1e6) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "stretches"),
    [
        ("sac", {}, True),
        ("td3", {}, True),
        ("sac", {"critics": 1}, False),
        ("sac", {"scale_rewards": False, "center_rewards": False}, True),
    ],
)
def test_only_twin_critics_stretch_it(monkeypatch, name, settings, stretches):
    monkeypatch.setattr("repertory.learner.horizon.AGREEMENT", 1e6)
    learner, _ = make_learner(name, **AUTO | settings)
    learner.follow_run(1, horizon_limit=1000)
    for _ in range(6):
        assert learner.step()
    assert (learner.state()["horizon.stretch"] > 1) == stretches


def test_a_discount_that_is_given_is_learned_with_from_the_first_update():
    discounts = torch.tensor([0.999, 0.5])
    assert Horizon(settings_for("sac", gamma=0.999), CPU)(discounts) is discounts


@pytest.mark.parametrize("name", ["sac", "rainbow"])
def test_a_restored_learner_has_its_horizon_and_centre(name):
    first, (second, _) = trained(name, **AUTO), make_learner(name, **AUTO)
    second.restore(first.state())
    assert same(second.state(), first.state())
    assert first.state()["horizon.steps"] > FIRST and first.state()["rewards.offset"]
