import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.actors.adders.n_step import NStepAdder, RewardStandardizer
from repertory.actors.envs.environments import Step
from repertory.protos.data import count_rows
from repertory.protos.support.settings import ReturnSettings
from tests.actors.support import collect, environments


@pytest.mark.parametrize(
    ("length", "ending", "returns", "expected"),
    [
        # Each row is: first step, reward, discount, the step that it bootstraps from.
        (2, "truncated", {"n_step": 5}, [(0, 1.5, 0.25, 2), (1, 1, 0.5, 2)]),
        (2, "terminated", {"n_step": 5}, [(0, 1.5, 0, 2), (1, 1, 0, 2)]),
        (2, "both", {"n_step": 1}, [(0, 1, 0.5, 1), (1, 1, 0, 2)]),
        (3, "terminated", {"n_step": 2}, [(0, 1.5, 0.25, 2), (1, 1.5, 0, 3), (2, 1, 0, 3)]),
        (
            5,
            "terminated",
            {"n_step": 3, "segments": True},
            [(0, 1.75, 0.125, 3), (1, 1.5, 0.25, 3), (2, 1, 0.5, 3), (3, 1.5, 0, 5), (4, 1, 0, 5)],
        ),
    ],
)
def test_one_episode(length, ending, returns, expected):
    rows, _ = collect(
        environments("Counter", length=length, ending=ending), length, gamma=0.5, **returns
    )
    found = (
        rows["obs.vector"][:, 1],
        rows["reward"],
        rows["discount"],
        rows["next_obs.vector"][:, 1],
    )
    assert list(zip(*found, strict=True)) == expected


def naive(history, n, gamma, segments):
    """One environment's rows, from (time, reward, continuation, last) for each valid step."""
    for first in range(len(history)):
        total, discount = 0.0, 1.0
        for index in range(first, min(first + n, len(history))):
            time, reward, continuation, last = history[index]
            total += discount * reward
            discount *= gamma * continuation
            if last or (segments and (index + 1) % n == 0):
                break
        yield history[first][0], total, discount, time


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.integers(0, 2**32), st.integers(1, 6), st.booleans(), st.booleans(), st.floats(0, 1))
def test_the_builder_equals_a_naive_one(seed, n, segments, reset_steps, flush_chance):
    rng, envs = np.random.default_rng(seed), 3
    builder = NStepAdder(ReturnSettings(gamma=0.9, n_step=n, segments=segments), envs)
    histories, batches, last = [[] for _ in range(envs)], [], np.zeros(envs, bool)
    for time in range(30):
        valid = ~last if reset_steps else np.ones(envs, bool)
        last = valid & (rng.random(envs) < 0.2)
        continuation = np.where(last, rng.integers(2, size=envs), rng.choice([0.5, 1], envs))
        reward = rng.normal(size=envs)
        obs = {"vector": np.column_stack([np.arange(envs), np.full(envs, time)])}
        dropped = np.zeros(envs, bool)
        builder.add(
            Step(obs, np.full(envs, time), reward, continuation, obs, valid, last | ~valid, dropped)
        )
        for env in np.flatnonzero(valid):
            histories[env].append((time, reward[env], continuation[env], last[env]))
        if rng.random() < flush_chance:
            batches.append(builder.take())
    batches.append(builder.take(drain=True))

    found = sorted(
        (
            *rows["obs.vector"][i],
            rows["reward"][i],
            rows["discount"][i],
            rows["next_obs.vector"][i, 1],
        )
        for rows in batches
        for i in range(count_rows(rows))
    )
    expected = [
        (env, *row) for env in range(envs) for row in naive(histories[env], n, 0.9, segments)
    ]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert all((rows["action"] == rows["obs.vector"][:, 1]).all() for rows in batches if rows)


def test_rewards_are_standardised_by_all_valid_ones_so_far():
    standardize = RewardStandardizer()
    standardize(np.array([1.0, 3, 1000]), np.array([True, True, False]))
    seen = np.array([1, 3, 5, 11])
    expected = (seen[2:] - seen.mean()) / seen.std()
    np.testing.assert_allclose(standardize(np.array([5.0, 11]), np.ones(2, bool)), expected)


def test_rewards_are_standardised_before_they_are_summed():
    rows, _ = collect(environments("Counter", length=2), 2, n_step=2, standardize_rewards=True)
    assert rows["reward"].tolist() == [0, 0]
