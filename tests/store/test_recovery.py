"""The rule for missing, damaged and forked state."""

import shutil
from pathlib import Path

import pytest

from repertory import InputError
from repertory.store.archive import write_archive
from repertory.store.checkpoints import latest_checkpoint
from repertory.store.recovery import clear_the_way
from repertory.store.saved_replay import SavedReplay
from tests.replay.support import numbered
from tests.store.support import (
    advance,
    fetched,
    flip,
    insert,
    never,
    new_link,
    opened,
    snapshot,
    state,
    train,
    upload,
)

HARMS = pytest.mark.parametrize("harm", [Path.unlink, flip, lambda path: path.write_bytes(b"")])


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def set_aside(path):
    return {file.read_bytes() for file in path.glob("set-aside/**/*") if file.is_file()}


def stored_files(path):
    return [path / name for name, data in sorted(snapshot(path).items()) if data]


@pytest.mark.parametrize("missing", ["checkpoints", "config.yaml"])
def test_missing_state_is_refused_unless_the_mirror_has_it(tmp_path, mirror, missing):
    whole = train(run := tmp_path / "run", mirror, 10, 20)
    shutil.move(run / missing, tmp_path / "elsewhere")
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=r"missing, so .* cannot be resumed"), opened(run):
        pass
    assert snapshot(tmp_path) == before
    assert train(run, mirror) == whole


def test_what_a_resume_would_overwrite_is_set_aside(tmp_path):
    with opened(tmp_path) as (directory, _):
        advance(directory, 10)
        advance(directory, 20)
        write_archive(directory.policy, "policy", {"updates": 7}, {})
        write_archive(directory.best, "policy", {}, {})
        flip(newest := directory.checkpoints / "00000002.safetensors")
        directory.best.write_bytes(b"damaged")
        at_risk = {path.read_bytes() for path in (newest, directory.policy, directory.best)}
        clear_the_way(directory)
    assert set_aside(tmp_path) == at_risk
    assert latest_checkpoint(directory.checkpoints).totals.env_steps == 10


@HARMS
def test_any_one_file_of_a_mirror_can_go_and_the_run_is_fetched_whole(tmp_path, mirror, harm):
    whole = train(tmp_path / "a", mirror, 10, 20)
    sound = shutil.copytree(mirror, tmp_path / "sound")
    for path in stored_files(mirror):
        harm(path)
        # Only a chunk of replay is too large to have a spare.
        expected = {k: v for k, v in whole.items() if "rows-" not in k or k not in str(path)}
        assert fetched(tmp_path / "b", mirror) == expected, path
        assert train(tmp_path / "a", mirror) == whole
        shutil.rmtree(mirror)
        shutil.copytree(sound, mirror)


@HARMS
def test_harm_to_a_live_directory_does_not_reach_the_mirror(tmp_path, mirror, harm):
    for number in range(len(train(tmp_path / "first", None, 10, 20, uploads=False))):
        run, uri = tmp_path / f"run{number}", mirror / str(number)
        with opened(run, uri) as (directory, live):
            advance(directory, 10)
            advance(directory, 20)
            upload(directory, live)
            whole, config = state(run), directory.config.read_bytes()
            harm(run / (name := sorted(whole)[number]))
            live.upload(config, checkpoints_kept=2)
        kept = {*fetched(tmp_path / "b", uri).values(), *set_aside(uri)}
        assert whole[name] in kept or name == "summary.json"


@pytest.mark.parametrize("harm", [Path.unlink, flip])
def test_a_resume_recovers_an_archive_from_the_mirror(tmp_path, mirror, harm):
    whole = train(run := tmp_path / "run", mirror, 10, 20)
    for pattern in "policy.*", "checkpoints/00000002.*", "checkpoints/replay/rows-*":
        harm(path := next(run.glob(pattern)))
        damaged = {path.read_bytes()} if path.exists() else set()
        assert train(run, mirror) == whole and damaged <= set_aside(run)


