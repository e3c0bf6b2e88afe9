import itertools
import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from repertory import InputError, load_config
from repertory.store.archive import write_archive
from repertory.store.contents import REPLAY_MANIFEST, SYNCED
from repertory.store.directory import dump_manifest, load_manifest
from repertory.store.mirror import MirrorError
from repertory.store.mirror_storage import MANIFEST, Manifest
from repertory.store.saved_replay import SavedReplay
from tests.replay.support import numbered
from tests.store.support import (
    RELEASED,
    advance,
    fetched,
    flip,
    insert,
    never,
    new_link,
    opened,
    put,
    snapshot,
    state,
    states_after_a_kill,
    train,
    upload,
)

URI = "bucket://runs/one"


class Bucket(MemoryFileSystem):
    """An object store: it cannot append. `hook` hears each operation."""

    protocol, cachable = "bucket", False

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("bucket://").strip("/")

    def _open(self, path, mode="rb", **options):
        assert mode in ("rb", "wb")
        Bucket.hook("write" if mode == "wb" else "read", path)
        file = super()._open(path, mode, **options)
        if mode == "wb":
            Bucket.written.append(file)
        return file

    def rm_file(self, path):
        Bucket.hook("remove", path)
        super().rm_file(path)


@pytest.fixture(autouse=True)
def bucket():
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    Bucket.store, Bucket.pseudo_dirs, Bucket.written = {}, [""], []
    Bucket.hook = lambda operation, path: None


@pytest.fixture(params=["folder", "bucket"])
def uri(request, tmp_path):
    return URI if request.param == "bucket" else str(tmp_path / "mirror [1]")


def fail_after(count, error=None, only=None):
    calls = itertools.count()

    def hook(operation, path):
        if only in (None, operation) and next(calls) >= count:
            raise error or ConnectionError("the network is down")

    Bucket.hook = hook


def recover():
    Bucket.hook = lambda operation, path: None


def in_bucket():
    return {name: file.getvalue() for name, file in Bucket.store.items()}


def save_replay(path, *starts):
    """One save, with a chunk of its own, for each start."""
    saved, link = SavedReplay(path / "checkpoints", 1), new_link()
    for start in starts:
        insert(link, numbered(start, 5))
        saved.save({0: link}, never)


def test_the_newer_state_wins_in_either_direction(tmp_path, uri):
    a, b = tmp_path / "a", tmp_path / "b"
    train(a, uri, 10)
    train(a, uri, 11, 12, 13, uploads=False)  # Its checkpoints get the higher numbers.
    newer = train(b, uri, 20)
    assert train(a, uri) == newer
    newest = train(a, uri, 30, uploads=False)
    assert train(a, uri) == newest == train(b, uri)


def test_a_later_save_of_replay_alone_makes_a_state_newer(tmp_path, uri):
    train(tmp_path / "a", uri, 10)
    older = train(tmp_path / "b", uri)
    save_replay(tmp_path / "a", 50)
    assert older != train(tmp_path / "a", uri) == train(tmp_path / "b", uri)


def test_another_runs_mirror_is_refused_and_both_stay_as_they_were(tmp_path, uri):
    train(tmp_path / "a", uri, 10)
    train(tmp_path / "other", None, 5, uploads=False)
    before = snapshot(tmp_path), in_bucket()
    with pytest.raises(InputError, match="holds another run"):
        train(tmp_path / "other", uri)
    with pytest.raises(InputError, match="add --resume"), opened(tmp_path / "new", uri, False):
        pass
    assert (snapshot(tmp_path), in_bucket()) == before


def test_a_start_that_was_killed_before_any_checkpoint_gives_way_to_the_mirror(tmp_path, uri):
    train(tmp_path / "a", uri, uploads=False)
    assert train(tmp_path / "b", uri, 10) == train(tmp_path / "a", uri)


@pytest.mark.parametrize(
    ("shares_a_past", "cause"), [(True, "a newer state"), (False, "another run")]
)
def test_an_upload_spares_a_mirror_that_has_moved_on(tmp_path, uri, shares_a_past, cause):
    with opened(tmp_path / "a", uri) as (directory, mirror):
        advance(directory, 10)
        if shares_a_past:
            upload(directory, mirror)
        theirs = train(tmp_path / "b", uri, 20)
        advance(directory, 15 if shares_a_past else 25)
        with pytest.raises(MirrorError, match=f"holds {cause}"):
            upload(directory, mirror)
    assert fetched(tmp_path / "c", uri) == theirs


def test_an_upload_that_is_overtaken_does_not_commit(tmp_path):
    train(tmp_path / "a", URI, 10)

    def overtake(operation, path):
        if operation == "write":
            recover()
            train(tmp_path / "b", URI, 20)

    with opened(tmp_path / "a", URI) as (directory, mirror):
        advance(directory, 15)
        Bucket.hook = overtake
        with pytest.raises(MirrorError, match="changed by others"):
            upload(directory, mirror)
    assert fetched(tmp_path / "c", URI) == state(tmp_path / "b")


