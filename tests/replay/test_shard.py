import gc
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory.learner.sources.source import importance_weights
from repertory.protos.data import blank_rows
from repertory.replay_server.samplers import SumTree
from repertory.replay_server.shard import Shard
from repertory.replay_server.storage import stored_row_bytes
from tests.actors.support import environments, make_actor
from tests.replay.support import numbered


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(1, 5000), st.integers(0, 2**32))
def test_the_sum_tree_equals_a_running_sum(capacity, seed):
    rng, tree, values = np.random.default_rng(seed), SumTree(capacity), np.zeros(capacity)
    for _ in range(5):
        # Whole numbers keep both kinds of sum exact, so that boundaries can be compared.
        slots, new = rng.integers(capacity, size=30), rng.integers(0, 4, size=30).astype(float)
        tree.set(slots, new)
        for slot, value in zip(slots, new, strict=True):
            values[slot] = value
        masses = np.arange(0, values.sum(), 0.5)
        assert tree.total == values.sum()
        np.testing.assert_array_equal(
            tree.find(masses), np.searchsorted(values.cumsum(), masses, "right")
        )
        if values.any():
            assert values[tree.find(np.array([values.sum() * 1.01]))] > 0


def test_extreme_priorities_leave_sums_exact_and_weights_finite():
    rng = np.random.default_rng(0)
    shard = Shard(1000, 1.0, rng)
    incarnation = shard.insert("a", 1, numbered(0, 600)).incarnation
    for _ in range(300):
        shard.update_priorities(
            incarnation, rng.integers(600, size=64), 10 ** rng.uniform(-8, 8, 64), 0
        )
    assert shard.stats().mass == pytest.approx(shard.export(0, 600).priorities.sum(), rel=1e-12)
    assert shard.update_priorities(
        incarnation, np.arange(600), np.zeros(600), 0
    ).mass == pytest.approx(600e-8)
    draw = shard.sample(5000)
    assert draw.numbers.max() == 599
    assert importance_weights(torch.tensor(draw.probabilities), 1).numpy() == pytest.approx(
        np.ones(5000)
    )


def test_priorities_for_an_earlier_incarnation_are_ignored():
    before, after = (Shard(10, 1.0, np.random.default_rng(0)) for _ in range(2))
    after.insert("a", 1, numbered(0, 2))
    stats = after.update_priorities(before.stats().incarnation, np.arange(2), np.full(2, 5.0), 0)
    assert (stats.mass, stats.stale_priorities) == (2, 2)


def test_the_age_is_that_of_the_oldest_row(monkeypatch):
    shard = Shard(256, None, np.random.default_rng(0))
    for second in range(5):
        monkeypatch.setattr("repertory.replay_server.shard.time.monotonic", lambda now=second: now)
        stats = shard.insert("a", second, numbered(0, 128))
    assert stats.age_s == 1


@pytest.mark.slow
def test_a_stacked_atari_transition_costs_under_16_kb_and_is_freed_when_overwritten():
    actor, writer = make_actor(environments("Film", count=8, frame_stack=4), n_step=3)
    capacity = 20_000  # Well past the recent frames that a shard keeps in order to share them.
    shard = Shard(capacity, None, np.random.default_rng(0))
    tracemalloc.start()
    try:
        for sequence in range(2 * capacity // 8):
            actor.step(0)
            if writer:
                shard.insert("a", sequence, writer.pop())
        actor.flush(drain=True)  # What the actor still holds is not the shard's.
        writer.clear()
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held / capacity < 8000
    assert shard.stats().size_bytes == pytest.approx(held, rel=0.1)
    assert held / capacity < stored_row_bytes(blank_rows(actor.envs.spec, 1), 4) < 16_000
