"""Runs on a Ray cluster of several nodes on this machine, whose GPUs are logical."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from benchmarks.runs import eventually
from repertory.control.client import RunClient
from repertory.store.checkpoints import latest_checkpoint
from tests.system.support import COUNTER, ROOT, SLOW_COUNTER, SMALL, cli, start

pytestmark = [pytest.mark.ray, pytest.mark.slow]

NODE = {"object_store_memory": 100 * 2**20}


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    head = NODE | {"num_cpus": 0, "labels": {"role": "stable"}, "include_dashboard": True}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    yield cluster
    cluster.shutdown()


@pytest.fixture
def add_node(cluster, monkeypatch):
    nodes = []

    def add(**resources):
        with monkeypatch.context() as patch:
            # Ray wants a name for each logical GPU, and these name no real card.
            patch.setenv("CUDA_VISIBLE_DEVICES", "98,99" if "num_gpus" in resources else "")
            nodes.append(cluster.add_node(**NODE, **resources))
        return nodes[-1]

    yield add
    for node in set(nodes) & cluster.worker_nodes:
        cluster.remove_node(node)


def roles_on(node, status):
    raylet = node.all_processes["raylet"][0].process.pid
    return Counter(
        w["role"] for w in status["workers"] if psutil.Process(w["pid"]).ppid() == raylet
    )


def test_a_gpu_learner_without_a_gpu_node_waits_and_then_says_what_is_missing(cluster, tmp_path):
    arguments = (
        f"{COUNTER} --address {cluster.address} --device cuda --set cluster.placement_timeout_s=3"
    )
    with start(tmp_path, arguments) as run:
        assert run.process.wait(90) == 1
        assert "the learner within 3 s" in run.output
        assert "needs 1 CPU, 1 GPU" in run.output
        assert "has 0 CPU, 0 GPU" in run.output


def test_roles_are_placed_scaled_down_by_node_and_moved_when_a_node_is_lost(
    cluster, add_node, tmp_path
):
    gpu = add_node(num_cpus=1, num_gpus=2, labels={"role": "stable"})
    big, small = (add_node(num_cpus=cpus, labels={"role": "spot"}) for cpus in (2, 1))
    labels = "--set replay.labels=role=stable --set eval.labels=role=stable"
    arguments = (
        f"{SLOW_COUNTER} --address {cluster.address} --actors 5 --shards 2 --time-limit 250 "
        f"{labels} --set pacing.samples_per_insert=8"
    )
    with start(tmp_path, arguments) as run:
        status = run.until(lambda status: status["actors"] == 3 and status["updates"])
        assert status["pending_actors"] == 2
        assert (roles_on(gpu, status)["learner"], roles_on(gpu, status)["actor"]) == (1, 0)
        assert roles_on(gpu, status)["shard"] == roles_on(cluster.head_node, status)["shard"] == 1
        script = (
            f"import ray; ray.init({cluster.address!r}); print(ray.available_resources()['GPU'])"
        )
        assert (
            subprocess.check_output([sys.executable, "-c", script], timeout=60).split()[-1]
            == b"1.0"
        )

        assert cli("scale", tmp_path, 2).returncode == 0
        status = run.until(lambda status: len(status["workers"]) == 6)
        assert (roles_on(big, status), roles_on(small, status)) == ({"actor": 2}, {})

        cluster.remove_node(big, allow_graceful=False)
        status = run.until(lambda s: s["restarts"]["actor"] >= 2 and s["actors"] == 1, 120)
        # Until Ray has noticed the loss, it may put each replacement on that node once more.
        assert status["restarts"]["actor"] <= 4
        env_steps = status["env_steps"]
        updates = run.until(lambda status: status["env_steps"] > env_steps + 200)["updates"]
        status = run.until(lambda status: status["updates"] > updates + 50)
        assert roles_on(small, status) == {"actor": 1}
        run.stop()


def test_a_job_keeps_its_results_and_stopping_it_leaves_a_fresh_checkpoint(
    cluster, add_node, tmp_path
):
    add_node(num_cpus=2)
    (work := tmp_path / "work").mkdir()
    shutil.copy(ROOT / "deploy/train.py", work)
    shutil.copy(ROOT / "tests/envs.py", work / "local_envs.py")

    def job(verb, *arguments):
        command = [
            Path(sys.executable).parent / "ray",
            "job",
            verb,
            f"--address=http://{cluster.webui_url}",
            *arguments,
        ]
        return subprocess.check_output(command, cwd=work, text=True, timeout=120)

    arguments = (
        f"--env local_envs:Counter {SMALL} --actors 1 --time-limit 200 --run-dir run "
        "--set checkpoint.every_s=999 --set env.kwargs.sleep_s=0.01 "
        "--set pacing.samples_per_insert=8"
    )
    runtime = json.dumps(
        {
            "env_vars": {
                "HOME": str(tmp_path),
                "RAY_AUTH_TOKEN_PATH": str(Path.home() / ".ray/auth_token"),
            }
        }
    )
    options = "--no-wait", "--submission-id=one", "--working-dir=.", f"--runtime-env-json={runtime}"
    job("submit", *options, "--", sys.executable, "train.py", *arguments.split())
    try:
        eventually((tmp_path / "run/summary.json").exists, 90)
        updates = eventually(lambda: RunClient(str(tmp_path / "run")).status()["updates"], 90)
    finally:
        job("stop", "one")
        print(job("logs", "one"))
    assert latest_checkpoint(tmp_path / "run/checkpoints").totals.updates >= updates
    assert RunClient(str(tmp_path / "run")).status()["status"] == "stopped"


def test_the_submit_script_fails_where_there_is_no_cluster(tmp_path):
    command = [sys.executable, ROOT / "deploy/train.py", "--env", "Pendulum-v1"]
    # A namespace of its own, in which the other tests' cluster cannot be found.
    result = subprocess.run(
        [ROOT / "scripts/sealed", *command],
        env=os.environ | {"HOME": str(tmp_path), "RAY_TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, "cannot join the Ray cluster" in result.stderr) == (2, True), (
        result.stderr
    )
