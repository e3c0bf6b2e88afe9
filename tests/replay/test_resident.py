"""The learner's copy of replay, against the shards that it follows."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.runs import eventually
from repertory.learner.sources.device_copy import CopyPlan, DeviceCopy, OutgrownError
from repertory.learner.sources.resident import ResidentReplay
from repertory.learner.sources.samplers import PrioritizedSampler, UniformSampler
from repertory.protos.data import Recency, count_rows, to_rows
from repertory.protos.rows import Schema
from repertory.protos.support.errors import DivergedError, InputError
from repertory.replay_server.client import tails
from repertory.replay_server.client.links import LocalLink
from repertory.replay_server.client.reader import ReplayReader
from repertory.replay_server.client.tails import ShardChangedError, TailReader
from repertory.replay_server.client.writer import ReplayWriter
from repertory.replay_server.shard import PAGES_WITH_FRAMES, Shard
from tests.actors.support import environments, make_actor
from tests.replay.support import numbered, numbers_of

CPU = torch.device("cpu")
NUMBERED = Schema.of(numbered(0, 1))


def resident(links, capacities, alpha=None, schema=NUMBERED, batch_size=64, min_size=1, **plan):
    copy = DeviceCopy(CopyPlan(schema, capacities, alpha or 0.0, **plan), CPU)
    return ResidentReplay(TailReader(links, capacities, alpha or 0.0, min_size), copy, batch_size)


def local(capacity, alpha=None):
    link = LocalLink(shard := Shard(capacity, alpha, np.random.default_rng(0)))
    link.shard = shard
    return link


def drawn(source, count=2000, seed=0):
    slots = source.copy.draw(count, torch.Generator().manual_seed(seed))
    return {name: column.numpy() for name, column in source.copy.gather(slots).items()}


def drawn_once_each(source, count, seed=0):
    """The rows in the distinct slots of a draw."""
    slots = source.copy.draw(count, torch.Generator().manual_seed(seed)).unique()
    return {name: column.numpy() for name, column in source.copy.gather(slots).items()}


def assert_rows_are(rows, table, numbers):
    assert not [name for name in table if not np.array_equal(rows[name], table[name][numbers])]


def holds(source, numbers):
    """Polls, and then says whether exactly these rows can be drawn."""
    source.poll()
    return len(source.copy) == len(numbers) and set(numbers_of(drawn(source))) == set(numbers)


def filmed(first, count, period):
    """Numbered rows with stacks of two frames, which come round again after `period` rows."""
    rows, times = numbered(first, count), np.arange(first, first + count)[:, None] + np.arange(3)
    frames = (times[..., None, None] % period // np.array([[1, 256]] * 3)).astype(np.uint8)
    return rows | {"obs.image0": frames[:, :2], "next_obs.image0": frames[:, 1:]}


FILMED = Schema.of(filmed(0, 1, 1))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(0, 2**32), st.sampled_from([None, 0.5]), st.sampled_from([3, 11, 2**16]))
def test_the_copy_equals_plain_lists_through_inserts_deaths_and_priorities(seed, alpha, period):
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    capacities = rng.integers(1, 40, size=3).tolist()
    links = {shard: local(capacity, alpha) for shard, capacity in enumerate(capacities)}
    source = resident(links, capacities, alpha, FILMED, batch_size=8, frame_sharing=2)
    source.poll()
    lists, priorities, highest, total = {shard: [] for shard in links}, {}, 0.0, 0
    for _ in range(25):
        # Several events may pass between two looks, and a shard may wrap many times.
        for shard in rng.integers(3, size=rng.integers(4)).tolist():
            if shard not in links or rng.random() < 0.1:
                links[shard], lists[shard] = local(capacities[shard], alpha), []
                source.poll()
            elif rng.random() < 0.1:
                del links[shard], lists[shard]
            else:
                count = int(rng.choice([1, 5, 20, 100]))
                links[shard].insert("w", total, filmed(total, count, period)).result()
                lists[shard] = [*lists[shard], *range(total, total + count)][-capacities[shard] :]
                priorities |= dict.fromkeys(range(total, total + count), highest or 1.0)
                total += count
        held = [number for numbers in lists.values() for number in numbers]
        assert source.ready(1) == bool(held)
        assert len(source.copy) == len(held)
        frames = {(number + offset) % period for number in held for offset in range(3)}
        assert len(source.copy._pools[0]) == len(frames)
        if not held:
            continue
        rows = drawn_once_each(source, 5000)
        numbers = rows["reward"].astype(int)
        assert sorted(numbers) == sorted(held)
        assert_rows_are(rows, filmed(0, total, period), numbers)
        if alpha:
            rows, chances = source.draw(generator)
            numbers = rows["reward"].int().tolist()
            assert chances.tolist() == pytest.approx(
                [priorities[n] ** alpha for n in numbers], 1e-5
            )
            new = {number: rng.uniform(0.5, 3) for number in numbers}
            source.report(torch.tensor([new[number] for number in numbers]))
            priorities, highest = priorities | new, max(highest, *new.values())
    assert source.return_priorities()
    for shard, link in links.items():
        if alpha and lists[shard]:
            expected = [priorities[number] for number in lists[shard]]
            assert link.shard.export(0, 99).priorities == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("alpha", [None, 0.7])
def test_rows_are_drawn_as_uneven_shards_would_draw_them(serve, alpha):
    priorities = np.random.default_rng(0).uniform(0.1, 10, 330)
    # The first has wrapped, and the second is nearly empty.
    capacities, cuts = [17, 500, 280], [0, 47, 50, 330]
    links = {index: serve(capacity, alpha) for index, capacity in enumerate(capacities)}
    for link, first, stop in zip(links.values(), cuts, cuts[1:], strict=False):
        link.insert("a", 1, numbered(first, stop - first), priorities[first:stop]).result()
    source = resident(links, capacities, alpha, batch_size=60_000, min_size=300)
    eventually(lambda: source.ready(1))
    rows, chances = source.draw(torch.Generator().manual_seed(0))
    copied = numbers_of({name: column.numpy() for name, column in rows.items()})
    sample = eventually(ReplayReader(links, 60_000, 300, np.random.default_rng(0)).poll)

    ours, theirs = (np.bincount(n, minlength=330) for n in (copied, numbers_of(sample.rows)))
    assert not ours[:30].any()
    ours, theirs = ours[30:], theirs[30:]
    masses = priorities ** (alpha or 0)
    expected = 60_000 * masses[30:] / masses[30:].sum()
    # χ² with 299 degrees of freedom lies between these in all but 1 case in 10,000.
    assert 213 < ((ours - theirs) ** 2 / (ours + theirs)).sum() < 404
    assert 213 < ((ours - expected) ** 2 / expected).sum() < 404
    if alpha:
        np.testing.assert_allclose(chances, masses[copied], rtol=1e-6)


@pytest.mark.parametrize(("rows", "recent"), [(60, [20, 10, 30]), (10**6, [100, 50, 150])])
def test_the_newest_rows_of_each_shard_get_their_share_of_draws(serve, rows, recent):
    # The first has wrapped, in the middle of its newest rows.
    capacities, cuts, recency = [100, 500, 150], [0, 110, 160, 310], Recency(rows, 0.6)
    links = {index: serve(capacity, None) for index, capacity in enumerate(capacities)}
    for link, first, stop in zip(links.values(), cuts, cuts[1:], strict=False):
        link.insert("a", 1, numbered(first, stop - first)).result()
    source = resident(links, capacities, min_size=300, recency=recency)
    eventually(lambda: source.ready(1))
    reader = ReplayReader(links, 60_000, 300, np.random.default_rng(0), recency=recency)
    sample = eventually(reader.poll)

    chances = np.where(np.arange(310) < 10, 0, 0.4 / 300)
    for stop, count in zip(cuts[1:], recent, strict=True):
        chances[stop - count : stop] += 0.6 / sum(recent)
    np.testing.assert_allclose(sample.probabilities, chances[numbers_of(sample.rows)])
    for batch in drawn(source, 60_000), sample.rows:
        counts, expected = np.bincount(numbers_of(batch), minlength=310), 60_000 * chances[10:]
        assert not counts[:10].any()
        assert 213 < ((counts[10:] - expected) ** 2 / expected).sum() < 404


def test_the_newest_rows_move_on_and_outlive_a_shard():
    links = {0: local(100), 1: local(100)}
    source = resident(links, [100, 100], recency=Recency(10, 1.0))

    def draws_only(*numbers):
        source.poll()
        return set(numbers_of(drawn(source))) == set(numbers)

    links[0].insert("a", 1, numbered(0, 30))
    eventually(lambda: draws_only(*range(20, 30)))
    links[1].insert("a", 1, numbered(30, 30))
    eventually(lambda: draws_only(*range(25, 30), *range(55, 60)))
    del links[0]
    eventually(lambda: draws_only(*range(50, 60)))


def test_priorities_take_the_place_of_recency():
    links, recency = {0: local(100, 0.5)}, Recency(10, 1.0)
    links[0].insert("a", 1, numbered(0, 50))
    source = resident(links, [100], 0.5, recency=recency)
    eventually(lambda: holds(source, range(50)))
    assert set(links[0].sample(2000, recency).result().numbers) == set(range(50))


def test_every_row_of_a_replay_beyond_24_bits_has_its_chance():
    sampler = UniformSampler(2, CPU)
    sampler.cover([slice(0, 2**30)])
    slots = sampler.draw(4000, torch.Generator().manual_seed(0))
    assert len(set((slots % 64).tolist())) == 64


def test_extreme_priorities_never_lead_to_an_empty_slot():
    tree, generator = PrioritizedSampler(5000, 1.0, CPU), torch.Generator().manual_seed(0)
    tree.fill(slice(1234, 1300), np.empty(0))
    for _ in range(100):
        slots = tree.draw(256, generator)
        assert slots.min() >= 1234 and slots.max() < 1300
        tree.report(10 ** torch.empty(256).uniform_(-40, 40, generator=generator))
    assert float(tree._levels[-1].sum()) == pytest.approx(float(tree.masses.double().sum()))


def test_a_row_drawn_twice_gets_the_mean_of_its_masses():
    tree = PrioritizedSampler(1, 0.5, CPU)
    tree.fill(slice(0, 1), np.empty(0))
    tree.draw(2, torch.Generator())
    tree.report(torch.tensor([1.0, 9.0]))
    assert (tree.masses[0], tree.highest_mass) == (2, 3)


@pytest.mark.parametrize("alpha", [None, 0.5])
def test_a_shard_that_dies_takes_its_rows_and_brings_back_only_what_it_holds(serve, alpha):
    links = {0: serve(50, alpha), 1: serve(50, alpha)}
    port = int(links[1].address.rpartition(":")[2])
    links[0].insert("a", 1, numbered(0, 10)).result()
    links[1].insert("a", 1, numbered(10, 30)).result()
    source = resident(links, [50, 50], alpha)
    eventually(lambda: holds(source, range(40)))
    links[1].server.close(0)
    eventually(lambda: holds(source, range(10)))
    # From an older save, so under insert numbers that other rows had.
    again = serve(50, alpha, port=port)
    again.insert("a", 1, numbered(15, 5)).result()
    eventually(lambda: holds(source, [*range(10), *range(15, 20)]))


@pytest.mark.slow
def test_no_row_is_wrong_or_doubled_while_real_shards_die_and_come_back(serve, monkeypatch):
    """Shards stop with calls in flight, and return on their port with the rows of an old save."""
    monkeypatch.setattr(tails, "PAGE_ROWS", 40)
    monkeypatch.setattr(tails, "ASK_EVERY_S", 0)
    rng, total, saves = np.random.default_rng(0), 0, {0: {}, 1: {}}
    links = {shard: serve(150, 0.5) for shard in saves}
    shards = {shard: link.shard for shard, link in links.items()}
    source, servers = resident(links, [150] * 2, 0.5, FILMED, frame_sharing=2), dict(links)
    expected = filmed(0, 30_000, 500)
    for turn in range(1, 601):
        shard, count = int(rng.integers(2)), int(rng.integers(1, 50))
        shards[shard].insert("w", turn, filmed(total, count, 500))
        total += count
        if turn % 30 == 0:
            saves[shard] = shards[shard].export(0, 999).rows
        if turn % 100 == 0:
            servers[shard].server.close(0)
            shards[shard] = local(150, 0.5).shard
            if saves[shard]:
                shards[shard].insert("restore", 0, saves[shard])
            port = int(links[shard].address.rpartition(":")[2])
            servers[shard] = serve(shard=shards[shard], port=port)
        eventually(lambda: source.ready(1))
        rows = drawn_once_each(source, 500, seed=turn)
        numbers = rows["reward"].astype(int)
        assert len(set(numbers)) == len(numbers)
        assert_rows_are(rows, expected, numbers)
    held = {int(n) for shard in shards.values() for n in shard.export(0, 999).rows["reward"]}
    eventually(lambda: source.ready(1) and set(drawn(source, 20_000)["reward"]) == held)
    assert len(source.copy) == len(held)


def test_a_shard_that_restarts_between_two_calls_is_copied_anew():
    links = {0: local(50)}
    links[0].insert("a", 1, numbered(0, 10))
    source = resident(links, [50])
    assert holds(source, range(10))
    links[0]._shard = local(50).shard
    links[0].insert("a", 1, numbered(100, 30))
    assert holds(source, range(100, 130))


@pytest.mark.parametrize("changed", [{"capacity": 60}, {"capacity": 50, "alpha": 0.5}])
def test_a_shard_of_another_kind_is_noticed(changed):
    with pytest.raises(ShardChangedError, match="shard 0 now holds"):
        resident({0: local(**changed)}, [50]).poll()


def test_rows_of_another_environment_are_refused():
    links = {0: local(50)}
    links[0].insert("a", 1, filmed(0, 1, 1))
    with pytest.raises(InputError, match=r"replay buffer holds transitions of .*obs\.image0"):
        resident(links, [50]).poll()


def test_a_new_learner_learns_while_it_refills(serve, monkeypatch):
    monkeypatch.setattr(tails, "PAGE_ROWS", 10)
    links = {0: serve(200)}
    links[0].insert("a", 1, numbered(0, 200)).result()
    source = resident(links, [200], min_size=30)
    eventually(lambda: source.ready(1))
    assert 30 <= len(source.copy) < 200 and source.is_behind
    eventually(lambda: source.ready(1) and not source.is_behind)
    assert len(source.copy) == 200


def test_priorities_go_back_once_and_a_new_learner_finds_them(serve, monkeypatch):
    monkeypatch.setattr(tails, "PRIORITIES_PER_CALL", 7)
    links = {0: serve(100, 0.5)}
    links[0].insert("a", 1, numbered(0, 40)).result()
    first = resident(links, [100], 0.5, batch_size=1000)
    eventually(lambda: first.ready(1))
    rows, _ = first.draw(torch.Generator().manual_seed(0))
    first.report(rows["reward"] + 2)
    eventually(first.return_priorities)
    assert not len(first.copy.take_priorities(0)[0])

    second = resident(links, [100], 0.5, batch_size=1000)
    eventually(lambda: second.ready(1))
    links[0].insert("a", 2, numbered(40, 1)).result()
    eventually(lambda: holds(second, range(41)))
    rows, chances = second.draw(torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        chances, (rows["reward"].clamp(max=39) + 2).sqrt(), rtol=1e-4, atol=0
    )


def test_priorities_that_are_not_finite_never_reach_a_shard():
    links = {0: local(10, 0.5)}
    links[0].insert("a", 1, numbered(0, 10))
    source = resident(links, [10], 0.5, batch_size=2)
    source.ready(1)
    for _ in range(2):
        source.draw(torch.Generator())
        source.report(torch.full((2,), torch.nan))
    with pytest.raises(DivergedError):
        source.return_priorities()


class CountingShard(Shard):
    def __init__(self, sent):
        super().__init__(2000, None, np.random.default_rng(0))
        self.sent = sent

    def frames(self, digests):
        frames = super().frames(digests)
        self.sent.update(frames.values())
        return frames


@pytest.mark.parametrize(("envs", "n_step", "length"), [(2, 1, 200), (32, 3, 200), (8, 3, 3)])
def test_a_frame_crosses_the_wire_once_and_is_held_once(serve, envs, n_step, length):
    sent, written = Counter(), []
    links = {index: serve(shard=CountingShard(sent)) for index in range(3)}
    film = environments("Film", count=envs, frame_stack=4, length=length)
    actor, batches = make_actor(film, n_step=n_step)
    source = resident(links, [2000] * 3, schema=Schema.for_env(film.spec), frame_sharing=4)
    writer = ReplayWriter(links)
    for step in range(640 // envs):
        actor.step(0)
        actor.flush(drain=step == 640 // envs - 1)
        while batches:
            eventually(writer.has_room)
            written.append(batches.pop(0))
            writer.write(written[-1])
        source.poll()
    eventually(writer.all_stored)
    eventually(lambda: source.poll() or len(source.copy) == sum(map(count_rows, written)))

    def stacks(rows):
        return np.hstack([rows["obs.image0"], rows["next_obs.image0"]])

    frames = {frame.tobytes() for rows in written for stack in stacks(rows) for frame in stack}
    assert len(frames) > 600
    assert sent == Counter(frames)
    assert len(source.copy._pools[0]) == len(frames)
    real = {stack.tobytes() for rows in written for stack in stacks(rows)}
    assert all(stack.tobytes() in real for stack in stacks(drawn(source, 300)))


def test_a_page_whose_frames_the_shard_has_let_go_is_asked_for_again():
    class Shared(LocalLink):
        """Other readers come between this one's first two calls."""

        others = PAGES_WITH_FRAMES

        def frames(self, digests):
            for _ in range(self.others):
                self.follow(0, 0, 1)
            self.others = 0
            return super().frames(digests)

    links = {0: Shared(local(50).shard)}
    links[0].insert("a", 1, filmed(0, 20, 99))
    source = resident(links, [50], schema=FILMED, frame_sharing=2)
    assert [source.ready(1), source.ready(1), len(source.copy)] == [0, 1, 20]


def noise(count, seed=0):
    images = np.random.default_rng(seed).integers(256, size=(2, count, 4, 6, 6), dtype=np.uint8)
    zeros, numbers = np.zeros(count, np.float32), np.arange(count)
    return to_rows({"image0": images[0]}, numbers, zeros, zeros, {"image0": images[1]})


def test_images_that_never_repeat_grow_the_copy_or_say_that_they_cannot():
    links, rows = {0: local(100)}, noise(100)
    source, cramped = (resident(links, [100], None, Schema.of(rows), frame_sharing=4) for _ in "ab")
    for first in range(0, 100, 10):
        links[0].insert("a", first, {name: part[first : first + 10] for name, part in rows.items()})
        source.poll()
    assert source.layout == 1
    found = drawn(source)
    for name in "obs.image0", "next_obs.image0":
        np.testing.assert_array_equal(found[name], rows[name][found["action"]])
    cramped.copy._can_hold = lambda plan, extra_bytes: False
    with pytest.raises(OutgrownError, match=r"each transition brings 8\.0 new images"):
        cramped.poll()
