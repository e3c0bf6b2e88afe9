"""What follows the run as it goes: the horizon's limit, missed peaks, and a shortened warm-up."""

import numpy as np
import pytest

from repertory.actors.envs.episodes import Episodes
from repertory.driver.peaks import PeakWatch
from repertory.driver.rate_limiter import RateLimiter
from repertory.driver.reach import Reach
from repertory.driver.weights import Version
from repertory.protos.data import Weights


def test_a_terminated_episode_reaches_further_than_a_truncated_one_and_old_ones_fade():
    (reach := Reach()).add(Episodes.of())
    assert reach.steps is None
    reach.add(Episodes.of([0] * 10, 100))
    assert reach.steps == 100
    for _ in range(200):
        reach.add(Episodes.of([0] * 10, 50, terminated=True))
    assert reach.steps == pytest.approx(200, rel=0.01)


def watch(means, spread=1.0):
    peaks, rng = PeakWatch(), np.random.default_rng(0)
    for number, mean in enumerate(means):
        peaks.add(rng.normal(mean, spread, 30), Version(Weights(number, number, {}), number))
    return peaks


def test_the_weights_of_a_peak_wait_for_an_evaluation_once_returns_fall():
    peaks = watch([0, 50, 100, 40, 30])
    assert peaks.missed.env_steps == 2
    peaks.note_evaluation(peaks.missed)
    assert peaks.missed is None


@pytest.mark.parametrize(("means", "spread"), [([0, 50, 100, 90], 1), ([0, 50, 100, 40], 200)])
def test_a_dip_or_noise_is_no_missed_peak(means, spread):
    assert watch(means, spread).missed is None


def test_a_shortened_warm_up_earns_updates_only_from_its_end():
    limiter = RateLimiter((8,), 32, 5000, starts_empty=True)
    limiter.count(env_steps=400)
    limiter.observe_replay(400, 400)
    assert not limiter.is_warm
    limiter.cut_warmup(400)
    limiter.observe_replay(400, 400)
    limiter.count(env_steps=100)
    assert (limiter.is_warm, limiter.updates_owed()) == (True, 25)
