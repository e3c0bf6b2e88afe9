"""`ray up`, `ray submit` and `ray down`, over real ssh between test hosts."""

import json
import shutil
import subprocess
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from benchmarks.runs import eventually
from repertory.protos.proofs import new_token
from tests.product.test_packaging import write_users_files
from tests.system.network import ADDRESSES, ENVIRONMENT, Network
from tests.system.support import ROOT, SMALL, require

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def cluster_file(network):
    """The shipped file, for these hosts. Repertory is already installed on them."""
    config = yaml.safe_load((ROOT / "deploy/clusters/on-premises.yaml").read_text())
    config["provider"] |= {"head_ip": ADDRESSES["head"], "worker_ips": [ADDRESSES["worker"]]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": str(network.key)}
    config |= {"setup_commands": []}
    config["file_mounts"] = {to: str(ROOT / name) for to, name in config["file_mounts"].items()}
    for node in "head", "worker":
        # With no default route, Ray cannot work out a host's address.
        options = (
            f" --node-ip-address={ADDRESSES[node]} --num-cpus=2 --object-store-memory=200000000"
        )
        config[f"{node}_start_ray_commands"][-1] += options
    return yaml.dump(config)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    require("sshd", "ssh", "rsync", "nsenter", "ip", root=True)
    with closing(Network(tmp_path_factory.mktemp("hosts"))) as network:
        network.laptop.path("cluster.yaml").write_text(cluster_file(network))
        network.laptop.run("ray up -y cluster.yaml")
        yield network
        network.laptop.run("ray down -y cluster.yaml")
        assert not network.head.run("pgrep raylet", check=False)


def eventual_status(process, log, file, condition):
    def check():
        assert process.poll() is None, Path(log.name).read_text()
        status = json.loads(file.read_text()) if file.exists() else {"status": None}
        return status["status"] == "running" and condition(status) and status

    return eventually(check, 180)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("tls", ["auto", "false"])
def test_nothing_crosses_the_network_in_clear_unless_tls_is_turned_off(network, tmp_path, tls):
    """Ray's own traffic is in the capture too. The weights stay as they are, to be recognised."""
    head, token = network.head, new_token()
    train = (
        f"--env Pendulum-v1 --algo td3 {SMALL} --address auto --run-dir {tls} --actors 3 "
        "--shards 2 --time-limit 400 --set algo.lr=1e-30 --set cluster.ports=20000-20009 "
        f"--set cluster.tls={tls}"
    )
    with (tmp_path / "log").open("w") as log, head.capture() as packets:

        def begin(host, script):
            command = host.command(f"source .bashrc; REPERTORY_TOKEN={token} exec {script}")
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, env=ENVIRONMENT, **options)

        run, flag = begin(head, f"repertory train {train}"), "--no-tls" * (tls == "false")
        actor = begin(network.laptop, f"repertory actor head:20000 --timeout 180 {flag}")
        until = partial(eventual_status, run, log, head.path(f"{tls}/summary.json"))
        until(lambda status: any(a["lag_updates"] is not None for a in status["outside_actors"]))
        status = until(lambda status: not status["starting_workers"])
        assert {w["host"] for w in status["workers"] if w["role"] == "actor"} == {"head", "worker"}
        assert urlsplit(status["metrics_url"]).hostname == "127.0.0.1"
        assert begin(network.laptop, f"repertory stop head:20000 --wait {flag}").wait(90) == 0
        assert (run.wait(60), actor.wait(60)) == (0, 0)
    weights = max(load_file(head.path(f"{tls}/policy.safetensors")).values(), key=np.size)
    secrets = {
        "the token": token.encode(),
        "weights": weights.tobytes()[:16],
        "transitions": b"next_obs.vector",
        "Ray's token": head.path(".ray/auth_token").read_bytes().strip(),
    }
    found = [name for name, secret in secrets.items() if secret in packets]
    assert found == ([] if tls == "auto" else ["the token", "weights", "transitions"])
    assert "This Ray has no TLS" not in (tmp_path / "log").read_text()


@pytest.mark.timeout(600)
def test_a_users_algorithm_and_environment_learn_on_two_hosts_and_survive_a_partition(
    network, tmp_path
):
    with (tmp_path / "submit.log").open("w") as log:
        laptop, head = network.laptop, network.head
        write_users_files(laptop.path("mine"))
        shutil.copy(ROOT / "examples/tqc.py", laptop.path("mine"))
        laptop.run("ray rsync-up cluster.yaml mine/ '~/'")
        arguments = (
            "--env actors:make --algo tqc:TQC --actors 3 --shards 2 --run-dir run --time-limit 400 "
            "--set algo.hidden=64,64 --set algo.quantiles=10 --set algo.dropped=1"
        )
        command = laptop.command(f"ray submit cluster.yaml {ROOT}/deploy/train.py -- {arguments}")
        submit = subprocess.Popen(
            command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

        until = partial(eventual_status, submit, log, head.path("run/summary.json"))

        def at_work_on_both_hosts(status):
            hosts = {worker["host"] for worker in status["workers"] if worker["role"] == "actor"}
            return (
                hosts == {"head", "worker"} and not status["starting_workers"] and status["updates"]
            )

        until(at_work_on_both_hosts)
        network.connect(network.worker, False)
        time.sleep(20)
        network.connect(network.worker, True)
        updates = until(lambda status: True)["updates"]
        until(lambda status: at_work_on_both_hosts(status) and status["updates"] > updates + 3000)

        laptop.run("ray exec cluster.yaml 'repertory stop run'")
        assert submit.wait(90) == 0
        assert "eagerly" not in (tmp_path / "submit.log").read_text()
        assert (
            json.loads(head.run("repertory eval run --episodes 100 --json"))["mean_return"] > -200
        )
        assert not network.worker.path("run").exists()
        assert not network.worker.path("actors.py").exists()
        assert not network.worker.path("tqc.py").exists()
        assert network.worker.path("repertory-source/protos/gateway.proto").is_file()
