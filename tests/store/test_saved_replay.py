import errno
import random
import shutil
import subprocess
import sys
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest

from repertory.protos.data import concatenate, count_rows, to_rows
from repertory.protos.support.errors import InputError
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink, ShardUnavailableError
from repertory.replay_server.server import ShardServer
from repertory.replay_server.shard import Shard
from repertory.store import archive, directory, replay_export, saved_replay
from repertory.store.replay_files import read_manifest
from repertory.store.saved_replay import SavedReplay
from tests.replay.support import numbered, numbers_of
from tests.store.support import (
    RELEASED,
    edit,
    insert,
    never,
    new_link,
    put,
    snapshot,
    states_after_a_kill,
)
from tests.system.support import ROOT, require, saved_rows


class Hooked:
    """A link that calls `hook(method)` before each call. An error from it fails the call."""

    def __init__(self, link, hook):
        self._link, self._hook = link, hook

    def __getattr__(self, method):
        def call(*arguments):
            try:
                self._hook(method)
            except ShardUnavailableError as error:
                (future := Future()).set_exception(error)
                return future
            return getattr(self._link, method)(*arguments)

        return call


def failing(link, good_calls):
    calls = iter(range(good_calls))

    def hook(_):
        if next(calls, None) is None:
            raise ShardUnavailableError("it is gone")

    return Hooked(link, hook)


def held(link):
    """The rows' numbers in insert order, each with its priority if it has one."""
    rows, priorities, _ = link.export(0, 10**6).result()
    numbers = numbers_of(rows).tolist() if rows else []
    return numbers if priorities is None else list(zip(numbers, priorities.tolist(), strict=True))


def restored(folder, shards=1, **shard):
    saved, links = SavedReplay(folder, shards), [new_link(**shard) for _ in range(shards)]
    for index, link in enumerate(links):
        assert saved.restore(index, link, never).rows == link.stats().result().size
    return saved, dict(enumerate(links))


def on_disk(folder, shards=1, **shard):
    return [held(link) for link in restored(folder, shards, **shard)[1].values()]


def files(folder):
    return {name: data for name, data in snapshot(folder).items() if data is not None}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    return tmp_path / "checkpoints"


def test_a_save_writes_only_the_new_rows_also_after_a_restore(folder):
    saved, links = restored(folder, capacity=10_000)
    assert not saved.exists()
    insert(links[0], numbered(0, 5000))
    first = saved.save(links, never)
    assert first.new_rows == 5000 and first.new_bytes == sum(map(len, files(folder).values()))
    for start in 5000, 5050:
        before = files(folder)
        insert(links[0], numbered(start, 50))
        result = saved.save(links, never)
        written = [data for name, data in files(folder).items() if before.get(name) != data]
        assert result == (50, sum(map(len, written)), {})
        assert result.new_bytes < first.new_bytes / 20
        saved, links = restored(folder, capacity=10_000)
    assert saved.exists() and held(links[0]) == list(range(5100))


def test_a_restore_says_how_old_each_part_is(folder, monkeypatch):
    saved, links = restored(folder, 2)
    for link in links.values():
        insert(link, numbered(0, 7))
    for now_s, present in (1000.0, links), (1300.0, {0: links[0]}):
        monkeypatch.setattr(time, "time", lambda now_s=now_s: now_s)
        saved.save(present, never)
    monkeypatch.setattr(time, "time", lambda: 1310.0)
    assert [saved.restore(i, new_link(), never) for i in (0, 1)] == [(7, 10), (7, 310)]


