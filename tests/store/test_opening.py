import json
import shutil
import subprocess
import sys

import pytest

from repertory import InputError, load_config
from repertory.store.directory import RunDirectory, write_atomically, write_output
from repertory.store.opening import open_run
from tests.store.support import (
    RELEASED,
    advance,
    opened,
    put,
    snapshot,
    states_after_a_kill,
    upload,
)
from tests.system.support import ROOT

CLASHES = [
    *("config.yaml", "summary.json", "metrics.jsonl", "changes.jsonl", "events.out.tfevents.1.x"),
    *("policy.safetensors", "best.safetensors", "token", "certificate.pem", "lock"),
    *("checkpoints", "checkpoints/model.pt", "checkpoints/00000001.safetensors", "videos/cat.mp4"),
    *("summary.json.partial", "repertory-run.json"),
]


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("name", CLASHES)
@pytest.mark.parametrize("place", ["run", "mirror"])
def test_a_users_file_under_one_of_our_names_is_refused_unchanged(tmp_path, place, name, resume):
    put(tmp_path / place, name)
    before = snapshot(tmp_path)
    with (
        pytest.raises(InputError, match=name),
        opened(tmp_path / "run", tmp_path / "mirror", resume),
    ):
        pass
    assert snapshot(tmp_path) == before


def test_a_users_config_summary_and_checkpoints_together_are_no_run(tmp_path):
    put(tmp_path, "config.yaml", b"optimizer: adam\n")
    put(tmp_path, "summary.json", b'{"status": "done", "format": 1}')
    put(tmp_path, "checkpoints/00000001.safetensors")
    config = load_config(env={"id": "Pendulum-v1"}, run={"dir": tmp_path, "resume": True})
    assert config.env.id == "Pendulum-v1"
    with pytest.raises(InputError, match="was not written by a run"), opened(tmp_path):
        pass


def test_users_other_files_are_neither_pruned_nor_mirrored(tmp_path):
    run, store = tmp_path / "run", tmp_path / "mirror"
    put(run, "notes.txt")
    put(store, "README")
    theirs = ["model.pt", "7.safetensors", "20240101.safetensors", "replay/notes.txt"]
    with opened(run, store, resume=False) as (directory, mirror):
        advance(directory, 1)
        upload(directory, mirror)
        for name in theirs:
            put(directory.checkpoints, name)
            put(store / "checkpoints", name, b"only here")
        kept = directory.checkpoints / "00000900.safetensors"
        shutil.copy(directory.checkpoints / "00000001.safetensors", kept)
        for env_steps in range(2, 6):
            advance(directory, env_steps)
            upload(directory, mirror)
    assert kept.exists() and len(directory.contents().checkpoints()) == 2
    assert {(directory.checkpoints / name).read_bytes() for name in theirs} == {b"the user's"}
    assert {(store / "checkpoints" / name).read_bytes() for name in theirs} == {b"only here"}
    assert (store / "README").exists() and not (store / "notes.txt").exists()


def test_an_output_file_spares_a_users_partial_file(tmp_path):
    put(tmp_path, "plot.png.partial")
    write_output(tmp_path / "plot.png", b"ours")
    assert snapshot(tmp_path) == {"plot.png.partial": b"the user's", "plot.png": b"ours"}


def test_our_copy_of_a_certificate_is_replaced_and_a_users_is_refused(tmp_path):
    for certificate in b"first", b"first", b"second", None:
        with opened(tmp_path) as (directory, _):
            directory.write_credentials("token", certificate)
            advance(directory, 1)
        assert snapshot(tmp_path).get("certificate.pem") == certificate
    put(tmp_path, "certificate.pem")
    with pytest.raises(InputError, match=r"certificate\.pem was not written"), opened(tmp_path):
        pass


