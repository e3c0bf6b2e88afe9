"""One run on an embedded Ray, which these tests share: each way in which a part really fails, and
all that can be seen of a live run. Each test leaves it learning."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from urllib.error import URLError
from urllib.parse import urlencode, urlsplit

import grpc
import psutil
import pytest
import yaml

import repertory
from benchmarks.runs import eventually
from repertory.monitor.prometheus import PrometheusSink
from repertory.monitor.status import Status
from repertory.protos import control_pb2
from repertory.protos.support.errors import InputError
from repertory.protos.transport import MAX_REQUEST_BYTES, Access, open_channel
from repertory.store.checkpoints import Totals
from tests.system.support import SMALL, require, start
from tests.system.test_monitoring import DASHBOARD, DEPLOY, fetch

pytestmark = [pytest.mark.ray, pytest.mark.slow]

PORTS = range(21_300, 21_310)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("live")


@pytest.fixture(scope="module")
def run(folder):
    (folder / "seen").mkdir()
    (folder / "my_env.py").write_text("from tests.envs import commanded_witness as make\n")
    settings = [
        f"env.kwargs={{orders: {folder / 'orders'}, folder: {folder / 'seen'}}}",
        "env.wrappers=tests.envs:Reporting",
        "env.info_keys=height",
        "actors.step_timeout_s=3",
        "actors.envs=4",
        "cluster.ping_timeout_s=4",
        f"cluster.ports={PORTS[0]}-{PORTS[-1]}",
        "pacing.samples_per_insert=1,4",
        "checkpoint.replay_every_s=2",
        f"checkpoint.mirror={folder / 'mirror'}",
    ]
    arguments = f"--env my_env:make {SMALL} --actors 1 --shards 2 --time-limit 900"
    more = [word for setting in settings for word in ("--set", setting)]
    options = {"cwd": folder, "env": {"OMP_NUM_THREADS": "64"}}
    with start(folder / "my run", arguments, *more, **options) as run:
        run.first = run.until_learning()
        run.first_parents = {psutil.Process(w["pid"]).parent() for w in run.first["workers"]}
        yield run
        run.stop()
        assert not run.processes()


def restarts_after(run, harm, role):
    """The restarts that follow from `harm`, by the time that learning goes on."""
    before = run.until_learning()["restarts"]
    harm()
    if role:
        run.until(lambda status: status["restarts"][role] > before[role])
    run.until(lambda status: len(status["shard_addresses"]) == 2)
    after = run.until_learning()["restarts"]
    return {name: count - before[name] for name, count in after.items() if count > before[name]}


def order(folder, fault):
    (folder / "draft").write_text(fault)
    (folder / "draft").rename(folder / "orders")
    eventually(lambda: not (folder / "orders").exists())


def test_every_role_has_a_process_and_listens_on_loopback_in_its_range(run):
    roles = sorted(worker["role"] for worker in run.first["workers"])
    assert roles == ["actor", "evaluator", "learner", "shard", "shard"]
    assert len({worker["pid"] for worker in run.first["workers"]}) == 5
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in run.processes()
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {"127.0.0.1"}
    addresses = {*run.first["shard_addresses"], run.first["control_address"]}
    assert len(addresses & {f"127.0.0.1:{port}" for port in PORTS}) == 3


def test_envs_are_built_on_workers_that_set_their_own_threads(run, folder):
    roles = {worker["pid"]: worker["role"] for worker in run.first["workers"]}
    built = [file.name.split() for file in (folder / "seen").iterdir()]
    assert str(run.process.pid) not in {pid for pid, *_ in built}
    assert {(roles[int(pid)], *rest) for pid, *rest in built if int(pid) in roles} == {
        ("actor", "0", "False", "1"),
        ("evaluator", "0", "True", "1"),
    }


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", "ZeroDivisionError: the simulator broke"),
        ("exit", "its process exited"),
        ("block", "stuck for 3 s (actors.step_timeout_s)"),
    ],
)
def test_an_actor_whose_env_fails_is_replaced(run, folder, fault, words):
    assert restarts_after(run, lambda: order(folder, fault), "actor") == {"actor": 1}
    assert words in run.output


def test_a_batch_of_slow_envs_may_take_longer_than_the_step_timeout(run, folder):
    def slow_batch():
        order(folder, "slow 4")
        since = run.status()["wall_s"]
        run.until(lambda status: status["waiting_for"] == "an environment's step")
        run.until(lambda status: status["wall_s"] > since + 8)

    assert restarts_after(run, slow_batch, None) == {}


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTERM])
def test_a_shard_that_is_frozen_or_told_to_end_is_replaced_and_restored(run, number):
    pid, restores = run.pids("shard")[0], run.output.count("transitions, saved")
    eventually((run.dir / "checkpoints/replay/manifest.json").exists)
    assert restarts_after(run, lambda: os.kill(pid, number), "shard") == {"shard": 1}
    assert run.output.count("transitions, saved") == restores + 1
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_frozen_process_tree_goes_on_as_it_was(run):
    def freeze():
        processes = run.processes()
        for number in signal.SIGSTOP, signal.SIGCONT:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(7 if number == signal.SIGSTOP else 1)

    assert restarts_after(run, freeze, None) == {}


def control(address, method, data, token):
    with open_channel(address, Access(token)) as channel:
        try:
            call = channel.unary_unary(f"/repertory.v1.Control/{method}")
            call(data, metadata=Access(token).metadata, timeout=10)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_control_is_guarded(run):
    address, token = run.first["control_address"], (run.dir / "token").read_text()
    for method in control_pb2.DESCRIPTOR.services_by_name["Control"].methods_by_name:
        assert control(address, method, b"", "wrong") == "UNAUTHENTICATED"
    for text in '{"actors": {"count": 1000000}}', "", '{"exploration": {"multiplier": NaN}}':
        data = control_pb2.SetRequest(json=text).SerializeToString()
        assert control(address, "Set", data, token) == "INVALID_ARGUMENT"
    assert control(address, "Stop", b"\xff", token) == "INTERNAL"
    assert control(address, "Stop", bytes(MAX_REQUEST_BYTES + 1), token) == "RESOURCE_EXHAUSTED"
    assert not any(token in " ".join(process.cmdline()) for process in run.processes())
    assert token not in run.output


@pytest.mark.skipif(psutil.virtual_memory().total > 150e9, reason="4,096 actors might fit")
def test_more_actors_than_the_machine_can_hold_are_refused(run):
    with pytest.raises(InputError, match=r"4,096 actors need at least .* GB available"):
        repertory.connect(run.dir).scale(4096)
    assert run.until_learning()["actors"] == 1


def test_every_panel_has_data(run, tmp_path, request):
    require("prometheus", "promtool")
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def has_data(expression):
        name = "tasks" if re.search("task_(return|success)", expression) else "my run"
        query = expression.replace("$run", name).replace("$__rate_interval", "8s")
        try:
            reply = fetch(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        except URLError:
            return False
        return any(each["value"][1] != "NaN" for each in json.loads(reply)["data"]["result"])

    def all_have_data():
        waiting.difference_update([query for query in waiting if has_data(query)])
        time.sleep(0.5 * bool(waiting))
        return not waiting

    panels = [each for each in json.loads(DASHBOARD)["panels"] if "GPU" not in each["title"]]
    waiting = {target["expr"] for panel in panels for target in panel.get("targets", [])}
    waiting |= {each["expr"] for each in json.loads(DASHBOARD)["annotations"]["list"]}
    repertory.connect(run.dir).set(algo={"lr": 9e-4})
    tasks = PrometheusSink("tasks", "127.0.0.1", 0)
    request.addfinalizer(tasks.close)
    tasks.show(Status(totals=Totals(eval_tasks={'a"b': {"return": 1, "success_rate": 0.5}})))
    assert len(waiting) > 25
    url = run.first["metrics_url"]
    (folder / "targets.yml").write_text(
        yaml.dump([{"targets": [urlsplit(url).netloc, f"127.0.0.1:{tasks.port}"]}])
    )
    command = ["prometheus", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen([*command, "--config.file=prometheus.yml"], cwd=folder) as prometheus:
        try:
            eventually(all_have_data, 90)
        finally:
            print("Without data:", waiting)
            prometheus.terminate()
    metrics = fetch(url)
    assert (run.dir / "token").read_text() not in metrics
    subprocess.run(
        ["promtool", "check", "metrics"], input=metrics, text=True, check=True, timeout=60
    )


def test_workers_are_forked_and_are_still_replaced_once_the_server_is_dead(run):
    (server,) = run.first_parents
    assert "fork_server" in " ".join(server.cmdline())
    assert not any("agent.py" in " ".join(each.cmdline()) for each in run.processes())
    server.kill()
    pid = run.pids("shard")[0]
    assert restarts_after(run, lambda: os.kill(pid, signal.SIGKILL), "shard") == {"shard": 1}