@pytest.mark.parametrize("capacity", [20, 10_000])
def test_chunks_neither_outlive_their_rows_nor_pile_up(folder, capacity):
    saved, links = restored(folder, capacity=capacity)
    for start in range(0, 400, 5):
        insert(links[0], numbered(start, 5))
        assert saved.save(links, never).new_rows == 5
        assert len(list(folder.glob("replay/rows-*"))) <= min(capacity // 5, 35)
    assert on_disk(folder, capacity=10_000) == [list(range(400))[-capacity:]]


def test_priorities_of_saved_rows_stay_current_over_grpc(folder, monkeypatch):
    monkeypatch.setattr(replay_export, "PAGE_PRIORITIES", 7)
    monkeypatch.setattr(replay_export, "PRIORITIES_PER_FILE", 40)
    server = ShardServer(Shard(50, 1.0, np.random.default_rng(0)), Access("t"), "127.0.0.1")
    link, saved = RemoteLink(server.address, Access("t")), SavedReplay(folder, 1)
    try:
        for start in range(0, 80, 20):
            insert(link, numbered(start, 20))
            saved.save({0: link}, never)
        numbers, incarnation = np.arange(30, 80), link.stats().result().incarnation
        link.update_priorities(incarnation, numbers, numbers + 0.5, 0).result()
        assert saved.save({0: link}, never).new_rows == 0
    finally:
        link.close()
        server.close(0)
    assert on_disk(folder, alpha=1.0) == [[(n, n + 0.5) for n in range(30, 80)]]


def test_images_take_no_more_room_on_disk_than_in_memory(folder, monkeypatch):
    monkeypatch.setattr(replay_export, "PAGE_ROWS", 64)
    monkeypatch.setattr(replay_export, "IMAGE_CHUNK_BYTES", 100_000)
    rng, count = np.random.default_rng(0), 300
    stacks = np.arange(count + 1)[:, None] + np.arange(4)
    parts = {
        "front": rng.integers(256, size=(count + 4, 24, 32), dtype=np.uint8)[stacks],
        "depth": rng.random((count + 4, 8, 8), np.float32)[stacks],
    }
    obs, next_obs = ({k: v[part] for k, v in parts.items()} for part in (np.s_[:-1], np.s_[1:]))
    rows = to_rows(obs, np.arange(count), *np.ones((2, count), np.float32), next_obs)
    saved, links = restored(folder)
    insert(links[0], rows)

    evictions = iter([8])

    def read_by_a_learner_too(method):
        for _ in range(next(evictions, 0) if method == "frames" else 0):
            links[0].follow(0, 0, 1)

    result = saved.save({0: Hooked(links[0], read_by_a_learner_too)}, never)
    assert result.new_bytes < 1.1 * links[0].stats().result().size_bytes
    back = concatenate([k.export(0, count).result().rows for k in restored(folder, 3)[1].values()])
    assert back.keys() == rows.keys()
    for name, column in rows.items():
        np.testing.assert_array_equal(back[name][np.argsort(back["action"])], column, strict=True)


@pytest.mark.parametrize("shards", [1, 2, 3, 7])
@pytest.mark.parametrize("algo", ["td3", "rainbow"])
def test_a_save_of_the_release_opens_whole_and_is_not_written_again(tmp_path, algo, shards):
    def table():
        rows = saved_rows(tmp_path)
        columns = [rows[name] for name in sorted(rows)]
        return sorted(
            b"".join(map(np.ndarray.tobytes, row))
            for row in zip(*(c[:, None] for c in columns), strict=True)
        )

    folder = shutil.copytree(RELEASED / algo / "checkpoints", tmp_path / "checkpoints")
    rows = sum(count_rows(archive.read_archive(f, "replay")[1]) for f in folder.glob("*/*ors"))
    before, alpha = table(), 1.0 if "priority" in saved_rows(tmp_path) else None
    saved, links = restored(folder, shards, alpha=alpha)
    sizes = [link.stats().result().size for link in links.values()]
    assert sum(sizes) == len(before) == rows and max(sizes) - min(sizes) <= 1
    assert saved.save(links, never).new_rows == 0
    assert table() == before
    for link in links.values():
        old = link.export(0, 1).result().rows
        insert(link, {name: column.repeat(1000, axis=0) for name, column in old.items()})
    saved.save(links, never)
    assert not list(folder.glob("replay-*"))


def test_a_smaller_capacity_keeps_the_newest_rows_of_every_shard(folder):
    saved, links = restored(folder, 2)
    for start in range(0, 100, 10):
        for index, link in links.items():
            insert(link, numbered(1000 * index + start, 10))
        saved.save(links, never)
    assert sorted(on_disk(folder, capacity=40)[0]) == [*range(80, 100), *range(1080, 1100)]


def test_a_shard_that_is_missing_blank_or_failing_keeps_its_part(folder):
    saved, links = restored(folder, 2, alpha=1.0)
    insert(links[1], numbered(500, 10))
    saved.save(links, never)
    kept = held(links[1])
    insert(links[1], numbered(510, 10))
    troubles = [{}, {1: new_link()}, *({1: failing(links[1], calls)} for calls in range(5))]
    for number, trouble in enumerate(troubles):
        insert(links[0], numbered(number, 1))
        result = saved.save({0: links[0]} | trouble, never)
        assert (result.new_rows, list(result.left_out)) == (1, [1])
        assert on_disk(folder, 2, alpha=1.0) == [held(links[0]), kept]
    assert result.left_out == {1: "it is gone"}
    assert saved.save(links, never).new_rows == 10


def test_a_shard_that_was_restored_only_in_part_does_not_replace_its_save(folder):
    saved, links = restored(folder)
    for start in 0, 10:
        insert(links[0], numbered(start, 10))
        saved.save(links, never)
    with pytest.raises(ShardUnavailableError):
        saved.restore(0, failing(half := new_link(), 2), never)
    assert held(half) == list(range(10))
    assert saved.save({0: half}, never).left_out == {0: "its transitions have not been restored"}
    assert on_disk(folder) == [list(range(20))]


def test_a_save_that_ends_during_a_restore_leaves_it_its_files(folder):
    saved, links = restored(folder, capacity=20)
    for start in 0, 10:
        insert(links[0], numbered(start, 10))
        saved.save(links, never)
    insert(links[0], numbered(20, 20))
    pending = [lambda: saved.save(links, never)]
    successor = new_link(20)
    hooked = Hooked(successor, lambda call: call == "insert" and pending and pending.pop()())
    assert saved.restore(0, hooked, never).rows == 20
    insert(successor, numbered(100, 5))
    assert saved.save({0: successor}, never).new_rows == 5
    assert on_disk(folder) == [[*range(5, 20), *range(100, 105)]]


def test_a_ring_that_overtakes_a_save_does_not_keep_it_going(folder, monkeypatch):
    monkeypatch.setattr(replay_export, "PAGE_ROWS", 10)
    saved, links = restored(folder, capacity=50, alpha=1.0)
    insert(links[0], numbered(0, 50))

    def rush(_):
        insert(links[0], numbered(links[0].stats().result().inserted, 15))

    saved.save({0: Hooked(links[0], rush)}, never)
    numbers = [number for number, _ in on_disk(folder, alpha=1.0)[0]]
    assert numbers == sorted(set(numbers)) and len(numbers) >= 20
    saved.save(links, never)
    assert on_disk(folder, capacity=50, alpha=1.0) == [held(links[0])]


@pytest.mark.parametrize("from_the_release", [False, True])
def test_a_kill_at_any_instant_leaves_the_last_save_or_this_one(tmp_path, from_the_release):
    folder = tmp_path / "run" / "checkpoints"
    if from_the_release:
        for shard in 0, 1:
            (save := folder / "replay-00000004").mkdir(parents=True, exist_ok=True)
            rows = numbered(100 * shard, 10) | {"priority": np.ones(10)}
            archive.write_archive(save / f"00{shard}-000000.safetensors", "replay", {}, rows)
        put(save, "manifest.json", b'{"chunks": [1, 1]}')
    saved, links = restored(folder, 2, capacity=10, alpha=1.0)
    if not from_the_release:
        for shard, link in links.items():
            insert(link, numbered(100 * shard, 10))
        saved.save(links, never)
    old = [held(link) for link in links.values()]
    for shard, link in links.items():
        insert(link, numbered(100 * shard + 10, 10))
    new = [held(link) for link in links.values()]
    with states_after_a_kill(folder.parent, tmp_path / "states") as runs:
        saved.save(links, never)
    states = [run / "checkpoints" for run in runs]
    found = [on_disk(state, 2, alpha=1.0) for state in states]
    assert old in found and new in found and all(each in (old, new) for each in found)
    for state in states:  # The next save clears away what the killed one left.
        again, links = restored(state, 2, alpha=1.0)
        again.save(links, never)
        assert len(files(state)) == 6


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_faults_leaves_each_shard_as_it_was_last_saved(folder, monkeypatch, seed):
    rng, shard = random.Random(seed), {"capacity": 40, "alpha": 1.0}

    def write_or_fail(path, data, durable=True):
        if rng.random() < 0.05:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        directory.write_atomically(path, data, durable=False)

    monkeypatch.setattr(archive, "write_atomically", write_or_fail)
    monkeypatch.setattr(saved_replay, "write_atomically", write_or_fail)
    monkeypatch.setattr(replay_export, "MERGE_CHUNKS", 4)
    saved, links = restored(folder, 2, **shard)
    expected = [[], []]
    for step in range(40):
        for index, link in links.items():
            count = rng.choice([1, 2, 2, 3, 50] if step % 10 == 0 else [2])
            insert(link, numbered(200 * step + 100 * index, count), np.full(count, step + 1.0))
        flaky = {index: failing(link, rng.randrange(30)) for index, link in links.items()}
        try:
            left_out = saved.save(flaky, lambda: rng.random() < 0.01).left_out
            expected = [expected[i] if i in left_out else held(links[i]) for i in links]
        except OSError as error:
            assert error.errno == errno.ENOSPC
        assert on_disk(folder, 2, **shard) == expected
        if rng.random() < 0.1:
            links[0] = new_link(**shard)
            saved.restore(0, links[0], never)
        elif rng.random() < 0.05:
            saved, links = restored(folder, 2, **shard)
    assert all(expected)


def test_a_paced_save_rests_until_it_is_wanted_at_once(folder, monkeypatch):
    saved, links = restored(folder)
    insert(links[0], numbered(0, 10))
    now_s, rests = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now_s[0])
    monkeypatch.setattr(time, "sleep", lambda s: (rests.append(s), now_s.append(now_s.pop() + s)))
    slow = {0: Hooked(links[0], lambda _: now_s.append(now_s.pop() + 0.1))}
    saved.save(slow, never, paced=lambda: True)
    assert sum(rests) == pytest.approx(0.2 * replay_export.REST_PER_WORK, abs=0.03)
    rests.clear()
    insert(links[0], numbered(10, 10))
    assert saved.save(slow, never, paced=lambda: len(rests) < 3).new_rows == 10
    assert len(rests) == 3
    rests.clear()
    insert(links[0], numbered(20, 10))
    monkeypatch.setattr(replay_export, "MAX_REST_S", 0.5)
    saved.save(slow, never, paced=lambda: True)
    assert sum(rests) == pytest.approx(0.5, abs=0.03)