@pytest.mark.parametrize("source", ["/etc/tls/mine.pem", "null", "RUN/certificate.pem"])
def test_a_certificate_in_a_run_of_the_release_is_ours_if_it_was_copied_there(tmp_path, source):
    run = shutil.copytree(RELEASED / "td3", tmp_path / "run")
    config = (run / "config.yaml").read_text()
    setting = f"tls_certificate: {source.replace('RUN', str(run))}"
    put(run, "config.yaml", config.replace("tls_certificate: null", setting).encode())
    put(run, "certificate.pem")
    if source.startswith("/etc"):
        with opened(run) as (directory, _):
            assert directory.owns_certificate()
    else:
        with pytest.raises(InputError, match=r"certificate\.pem"), opened(run):
            pass


def test_a_start_that_is_killed_at_any_instant_can_be_repeated(tmp_path):
    (run := tmp_path / "run").mkdir()
    with (
        states_after_a_kill(run, tmp_path / "states") as states,
        opened(run, resume=False) as (directory, _),
    ):
        directory.write_credentials("token", b"certificate")
        write_atomically(directory.summary, b'{"status": "starting"}')
    assert len(states) > 8
    for state in *states, run:
        with opened(state, resume=False) as (directory, _):
            assert directory.contents().identity()


@pytest.mark.parametrize("earlier", ["nothing", "ours", "the release's"])
def test_withdrawing_leaves_everything_as_it_was(tmp_path, earlier):
    directory = RunDirectory(tmp_path / "new" / "run")
    if earlier == "ours":
        with opened(directory.path):
            directory.write_credentials("old", b"old")
            advance(directory, 1)
    elif earlier == "the release's":
        shutil.copytree(RELEASED / "td3", directory.path, ignore=shutil.ignore_patterns("lock"))
    before = snapshot(tmp_path)
    with open_run(directory, None, resume=True) as withdraw:
        directory.write_credentials("new", b"new")
        write_atomically(directory.summary, b"{}")
        withdraw()
    assert snapshot(tmp_path) == before
    assert earlier != "ours" or directory.token.stat().st_mode & 0o777 == 0o600


def test_a_run_is_refused_while_it_is_live_and_without_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("repertory.store.directory._LOCK_WAIT_S", 0)
    with opened(tmp_path) as (directory, _):
        advance(directory, 1)
        before = snapshot(tmp_path)
        with pytest.raises(InputError, match="in use by a live run"), opened(tmp_path):
            pass
    with pytest.raises(InputError, match="Add --resume"), opened(tmp_path, resume=False):
        pass
    assert snapshot(tmp_path) == before


def test_the_summary_tells_the_truth_from_the_start_to_after_the_end(tmp_path):
    keys = json.loads((RELEASED / "td3" / "summary.json").read_text()).keys()
    with opened(tmp_path) as (directory, _):
        first = directory.read_summary()
        assert first["status"] == "starting" and first.keys() >= keys
    assert directory.read_summary()["status"] == "lost"
    with opened(tmp_path):
        advance(directory, 7)
        assert directory.read_summary() == {"status": "running", "env_steps": 7, "actors": 2}
    lost = directory.read_summary()
    assert (lost["status"], lost["env_steps"], lost["actors"]) == ("lost", 7, 0)
    with opened(tmp_path):
        assert directory.read_summary() == first | {"env_steps": 7}
        advance(directory, 8)
        assert directory.read_summary()["status"] == "running"


def test_an_ended_run_of_the_release_shows_nothing_live():
    directory = RunDirectory(RELEASED / "td3")
    stored, shown = json.loads(directory.summary.read_text()), directory.read_summary()
    for key in "actors", "workers", "metrics_url", "control_address":
        assert stored[key] and not shown[key]
    assert not any(shown[key] for key in ("env_steps_per_s", "updates_per_s", "shard_addresses"))
    assert (shown["status"], shown["bottleneck"]) == ("finished", "none")
    assert shown["env_steps"] == stored["env_steps"]


def test_opening_a_run_imports_nothing_slow():
    code = (
        "import sys, repertory.store.opening, repertory.store.mirror;"
        "print({'numpy', 'fsspec', 'grpc', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
