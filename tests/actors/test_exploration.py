import numpy as np
import pytest

from repertory.actors.exploration.explorer import Explorer
from repertory.actors.settings import ExplorationSettings
from repertory.protos.actions import BoxActions, DiscreteActions

BOX = BoxActions(shape=(2,), dtype="float32", low=(0, -10), high=(1, -2))
ENVS = 200
ZEROS = np.zeros((ENVS, 2), np.float32)


def explorer(actions=BOX, **settings):
    return Explorer(ExplorationSettings(**settings), actions, ENVS, np.random.default_rng(0))


def noise(steps, **settings):
    source = explorer(scale=0.01, **settings)
    return np.array([source.perturb(ZEROS, 0, 1) for _ in range(steps)]) / 0.01


def correlation(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@pytest.mark.parametrize(
    ("kind", "deviation", "memory"), [("gaussian", 1, 0), ("ou", (1 - 0.85**2) ** -0.5, 0.85)]
)
def test_noise_has_its_size_and_memory_and_is_per_element(kind, deviation, memory):
    values = noise(300, kind=kind)[50:]
    assert values.std() == pytest.approx(deviation, rel=0.03)
    assert correlation(values[1:], values[:-1]) == pytest.approx(memory, abs=0.02)
    assert correlation(values[..., 0], values[..., 1]) == pytest.approx(0, abs=0.04)


def test_pink_noise_has_unit_variance_and_power_that_falls_as_one_over_frequency():
    values = noise(1024, kind="pink")
    power = (np.abs(np.fft.rfft(values, axis=0)) ** 2).mean((1, 2))[1:]
    assert values.std() == pytest.approx(1, rel=0.03)
    assert np.polyfit(np.log(np.arange(1, 513)), np.log(power), 1)[0] == pytest.approx(-1, abs=0.03)


@pytest.mark.parametrize("kind", ["ou", "pink"])
def test_noise_forgets_at_the_start_of_an_episode(kind):
    source, restarted = explorer(kind=kind, scale=0.01), np.arange(ENVS) < ENVS // 2
    before = [source.perturb(ZEROS, 0, 1) for _ in range(40)][-1]
    source.begin_episodes(restarted)
    after = source.perturb(ZEROS, 0, 1)
    assert abs(correlation(before[restarted], after[restarted])) < 0.25
    assert correlation(before[~restarted], after[~restarted]) > 0.6


@pytest.mark.parametrize(("env_steps", "policy_share"), [(0, 0), (25, 0.25), (100, 1), (900, 1)])
def test_the_blend_moves_from_noise_to_the_policy(env_steps, policy_share):
    actions = explorer(scale=0.1, blend_env_steps=100).perturb(ZEROS + 0.5, env_steps, 1)
    assert actions.mean() == pytest.approx(0.5 * policy_share, abs=0.02)
    assert actions.std() == pytest.approx(0.1 * (1 - policy_share), rel=0.15)


@pytest.mark.parametrize(
    ("env_steps", "multiplier", "epsilon"), [(0, 1, 1), (50, 1, 0.6), (999, 1, 0.2), (999, 2, 0.4)]
)
def test_epsilon_decays_to_its_floor(env_steps, multiplier, epsilon):
    source = explorer(
        DiscreteActions(size=4), kind="epsilon", scale=1, final_scale=0.2, decay_env_steps=100
    )
    actions = np.array(
        [source.perturb(np.zeros(ENVS, int), env_steps, multiplier) for _ in range(50)]
    )
    assert (actions != 0).mean() == pytest.approx(epsilon * 3 / 4, abs=0.02)


def test_scales_are_drawn_from_the_range_for_each_env_and_episode():
    source = explorer(scale_range=(0.4**8, 0.4))
    before = source.scales(0).copy()
    source.begin_episodes(np.arange(ENVS) == 3)
    exponents = np.log(before) / np.log(0.4)
    assert np.quantile(exponents, [0, 0.5, 1]) == pytest.approx([1, 4.5, 8], abs=0.5)
    assert np.flatnonzero(source.scales(0) != before).tolist() == [3]


def test_noisy_actions_stay_in_bounds():
    assert np.abs(explorer(scale=5).perturb(ZEROS, 0, 1)).max() == 1


def test_held_noise_is_unit_normal_and_lasts_k_steps_with_a_chance_of_one_over_k_squared():
    values = noise(2000, hold_steps=4)
    assert values.std() == pytest.approx(1, rel=0.02)
    lengths = np.concatenate([np.diff(np.diff(env).nonzero()[0]) for env in values[..., 0].T])
    weights = np.arange(1, 5) ** -2.0
    assert np.bincount(lengths)[1:] / len(lengths) == pytest.approx(
        weights / weights.sum(), abs=0.01
    )


def test_a_policy_is_handed_noise_only_if_it_is_held_and_never_across_episodes():
    assert explorer(kind="none").for_policy({}) == {}
    source = explorer(kind="none", hold_steps=16)
    first, second = source.for_policy({})["noise"], source.for_policy({})["noise"]
    source.begin_episodes(np.ones(ENVS, bool))
    assert 0.2 < (first == second).mean() < 0.5
    assert not (source.for_policy({})["noise"] == second).any()