def test_damage_costs_only_the_damaged_rows_and_users_files_stay(folder, caplog):
    saved, links = restored(folder)
    insert(links[0], numbered(0, 10))
    saved.save(links, never)
    (first,) = folder.glob("replay/rows-*")
    insert(links[0], numbered(10, 10))
    saved.save(links, never)
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    theirs = ["replay/notes.txt", "replay-00000001/mine.safetensors", "replays/manifest.json"]
    for name in theirs:
        put(folder, name)
    saved, links = restored(folder)
    assert held(links[0]) == list(range(10, 20)) and f"{first.name} is damaged" in caplog.text
    saved.save(links, never)
    assert first.exists() and all((folder / name).exists() for name in theirs)


def test_a_manifest_of_a_later_format_is_refused_and_nothing_is_pruned(folder):
    put(folder, "replay/manifest.json", b'{"format": 4}')
    put(folder, f"replay/rows-{'0' * 16}.safetensors")
    before = snapshot(folder)
    with pytest.raises(InputError, match="format 4: it needs a newer Repertory"):
        SavedReplay(folder, 1).save({0: new_link()}, never)
    assert snapshot(folder) == before


def test_a_chunk_that_could_not_be_read_comes_back_with_a_later_restore(folder):
    saved, links = restored(folder)
    insert(links[0], numbered(0, 10))
    saved.save(links, never)
    (chunk,) = folder.glob("replay/rows-*")
    hidden = chunk.rename(folder / "out of reach")
    saved, links = restored(folder)
    hidden.rename(chunk)
    for start in 10, 20:
        insert(links[0], numbered(start, 10))
        saved.save(links, never)
    saved, links = restored(folder, 2)
    saved.save(links, never)
    assert sorted(number for part in on_disk(folder, 2) for number in part) == list(range(30))