@pytest.mark.parametrize("first", ["a", "b"])
def test_a_copy_is_refused_its_originals_mirror(tmp_path, mirror, first):
    train(a := tmp_path / "a", mirror, 10)
    b = shutil.copytree(a, tmp_path / "b")
    if first == "a":
        train(a, mirror, 20)
    train(b, None, 30, uploads=False)
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=f"belongs to {a}, of which {b} is a copy"):
        train(b, mirror)
    assert snapshot(tmp_path) == before
    assert train(b, tmp_path / "own", 40) == fetched(tmp_path / "c", tmp_path / "own")
    assert train(a, mirror, 25) == fetched(tmp_path / "c", mirror)


@pytest.mark.parametrize(("first", "second"), ["ab", "ba", "bc"])
def test_of_copies_that_cannot_see_each_other_the_first_to_go_on_keeps_the_mirror(
    tmp_path, mirror, first, second
):
    def on_machine(name, *stages):
        """Each has the run at the same path."""
        (tmp_path / name).rename(tmp_path / "run")
        try:
            return train(tmp_path / "run", mirror, *stages)
        finally:
            (tmp_path / "run").rename(tmp_path / name)

    train(tmp_path / "run", mirror, 10)
    (tmp_path / "run").rename(tmp_path / "a")
    for name in "bc":
        shutil.copytree(tmp_path / "a", tmp_path / name)
    newest = on_machine(first, 20)
    with pytest.raises(InputError, match="the two have forked"):
        on_machine(second)
    assert on_machine(first) == newest == fetched(tmp_path / "d", mirror)


def test_a_directory_that_was_moved_is_no_fork(tmp_path, mirror):
    train(tmp_path / "a", mirror, 10)
    newer = train(tmp_path / "other node", mirror, 20)
    shutil.copytree(tmp_path / "a", tmp_path / "b")  # As `mv` does between disks.
    shutil.rmtree(tmp_path / "a")
    assert train(tmp_path / "b", mirror) == newer
    assert train(tmp_path / "b", mirror, 30) == train(tmp_path / "other node", mirror)
    assert not list(tmp_path.rglob("set-aside"))


@pytest.mark.parametrize("env_steps", [15, 30])
def test_of_two_nodes_that_went_on_apart_the_one_behind_is_set_aside(tmp_path, mirror, env_steps):
    train(a := tmp_path / "a", mirror, 10)
    ours = train(a, mirror, env_steps, uploads=False)
    theirs = train(tmp_path / "b", mirror, 20)
    winner, loser, place = (theirs, ours, a) if env_steps < 20 else (ours, theirs, mirror)
    assert train(a, mirror) == winner == fetched(tmp_path / "c", mirror)
    del loser["summary.json"]
    assert set(loser.values()) - set(winner.values()) == set_aside(place)


def test_a_node_keeps_what_the_mirror_lost_before_another_line_took_it_over(tmp_path, mirror):
    train(a := tmp_path / "a", mirror, 10)
    train(a, mirror, 30, uploads=False)
    checkpoint = train(b := tmp_path / "b", mirror, 20)["checkpoints/00000002.safetensors"]
    for path in stored_files(mirror):
        if path.read_bytes() == checkpoint:
            path.unlink()
    assert train(a, mirror) == train(b, mirror) and checkpoint in set_aside(b)


def test_a_fetch_spares_a_chunk_that_only_this_node_still_has(tmp_path, mirror):
    train(a := tmp_path / "a", mirror, 10)
    (chunk,) = a.glob("checkpoints/replay/rows-*")
    (mirror / chunk.relative_to(a)).unlink()
    with opened(tmp_path / "b", mirror) as (directory, live):
        saved, link = SavedReplay(directory.checkpoints, 1), new_link()
        assert saved.restore(0, link, never).rows == 0
        insert(link, numbered(100, 3))
        saved.save({0: link}, never)
        upload(directory, live)
    train(a, mirror)
    assert SavedReplay(a / "checkpoints", 1).restore(0, new_link(), never).rows == 5 + 3
