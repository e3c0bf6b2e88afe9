"""The pool of past policies, and their ratings."""

from collections import Counter

import numpy as np
import pytest

from repertory.actors.envs.episodes import Episodes
from repertory.driver.league import League, likeliest_rating
from repertory.protos.data import Weights, split_opponents
from repertory.store.checkpoints import PastPolicy
from tests.plans import plan_for


def weights(updates):
    return Weights(updates, updates, {"w": np.array(updates)})


def league(size, *members):
    plan = plan_for(env="tests.games:Nim", selfplay={"pool_size": size})
    return League(plan, [(each, weights(each.updates).arrays) for each in members])


def games(opponent, wins, **more):
    info = {f"wins/{opponent}": np.array(wins, float), f"draws/{opponent}": np.zeros(len(wins))}
    info |= {key: np.full(len(wins), float(value)) for key, value in more.items()}
    return Episodes.of(wins, [1] * len(wins), info=info)


def test_ratings_are_on_elos_scale_and_stay_finite():
    assert likeliest_rating([(100, np.tile([1] * 10 + [0], 1000))]) == pytest.approx(500, abs=1)
    assert likeliest_rating([(0, np.ones(50)), (1000, np.zeros(50))]) == 500
    assert 700 < likeliest_rating([(0, np.ones(100))]) < 1000


def test_a_policy_is_rated_by_those_it_met_and_joins_them():
    own = league(4, PastPolicy(updates=1, rating=300))
    assert own.record(weights(2), games("past", [1, 0] * 10, past_updates=1)) == 300
    assert [(m.updates, m.rating, m.met_at) for m, _ in own.pool] == [(1, 300, 2), (2, 300, 0)]


def test_the_pool_is_bounded_and_spans_the_run():
    own = league(8)
    for updates in range(1, 201):
        own.record(weights(updates), games("random", [1, 0]))
    kept = [member.updates for member, arrays in own.pool if arrays["w"] == member.updates]
    gaps = np.diff(kept)
    assert (len(kept), kept[0], kept[-1]) == (8, 1, 200) and gaps[-1] < gaps[0] < 100


def test_training_meets_those_that_beat_it_most():
    own = league(4, *(PastPolicy(updates=n, rating=0, points=p) for n, p in [(1, 1), (2, 0.2)]))
    met = Counter(
        updates
        for version in range(3, 2000)
        for updates in split_opponents(own.for_training(weights(version)).arrays)[1]
    )
    assert 0 < met[1] < met[2] / 10


def test_evaluations_go_round_the_pool():
    own, met = league(8, *(PastPolicy(updates=n, rating=0) for n in range(1, 8))), set()
    for updates in 8, 9:
        past = split_opponents(own.for_evaluation(weights(updates)).arrays)[1]
        met |= set(past)
        own.record(
            weights(updates), Episodes.join(games("past", [1], past_updates=n) for n in past)
        )
    assert met >= set(range(1, 8))
