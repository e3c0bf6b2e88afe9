"""The mirror on a real S3 server: SeaweedFS, on loopback in a network with no route out."""

import fcntl
import json
import os
import socket
import subprocess
from contextlib import suppress

import fsspec
import pytest

from benchmarks.runs import eventually
from repertory import InputError
from tests.store.support import fetched, put, train
from tests.system.support import require

pytestmark = [pytest.mark.sealed, pytest.mark.slow]

KEY, SECRET, PORT = "dummy-key", "dummy-secret", 18333


@pytest.fixture(scope="module")
def ports():
    """The server's are fixed, so parallel workers take turns."""
    with open(__file__) as file:  # noqa: PTH123
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@pytest.fixture(scope="module")
def s3(tmp_path_factory, ports):
    require("weed")
    folder = tmp_path_factory.mktemp("weed")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    put(folder, "s3.json", json.dumps({"identities": [user]}).encode())
    options = [f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    options += ["-master.volumeSizeLimitMB=16", "-master.raftHashicorp", "-volume.max=20"]
    options += ["-s3", f"-s3.port={PORT}", f"-s3.config={folder}/s3.json"]
    client = {"endpoint_url": f"http://127.0.0.1:{PORT}", "region_name": "us-east-1"}
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(["weed", "server", *options], stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
            patch.setenv(name, os.devnull)
        patch.setitem(
            fsspec.config.conf, "s3", {"key": KEY, "secret": SECRET, "client_kwargs": client}
        )

        def is_up():
            with suppress(OSError), socket.create_connection(("127.0.0.1", PORT), 1):
                return True

        try:
            eventually(is_up, 60)
            (fs := fsspec.filesystem("s3")).mkdir("runs")
            yield fs
        finally:
            server.kill()


def test_nodes_take_turns_and_names_are_never_patterns(s3, tmp_path):
    # As patterns, the second name would match the first.
    names, newest = ["run1", "r?n[1]*"], {}
    for index, name in enumerate(names):
        uri, a, b = f"s3://runs/{name}", tmp_path / f"a{index}", tmp_path / f"b{index}"
        train(a, uri, 10 + index)
        newest[uri] = train(b, uri, 20 + index, 30)
        assert train(a, uri) == newest[uri]
    for uri, expected in newest.items():
        assert fetched(tmp_path / "c", uri) == expected
        assert s3.cat_file(f"{uri}/policy.safetensors") == expected["policy.safetensors"]
        assert not s3.exists(f"{uri}/checkpoints/00000001.safetensors")


def test_a_long_journal_goes_on_in_parts_and_a_lost_manifest_costs_no_state(s3, tmp_path):
    train(run := tmp_path / "a", uri := "s3://runs/long", 10)
    put(run, "metrics.jsonl", b"a long record\n" * 500_000)
    train(run, uri)
    before = s3.find(uri, detail=True)
    expected = train(run, uri, 20)
    s3.invalidate_cache()
    after = s3.find(uri, detail=True)
    sent = (v["size"] for k, v in after.items() if before.get(k, {}).get("ETag") != v["ETag"])
    assert 0 < sum(sent) < 50_000 and fetched(tmp_path / "b", uri) == expected
    s3.rm_file(f"{uri}/repertory-mirror.json")
    assert fetched(tmp_path / "b", uri).keys() == expected.keys()
    assert train(run, uri) == expected == fetched(tmp_path / "b", uri)


def test_wrong_credentials_are_refused_at_the_start(s3, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["s3"], "secret", "wrong")
    with pytest.raises(InputError, match=r"cannot read checkpoint\.mirror s3://runs/x"):
        train(tmp_path / "run", "s3://runs/x")
    assert not (tmp_path / "run").exists()
