import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.driver.rate_limiter import LEAD_TURNS, RateLimiter
from repertory.driver.scaling import wanted_actors
from repertory.monitor.status import WAITS, Measures


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.floats(0.1, 1000), st.integers(1, 4), st.integers(1, 2000), st.integers(0, 2**32))
def test_the_ratio_stays_in_its_band_and_one_side_can_always_move(low, spread, in_flight, seed):
    rng, limiter = np.random.default_rng(seed), RateLimiter((low, low * spread), 64, 100)
    for _ in range(200):
        limiter.observe_replay(limiter.env_steps, limiter.env_steps)
        steps, updates = limiter.env_steps_allowed(in_flight), limiter.updates_allowed()
        assert steps >= in_flight or updates >= 1
        if rng.random() < 0.5:
            limiter.env_steps += math.floor(max(0, min(steps, rng.integers(5000))))
        else:
            limiter.updates += math.floor(max(0, min(updates, rng.integers(500))))
        collected = max(0, limiter.env_steps - 100)
        assert limiter.updates * 64 <= collected * low * spread + 1e-6
        assert (limiter.updates + LEAD_TURNS) * 64 >= (collected - in_flight) * low - 1e-6


def test_after_replay_is_lost_actors_refill_it_and_the_learner_owes_nothing():
    limiter = RateLimiter((32,), 32, 100)
    limiter.env_steps, limiter.updates = 5000, 1000
    limiter.observe_replay(5000, 5000)
    assert (limiter.env_steps_allowed(10) < 0, limiter.updates_allowed()) == (True, 3900)
    limiter.observe_replay(0, 5000)
    assert (limiter.env_steps_allowed(10) >= 100, limiter.updates_allowed()) == (True, 0)
    limiter.env_steps = 5110
    limiter.observe_replay(110, 5110)
    assert limiter.updates_allowed() == 10


def test_with_no_ratio_both_sides_run_free_once_learning_has_begun():
    limiter = RateLimiter(None, 32, 100)
    assert (limiter.env_steps_allowed(10), limiter.updates_allowed()) == (110, 0)
    limiter.env_steps, limiter.updates = 110, 1
    limiter.observe_replay(110, 110)
    assert limiter.env_steps_allowed(10) == limiter.updates_allowed() == math.inf


@pytest.mark.parametrize("needed", [0.3, 1, 1.05, 2.5, 7, 7.9, 40, 500])
@pytest.mark.parametrize("count", [1, 6, 100])
def test_the_actor_count_settles_without_oscillating(needed, count):
    rng, counts = np.random.default_rng(0), [count]
    for _ in range(40):
        demand = needed * rng.uniform(0.95, 1.05)
        waits = max(0, 1 - counts[-1] / demand), max(0, 1 - demand / counts[-1])
        counts.append(min(100, max(1, wanted_actors(counts[-1], *waits))))
    assert counts in (sorted(counts), sorted(counts, reverse=True))
    assert min(100, 0.85 * needed) <= counts[-1] <= max(1, 1.25 * needed + 1)


@pytest.mark.parametrize(
    ("shares", "bottleneck"),
    [
        ((0.8, 0, 0, 0, 0, 0), "learner"),
        ((0, 0, 0, 0.5, 0, 0), "actors"),
        ((0, 0, 0.9, 0.5, 0, 0), "actors"),
        ((0.9, 0, 0, 0, 0.6, 0), "replay"),
        ((0.05, 0, 0.6, 0, 0, 0), "cpu"),
        ((0, 0, 0, 0, 0, 0.3), "cpu"),
        ((0.05, 0, 0.1, 0, 0, 0), "none"),
    ],
)
def test_the_bottleneck_is_the_role_that_the_others_wait_for(shares, bottleneck):
    assert Measures(wait_shares=dict(zip(WAITS, shares, strict=True))).bottleneck == bottleneck


@pytest.mark.parametrize(("updates", "allowed"), [(0, 50), (280, 20)])
def test_rows_that_actors_held_earn_their_updates_once(updates, allowed):
    limiter = RateLimiter((8,), batch_size=8, warmup_rows=10)
    limiter.count(env_steps=300)
    limiter.observe_replay(250, 300, unstored_rows=50)
    limiter.count(updates=updates)
    limiter.observe_replay(0, 300, unstored_rows=50)
    limiter.observe_replay(300, 300)
    assert limiter.updates_allowed() == allowed - 10


def test_rows_that_are_still_held_when_replay_turns_warm_earn_their_updates():
    limiter = RateLimiter((8,), batch_size=8, warmup_rows=10)
    limiter.count(env_steps=100)
    limiter.observe_replay(0, 100, unstored_rows=100)
    limiter.observe_replay(60, 100, unstored_rows=40)
    assert limiter.updates_owed() == 90


@pytest.mark.parametrize("first_size", [90, 120])
@pytest.mark.parametrize(("starts_empty", "owed"), [(True, (200, 200)), (False, (290, 300))])
def test_rows_seen_before_their_steps_are_reported_are_still_the_warm_up(
    first_size, starts_empty, owed
):
    limiter = RateLimiter((8,), batch_size=8, warmup_rows=100, starts_empty=starts_empty)
    limiter.observe_replay(first_size, env_steps_then=0)
    limiter.count(env_steps=300)
    limiter.observe_replay(300, 300)
    assert limiter.updates_owed() == owed[first_size > 100]


def test_an_old_answer_of_a_cold_buffer_lets_no_env_step_earn_its_updates_twice():
    limiter = RateLimiter((8,), batch_size=8, warmup_rows=10)
    limiter.count(env_steps=100)
    limiter.observe_replay(100, 100)
    limiter.count(env_steps=200, updates=290)
    limiter.observe_replay(5, env_steps_then=100)
    limiter.count(env_steps=20)
    limiter.observe_replay(200, 320)
    assert 0 < limiter.updates_allowed() <= 320 - 290