@pytest.mark.parametrize("is_first", [True, False])
def test_an_upload_that_is_cut_at_any_instant_leaves_a_whole_state(tmp_path, is_first):
    old = {} if is_first else train(tmp_path / "a", URI, 10, 11)
    start, found, synced = in_bucket(), [], snapshot(tmp_path).get(f"a/{SYNCED}", b"")
    new = train(tmp_path / "a", URI, 12, uploads=False)
    for count in itertools.count():
        Bucket.store = {}
        Bucket().pipe(start)
        put(tmp_path / "a", SYNCED, synced)
        with opened(tmp_path / "a", URI) as (directory, mirror):
            fail_after(count)
            try:
                upload(directory, mirror)
                break
            except MirrorError:
                recover()
        found.append(fetched(tmp_path / "b", URI))
        train(tmp_path / "a", URI)  # The next upload makes up for it, and leaves nothing over.
        listed = json.loads(in_bucket()["/runs/one/repertory-mirror.json"])["files"]
        keys = {key for entry in listed.values() for key, _ in entry["pieces"]}
        needed = {*keys, *listed, "repertory-mirror.json"}
        assert {name.removeprefix("/runs/one/") for name in Bucket.store} == needed
        assert fetched(tmp_path / "b", URI) == new
    assert old in found and new in found and all(each in (old, new) for each in found)


def test_a_fetch_that_fails_at_any_read_changes_nothing(tmp_path):
    train(tmp_path / "a", URI, 10)
    new = train(tmp_path / "b", URI, 20, 21)
    for run in tmp_path / "a", tmp_path / "empty" / "node":
        before = snapshot(tmp_path)
        for count in itertools.count():
            fail_after(count, only="read")
            try:
                assert train(run, URI, uploads=False) == new
                break
            except InputError as error:
                assert "the network is down" in str(error) and snapshot(tmp_path) == before
        assert count > 5


def test_a_fetch_that_is_killed_at_any_instant_leaves_a_whole_state(tmp_path):
    old, new = train(tmp_path / "a", URI, 10), train(tmp_path / "b", URI, 20, 21)
    with states_after_a_kill(tmp_path / "a", tmp_path / "states") as states:
        train(tmp_path / "a", URI, uploads=False)
    found = [train(each, None, uploads=False) for each in states]
    assert old in found and new in found and all(each in (old, new) for each in found)


def test_a_save_that_prunes_files_during_an_upload_is_uploaded_whole(tmp_path):
    def save_again(operation, path):
        if "rows-" in path:
            recover()
            save_replay(directory.path, 300)

    with opened(tmp_path / "a", URI) as (directory, mirror):
        advance(directory, 10)
        save_replay(directory.path, 100, 200)
        second = max(directory.checkpoints.glob("replay/rows-*"))
        Bucket.hook = save_again
        upload(directory, mirror)
    assert not second.exists() and fetched(tmp_path / "b", URI) == state(tmp_path / "a")


@pytest.mark.parametrize("error", [FileNotFoundError("no such bucket"), PermissionError("denied")])
def test_a_mirror_that_takes_no_files_is_refused_at_the_start_and_raises_later(tmp_path, error):
    fail_after(0, error, only="write")
    with pytest.raises(InputError, match=f"cannot write to checkpoint.mirror {URI}: .*{error}"):
        train(tmp_path / "a", URI)
    assert not snapshot(tmp_path)
    recover()
    with opened(tmp_path / "a", URI) as (directory, mirror):
        advance(directory, 10)
        fail_after(0, error, only="write")
        with pytest.raises(MirrorError, match=str(error)):
            upload(directory, mirror)


def test_a_users_file_in_the_way_of_an_upload_is_named_and_kept(tmp_path):
    with opened(tmp_path / "a", tmp_path / "mirror") as (directory, mirror):
        advance(directory, 10)
        upload(directory, mirror)
        put(tmp_path / "mirror", name := "checkpoints/00000002.safetensors")
        advance(directory, 20)
        with pytest.raises(MirrorError, match=name):
            upload(directory, mirror)
    assert (tmp_path / "mirror" / name).read_bytes() == b"the user's"


def test_only_new_files_and_the_new_ends_of_logs_are_sent(tmp_path):
    with opened(tmp_path / "a", URI) as (directory, _):
        advance(directory, 10)
        logs = directory.journal, directory.changes, directory.path / "events.out.tfevents.1.host"
        for log in logs:
            log.write_bytes(b"a long record\n" * 100_000)
        write_archive(directory.earlier_best(10), "policy", {}, {"weight": np.zeros(25_000)})
    train(tmp_path / "a", URI)
    Bucket.written.clear()
    for number in range(30):  # Each is another invocation.
        for log in logs:
            with log.open("ab") as file:
                file.write(b"record %05d\n" % number * 2000)
        expected = train(tmp_path / "a", URI)
    assert sum(len(file.getvalue()) for file in Bucket.written) < 4 * (30 * 3 * 26_000)
    assert len(Bucket.store) < 2 * len(expected) + 3 * 6
    assert fetched(tmp_path / "b", URI) == expected


