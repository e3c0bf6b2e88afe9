"""What holds for replay in memory, over gRPC, and over several shards."""

import numpy as np
import pytest
import torch

from benchmarks.runs import eventually
from repertory.learner.sources.source import importance_weights
from repertory.protos.data import to_rows
from repertory.replay_server.client.links import ShardRefusedError
from repertory.replay_server.client.reader import ReplayReader
from repertory.replay_server.client.writer import ReplayWriter
from tests.replay.support import numbered, numbers_of


def write(links, *batches):
    """The batches go to the shards in turn."""
    writer = ReplayWriter(links)
    for rows in batches:
        writer.write(rows)
        eventually(writer.all_stored)


def reader(links, rows=4000, min_size=1):
    return ReplayReader(links, rows, min_size, np.random.default_rng(0), prefetch=1)


def total(links, field):
    return sum(getattr(link.stats().result(), field) for link in links.values())


def test_rows_come_back_whole_and_evenly(make_replay):
    links = make_replay(100)
    write(links, numbered(0, 5), numbered(5, 15))
    sample = eventually(reader(links, min_size=20).poll)
    assert np.bincount(numbers_of(sample.rows)) == pytest.approx(np.full(20, 200), abs=60)
    assert sample.probabilities == pytest.approx(np.full(4000, 1 / 20))


def test_the_oldest_rows_are_overwritten(make_replay):
    links = make_replay(8)
    write(links, *(numbered(first, 2) for first in range(0, 20, 2)))
    assert set(numbers_of(eventually(reader(links, min_size=8).poll).rows)) == set(range(12, 20))


def test_nothing_is_drawn_below_the_warm_up_size(make_replay):
    links = make_replay(100)
    source = reader(links, min_size=10)
    write(links, numbered(0, 9))
    assert not any(source.poll() or total(links, "size") != 9 for _ in range(50))
    write(links, numbered(9, 1))
    assert len(eventually(source.poll).keys) == 4000


def test_a_repeated_insert_is_stored_once(make_replay):
    link = make_replay(100)[0]
    for writer, sequence in [("a", 1), ("a", 1), ("b", 1), ("a", 2), ("a", 1)]:
        stats = link.insert(writer, sequence, numbered(0, 3)).result()
    assert stats.size == 9


def test_priorities_1_and_9_are_drawn_1_to_3_and_weighted_3_to_1(make_replay):
    links = make_replay(100, alpha=0.5)
    write(links, numbered(0, 1), numbered(1, 1))
    source = reader(links, min_size=2)
    sample = eventually(source.poll)
    source.update_priorities(sample.keys, np.array([1, 9])[numbers_of(sample.rows)])
    eventually(lambda: total(links, "mass") == 4)
    sample = eventually(reader(links, min_size=2).poll)
    numbers = numbers_of(sample.rows)
    assert numbers.mean() == pytest.approx(0.75, abs=0.025)
    assert importance_weights(torch.tensor(sample.probabilities), 1).numpy() == pytest.approx(
        np.array([1, 1 / 3])[numbers]
    )


def test_late_priorities_are_ignored_and_counted(make_replay):
    links = make_replay(4, alpha=1)
    write(links, numbered(0, 2), numbered(2, 2))
    source = reader(links, rows=50, min_size=4)
    sample = eventually(source.poll)
    write(links, numbered(4, 2), numbered(6, 2))
    source.update_priorities(sample.keys, np.full(50, 100.0))
    eventually(lambda: total(links, "stale_priorities") == 50)
    assert total(links, "mass") == 4


def test_new_rows_get_the_highest_priority_seen_on_any_shard(make_replay):
    links = make_replay(100, alpha=1)
    write(links, numbered(0, 1))
    source = reader(links)
    keys = eventually(source.poll).keys[:1]
    # Each shard counts one unknown row, which shows that the call has reached it.
    stale = [[index, link.stats().result().incarnation, 99] for index, link in links.items()]
    eventually(lambda: source.poll() and all(peer.stats for peer in source._peers.values()))
    source.update_priorities(np.vstack([keys, stale]), np.array([7] + [0] * len(stale)))
    eventually(lambda: total(links, "stale_priorities") == len(links))
    write(links, numbered(1, 1), numbered(2, 1))
    assert total(links, "mass") == 21


def test_a_batch_of_256_image_stacks_fits_in_a_message(make_replay):
    links, rng = make_replay(600), np.random.default_rng(0)
    images = rng.integers(256, size=(256, 4, 84, 84), dtype=np.uint8)
    index = np.arange(256, dtype=np.float32)
    write(links, to_rows({"image0": images}, index, index, index, {"image0": images[::-1]}))
    rows = eventually(reader(links, rows=256).poll).rows
    np.testing.assert_array_equal(rows["obs.image0"], images[rows["reward"].astype(int)])
    np.testing.assert_array_equal(rows["next_obs.image0"], images[255 - rows["reward"].astype(int)])


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": np.float32([0, np.nan])},
        {"reward": np.float64([0, 1])},
        {"action": np.zeros((2, 2), np.float32)},
        {"extra": np.float32([0, 1])},
    ],
)
def test_unfit_rows_are_refused_and_change_nothing(make_replay, changes):
    link = make_replay(100)[0]
    link.insert("a", 1, numbered(0, 2)).result()
    with pytest.raises(ShardRefusedError):
        link.insert("a", 2, numbered(2, 2) | changes).result()
    assert link.insert("a", 2, numbered(2, 2)).result().size == 4


def test_export_gives_the_rows_in_order_with_their_priorities(make_replay):
    link = make_replay(20, alpha=0.5)[0]
    capacity = link.insert("a", 1, numbered(0, 27), np.arange(27.0)).result().capacity
    rows, priorities, following = link.export(0, 8).result()
    assert numbers_of(rows).tolist() == list(range(27 - capacity, following))
    assert priorities == pytest.approx(numbers_of(rows))
    assert link.export(27, 8).result().rows == {}
