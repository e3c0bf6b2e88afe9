"""MLflow's local store and an offline W&B run, through their real clients."""

import json
import socket
import tempfile

import pytest

import repertory
from repertory.store.journal import read_journal
from tests.system.support import train_inline

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_calls_home(monkeypatch, tmp_path):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HOME": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def figures(records):
    skipped = ("format", "env_steps")
    return sorted(
        (key, record["env_steps"], value)
        for record in records
        for key, value in record.items()
        if key not in skipped and not key.startswith("_")
    )


def wandb_records(run_dir):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in run_dir.glob("wandb/offline-run-*/*.wandb"):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):  # LevelDB's log format: blocks of fragments with a header each.
            if (left := 32768 - at % 32768) < 7:
                at += left
                continue
            length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                items, pending = Record.FromString(pending).history.item, b""
                yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}


def test_both_hold_the_journals_figures_once_across_an_outage_and_a_resume(
    tmp_path, monkeypatch, caplog
):
    from mlflow import MlflowClient

    run_dir, store = tmp_path / "run", f"sqlite:///{tmp_path}/mlflow.db"
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{mute.getsockname()[1]}")
        env = {"kwargs": {"length": 5, "ledger": tempfile.mkdtemp("secret", dir=tmp_path)}}
        result = train_inline(run_dir, env=env, metrics={"trackers": "wandb,mlflow"})
        assert result.status == "finished"
    assert "The tracker mlflow may lack the last figures" in caplog.text
    assert "wandb" not in caplog.text
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    repertory.train(run={"dir": run_dir, "resume": True, "env_steps": 2048}, quiet=True)

    journal = figures(read_journal(run_dir / "metrics.jsonl"))
    assert {"eval_return", "critic_loss"} < {key for key, _, _ in journal}
    assert figures(wandb_records(run_dir)) == journal
    client = MlflowClient(store)
    (run,) = client.search_runs([client.get_experiment_by_name("repertory").experiment_id])
    assert (run.info.status, run.data.params["algo.batch_size"]) == ("FINISHED", "32")
    assert "'length': 5" in run.data.params["env.kwargs"] and "secret" not in str(run.data.params)
    history = [
        m for key in run.data.metrics for m in client.get_metric_history(run.info.run_id, key)
    ]
    assert {(m.key, m.step, m.value) for m in history} == set(journal)
    assert len(history) <= len(journal)