def test_a_mirror_in_a_folder_has_its_logs_whole_and_extends_them_in_place(tmp_path):
    train(tmp_path / "a", tmp_path / "mirror", 10)
    put(tmp_path / "a", "metrics.jsonl", b"a long record\n" * 100_000)
    train(tmp_path / "a", tmp_path / "mirror")
    with (tmp_path / "mirror" / "metrics.jsonl").open("rb") as earlier_file:
        expected = train(tmp_path / "a", tmp_path / "mirror", 20)
        assert earlier_file.read() == expected["metrics.jsonl"]
    assert state(tmp_path / "mirror") == expected


def test_a_log_that_took_another_course_is_sent_anew(tmp_path, uri):
    train(tmp_path / "a", uri, 10)
    put(tmp_path / "a", "metrics.jsonl", b"a long record\n" * 100_000)
    train(tmp_path / "a", uri)
    train(tmp_path / "b", uri, 30, 31, uploads=False)
    train(tmp_path / "a", uri, 20)
    assert train(tmp_path / "b", uri) == fetched(tmp_path / "c", uri)


def test_parsing_a_config_reads_the_newest_and_writes_nothing(tmp_path, uri):
    train(tmp_path / "a", uri, 10)
    train(tmp_path / "b", uri, 20)
    train(tmp_path / "c", uri, 30, uploads=False)
    before = snapshot(tmp_path), in_bucket()
    for node, seed in ("a", 20), ("b", 20), ("c", 30), ("new", 20):
        run = {"dir": tmp_path / node, "resume": True}
        assert load_config(run=run, checkpoint={"mirror": uri}).run.seed == seed
    assert (snapshot(tmp_path), in_bucket()) == before


def test_a_mirror_of_the_release_belongs_to_its_run_and_to_no_other(tmp_path):
    runs = shutil.copytree(RELEASED, tmp_path / "runs")
    with pytest.raises(InputError, match="holds another run"):
        train(runs / "td3", runs / "mirror")
    shutil.copytree(runs / "d3pg", runs / "stale")
    train(runs / "d3pg", runs / "mirror")
    newer = train(tmp_path / "b", runs / "mirror", 10**6, 10**6 + 1)
    assert train(runs / "d3pg", runs / "mirror") == newer == state(runs / "mirror")
    assert train(runs / "stale", runs / "mirror") == newer


def test_an_index_that_names_a_path_outside_the_run_is_refused(tmp_path):
    index = b'{"revision": "1", "files": {"../elsewhere": {"first_bytes": 0}}}'
    put(tmp_path / "mirror", "repertory-mirror.json", index)
    with pytest.raises(InputError, match=r"repertory-mirror\.json that no run wrote"):
        train(tmp_path / "run", tmp_path / "mirror")


def test_a_chunk_that_another_node_never_got_is_not_taken_for_replaced(tmp_path):
    here, mirror = tmp_path / "here", tmp_path / "mirror"
    train(here, mirror, 100)
    (chunk,) = here.glob("checkpoints/replay/rows-*")
    sound = chunk.read_bytes()
    flip(mirror / chunk.relative_to(here))
    train(tmp_path / "there", mirror, 200)
    train(here, mirror, uploads=False)
    assert sound in snapshot(here).values()


@pytest.mark.parametrize("lost", ["the upload's end", "the replay buffer's manifest"])
def test_a_chunk_that_only_the_mirror_has_and_nothing_lists_is_set_aside(tmp_path, lost):
    mirrored, run = tmp_path / "mirror", tmp_path / "run"
    with opened(run, mirrored) as (directory, mirror):
        advance(directory, 100)
        upload(directory, mirror)
        shutil.rmtree(run / "checkpoints/replay", ignore_errors=True)
        save_replay(run, 0)
        (chunk,) = (run / "checkpoints/replay").glob("rows-*")
        data = chunk.read_bytes()
        if lost == "the upload's end":
            put(mirrored, chunk.relative_to(run), data)
        else:
            upload(directory, mirror)
            manifest = Manifest(**load_manifest((mirrored / MANIFEST).read_bytes(), run, dict))
            del manifest.files[REPLAY_MANIFEST]
            (mirrored / REPLAY_MANIFEST).unlink()
            put(mirrored, MANIFEST, dump_manifest(manifest.model_dump(mode="json")))
    with opened(run, mirrored) as (directory, mirror):
        shutil.rmtree(run / "checkpoints/replay")
        save_replay(run, 10)
        upload(directory, mirror)
    assert data in snapshot(mirrored).values()


@pytest.mark.parametrize("harm", [flip, Path.unlink])
def test_a_save_that_arrives_without_a_chunk_destroys_none_of_the_save_before(tmp_path, harm):
    mirrored, run = tmp_path / "mirror", tmp_path / "run"
    with opened(run, mirrored) as (directory, mirror):
        advance(directory, 100)
        upload(directory, mirror)
        (earlier,) = (chunk.read_bytes() for chunk in mirrored.glob("checkpoints/replay/rows-*"))
        shutil.rmtree(run / "checkpoints/replay")
        save_replay(run, 10)
        harm(*(run / "checkpoints/replay").glob("rows-*"))
        upload(directory, mirror)
    assert earlier in snapshot(mirrored).values()