def test_a_live_shard_saves_again_what_was_deleted(folder):
    saved, links = restored(folder)
    for start in 0, 10, 20:
        insert(links[0], numbered(start, 10))
        saved.save(links, never)
    (folder / read_manifest(folder).parts[0].segments[1].file).unlink()
    saved.save(links, never)
    assert on_disk(folder) == [list(range(30))]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: edit(path, b",0,10,", b",0,1,")])
@pytest.mark.parametrize("harmed", ["manifest.json", "manifest-copy.json", "manifest*.json"])
def test_a_lost_manifest_gives_way_to_its_copy_or_else_its_chunks_are_set_aside(
    folder, harmed, harm
):
    saved, links = restored(folder)
    insert(links[0], numbered(0, 10))
    saved.save(links, never)
    (chunk,) = (path.read_bytes() for path in folder.glob("replay/rows-*"))
    for path in list(folder.glob(f"replay/{harmed}")):
        harm(path)
    saved, links = restored(folder)
    insert(links[0], numbered(10, 10))
    saved.save(links, never)
    assert on_disk(folder) == [list(range(10 if "*" in harmed else 0, 20))]
    assert chunk in snapshot(folder.parent).values()


ON_A_SMALL_DISK = """
import sys
from tests.store.test_saved_replay import *

(folder := Path(sys.argv[1]) / "checkpoints").mkdir()
(folder / "00000001.safetensors").write_bytes(bytes(300_000))
shard = {"capacity": 10**6, "alpha": float(sys.argv[2]) or None}
(saved, links), total = restored(folder, 2, **shard), 0
for rows in 5000, 150_000, 5000, 30_000, 5000:
    for link in links.values():
        insert(link, numbered(total, rows))
    total += rows
    saved.save(links, never)
    parts = [np.array(part).reshape(len(part), -1)[:, 0] for part in on_disk(folder, 2, **shard)]
    assert all(part.tolist() == list(range(total - len(part), total)) for part in parts)
    assert saved.unsaved_rows == 2 * total - sum(map(len, parts))
print(sum(map(len, files(folder / "replay").values())), saved.unsaved_rows)
for number in 2, 3, 4:
    (folder / f"{number:08}.safetensors").write_bytes(bytes(300_000))
"""


@pytest.mark.parametrize("alpha", ["0", "1"])
def test_a_small_disk_gets_the_newest_transitions_and_keeps_room_for_checkpoints(tmp_path, alpha):
    require("unshare")
    script = 'mount -t tmpfs -o size=4m tmpfs "$2" && "$0" -c "$1" "$2" "$3"'
    command = ["bash", "-c", script, sys.executable, ON_A_SMALL_DISK, tmp_path, alpha]
    output = subprocess.check_output(
        ["unshare", "--map-root-user", "--mount", *command], cwd=ROOT, text=True, timeout=60
    )
    saved_bytes, unsaved_rows = map(int, output.split())
    assert saved_bytes > 1_800_000 and unsaved_rows > 0  # Replay may take 3.1 MB.
