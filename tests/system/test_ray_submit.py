"""`ray up`, `ray submit` and `ray down`, over real ssh between test hosts."""

import json
import shutil
import subprocess
import time
from contextlib import closing

import pytest
import yaml

from benchmarks.runs import eventually
from tests.system.network import ADDRESSES, ENVIRONMENT, Network
from tests.system.support import ROOT, require

pytestmark = [pytest.mark.ray, pytest.mark.slow]

MY_ENV = (
    "import gymnasium\nfrom my_names import TASK\n\ndef make():\n    return gymnasium.make(TASK)\n"
)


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


@pytest.mark.timeout(600)
def test_a_users_algorithm_and_environment_learn_on_two_hosts_and_survive_a_partition(tmp_path):
    require("sshd", "ssh", "rsync", "nsenter", "ip", root=True)
    with closing(Network(tmp_path)) as network, (tmp_path / "submit.log").open("w") as log:
        laptop, head = network.laptop, network.head
        laptop.path("cluster.yaml").write_text(cluster_file(network))
        laptop.path("mine").mkdir()
        laptop.path("mine/my_env.py").write_text(MY_ENV)
        laptop.path("mine/my_names.py").write_text("TASK = 'Pendulum-v1'\n")
        shutil.copy(ROOT / "examples/tqc.py", laptop.path("mine"))
        laptop.run("ray up -y cluster.yaml && ray rsync-up cluster.yaml mine/ '~/'")
        arguments = (
            "--env my_env:make --algo tqc:TQC --actors 3 --shards 2 --run-dir run --time-limit 400 "
            "--set algo.hidden=64,64 --set algo.quantiles=10 --set algo.dropped=1"
        )
        command = laptop.command(f"ray submit cluster.yaml {ROOT}/deploy/train.py -- {arguments}")
        submit = subprocess.Popen(
            command, env=ENVIRONMENT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )

        def until(condition):
            def check():
                assert submit.poll() is None, (tmp_path / "submit.log").read_text()
                file = head.path("run/summary.json")
                status = json.loads(file.read_text()) if file.exists() else {"status": None}
                return status["status"] == "running" and condition(status) and status

            return eventually(check, 180)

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
        assert not network.worker.path("my_env.py").exists()
        assert not network.worker.path("tqc.py").exists()
        assert network.worker.path("repertory-source/protos/gateway.proto").is_file()
        laptop.run("ray down -y cluster.yaml")
        assert not head.run("pgrep raylet", check=False)
