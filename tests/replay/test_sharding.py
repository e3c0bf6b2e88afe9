"""Several shards, some of them uneven, slow or gone."""

import threading

import numpy as np
import pytest

from benchmarks.runs import eventually
from repertory.replay_server.client.reader import ReplayReader
from repertory.replay_server.client.writer import MAX_QUEUED_BATCHES, ReplayWriter
from repertory.replay_server.shard import Shard
from tests.replay.support import numbered, numbers_of


@pytest.mark.parametrize("alpha", [None, 0.7])
def test_uneven_shards_sample_as_one_buffer_would(serve, alpha):
    priorities = np.random.default_rng(0).uniform(0.1, 10, 100)
    links = {index: serve(alpha=alpha) for index in range(3)}
    for link, (first, stop) in zip(links.values(), [(0, 3), (3, 20), (20, 100)], strict=True):
        link.insert("a", 1, numbered(first, stop - first), priorities[first:stop]).result()
    chances = priorities ** (alpha or 0) / (priorities ** (alpha or 0)).sum()
    reader = ReplayReader(links, 100, 100, np.random.default_rng(0))
    counts = np.zeros(100)
    for _ in range(200):
        sample = eventually(reader.poll)
        numbers = numbers_of(sample.rows)
        np.testing.assert_allclose(sample.probabilities, chances[numbers])
        counts += np.bincount(numbers, minlength=100)
    expected = chances * counts.sum()
    # χ² with 99 degrees of freedom lies between these in all but 1 case in 10,000.
    assert 53 < ((counts - expected) ** 2 / expected).sum() < 164


class StallingShard(Shard):
    """Does its work, and then keeps its answer back while `answering` is clear."""

    def __init__(self):
        self.answering = threading.Event()
        self.answering.set()
        super().__init__(1000, None, np.random.default_rng(0))

    def insert(self, *args):
        stats = super().insert(*args)
        self.answering.wait(20)
        return stats

    def sample(self, count, recency=None):
        self.answering.wait(20)
        return super().sample(count, recency)


def test_a_late_shard_is_skipped_and_rejoins(serve):
    slow = StallingShard()
    links = {0: serve(), 1: serve(shard=slow, timeout_s=30)}
    links[0].insert("a", 1, numbered(0, 10)).result()
    links[1].insert("a", 1, numbered(10, 30)).result()
    reader = ReplayReader(links, 400, 10, np.random.default_rng(0), prefetch=1)
    eventually(lambda: (sample := reader.poll()) and numbers_of(sample.rows).max() >= 10)
    slow.answering.clear()
    sample = eventually(lambda: (s := reader.poll()) and len(s.keys) < 400 and s)
    assert numbers_of(sample.rows).max() < 10
    assert sample.probabilities == pytest.approx(0.1)
    slow.answering.set()
    eventually(lambda: (sample := reader.poll()) and numbers_of(sample.rows).max() >= 10)


def test_writers_go_round_a_dead_shard_and_lose_nothing(serve):
    links = {0: serve(), 1: serve()}
    links[0].server.close(0)
    writer = ReplayWriter(links)
    for first in range(0, 100, 10):
        eventually(writer.has_room)
        writer.write(numbered(first, 10))
    eventually(writer.all_stored)
    assert sorted(numbers_of(links[1].shard.export(0, 999).rows)) == list(range(100))


def test_an_insert_whose_answer_is_lost_is_not_duplicated(serve):
    slow = StallingShard()
    slow.answering.clear()
    links = {0: serve(shard=slow, timeout_s=0.3), 1: serve()}
    writer = ReplayWriter(links)
    writer.write(numbered(0, 10))
    eventually(lambda: writer.has_room() and writer._inserts[0].in_doubt)
    slow.answering.set()
    eventually(writer.all_stored)
    assert [link.shard.stats().size for link in links.values()] == [10, 0]
    assert writer.lost_rows == 0


def test_rows_in_doubt_are_counted_as_lost_when_their_shard_is_replaced(serve):
    slow = StallingShard()
    slow.answering.clear()
    links = {0: serve(shard=slow, timeout_s=0.3)}
    writer = ReplayWriter(links)
    writer.write(numbered(0, 10))
    writer.write(numbered(10, 5))
    links[0] = serve()
    eventually(writer.all_stored)
    slow.answering.set()
    assert (writer.lost_rows, links[0].shard.stats().size) == (10, 5)


def test_a_writer_with_no_shard_reports_that_it_is_full():
    writer = ReplayWriter({})
    for _ in range(MAX_QUEUED_BATCHES):
        assert writer.has_room()
        writer.write(numbered(0, 1))
    assert not writer.has_room()
