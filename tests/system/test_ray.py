"""Whole runs on an embedded Ray. The driver's logic is tested in tests/driver, without one."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

import repertory
from benchmarks.chaos import chaos
from benchmarks.driver_kills import kill_and_resume
from benchmarks.runs import COMMAND, eventually, summary
from repertory.control.access import server_access
from repertory.monitor.prometheus import PORTS
from repertory.replay_server.client.links import RemoteLink
from repertory.store.checkpoints import latest_checkpoint
from tests.system.support import (
    COUNTER,
    IMPORTS,
    SMALL,
    assert_counters_are_whole,
    cli,
    require,
    saved_rows,
    start,
)

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_pendulum_is_learned_though_every_role_is_killed(tmp_path):
    outcome = chaos(tmp_path, shards=2, kills=4, seed=0, env_steps=50_000)
    assert outcome["restarts"] == 4
    assert outcome["fresh return"] > -200


def test_a_killed_driver_leaves_nothing_and_its_run_resumes(tmp_path):
    assert kill_and_resume(tmp_path, kills=1, seed=0)["env steps"] > 5000


def test_an_env_whose_second_reset_always_raises_ends_the_run_in_its_own_words(tmp_path):
    arguments = (
        f"--env tests.envs:BrokenSecondReset {SMALL} --actors 1 --set cluster.max_failures=2"
    )
    with start(tmp_path, arguments) as run:
        assert run.process.wait(120) == 1
        assert 'raise ZeroDivisionError("the simulator broke")' in run.output
        assert "failed 2 times in a row" in run.status()["reason"]
        assert not run.processes()


def test_no_row_is_lost_or_repeated_by_scaling_or_by_a_signal_to_every_process(tmp_path):
    (ledger := tmp_path / "ledger").mkdir()
    arguments = (
        f"{COUNTER} --actors 1 --shards 2 --time-limit 280 --set actors.envs=2 "
        "--set actors.max_count=3 --set pacing.samples_per_insert=1,8"
    )
    slow_env = "--set", f"env.kwargs={{ledger: {ledger}, sleep_s: 0.004}}"
    with start(tmp_path / "run", arguments, *slow_env) as run:
        run.until_learning()
        assert cli("scale", run.dir, "auto").returncode == 0
        run.until(lambda status: status["actors"] > 1 and status["bottleneck"] == "actors")
        for count in 8, 0:
            repertory.connect(run.dir).scale(count)
            run.until(lambda status, n=count: status["actors"] == n == len(status["workers"]) - 4)
            if count:
                run.until_learning()
        updates = run.status()["updates"]
        for process in run.processes():
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert run.process.wait(30) == 128 + signal.SIGTERM
        assert not run.processes()
    ended = summary(run.dir)
    assert (ended["reason"], sum(ended["restarts"].values())) == ("received SIGTERM", 0)
    assert latest_checkpoint(run.dir / "checkpoints").learner["updates"] >= updates
    rows = saved_rows(run.dir)
    made = {int(file.name): file.stat().st_size for file in ledger.iterdir()}
    assert assert_counters_are_whole(rows) == made
    assert (len(made), sum(made.values())) == (16, ended["env_steps"])
    steps = (rows["next_obs.vector"][:, 1] - rows["obs.vector"][:, 1]).astype(int)
    np.testing.assert_allclose(rows["discount"], 0.999**steps, rtol=1e-6)
    np.testing.assert_allclose(rows["reward"], (1 - 0.999**steps) / 0.001, rtol=1e-6)


def test_actors_act_on_the_average_and_one_core_is_the_bottleneck_until_ctrl_c(tmp_path):
    # The average stays at the first weights, while the online ones run away from them.
    frozen = "--set algo.average_rate=1e-12 --set algo.normalize_obs=false --set algo.lr=0.01"
    arguments = f"--env Pendulum-v1 --algo ddpg {SMALL} --actors 1 --time-limit 200 {frozen}"
    with start(tmp_path, arguments, "--set", "pacing.samples_per_insert=null") as run:
        address, token = run.until_learning()["control_address"], (tmp_path / "token").read_text()
        assert cli("noise", address, 0, env={"REPERTORY_TOKEN": token}).returncode == 0
        quiet_from = run.until(lambda status: status["noise_multiplier"] == 0)["env_steps"]
        for pid in run.pids("learner") + run.pids("actor"):
            os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))})
        run.until(lambda status: status["bottleneck"] == "cpu")
        updates = run.until(lambda status: status["env_steps"] > quiet_from + 10_000)["updates"]

        os.killpg(run.process.pid, signal.SIGINT)
        assert run.process.wait(60) == 130
        assert not run.processes()
        assert "Traceback" not in run.output
    checkpoint, rows = latest_checkpoint(tmp_path / "checkpoints"), saved_rows(tmp_path)
    assert checkpoint.totals.updates >= updates
    online, average = (
        checkpoint.learner[f"{n}.body.1.layers.0.weight"] for n in ("policy", "average")
    )
    assert np.abs(online - average).max() > 0.1
    acted = repertory.load_policy(tmp_path).acting.act({"vector": rows["obs.vector"]})
    errors = np.abs(acted - rows["action"])
    assert errors[-1000:].max() < 1e-5
    assert errors[:quiet_from].mean() > 0.1


# Episodes that never end make the last evaluation long, and leave n-step windows open.
TWO_RUNS = f"""
import json, socket, sys, psutil, ray, repertory, repertory.driver.placement as placement
from repertory.control.client import RunClient

taken, seen = socket.create_server(("127.0.0.1", {PORTS[0]})), {{}}

def look(report):
    connections = psutil.net_connections()
    seen["hosts"] = sorted({{c.laddr.ip for c in connections if c.status == "LISTEN"}})
    seen["metrics"] = RunClient("a").status()["metrics_url"]

repertory.train(
    run={{"dir": "a", "env_steps": 6000}},
    env={{"id": "tests.envs:Counter", "kwargs": {{"length": -1}}}},
    algo={{"name": "td3", "hidden": 16, "batch_size": 32, "n_step": 3}},
    replay={{"warmup_rows": 200, "shards": 2}}, pacing={{"samples_per_insert": 16}},
    exploration={{"restart_updates": 0}},
    eval={{"max_episode_steps": 2000, "episodes": 2}}, on_evaluation=look, quiet=True,
)
placement.learner_threads = lambda *_: 2
repertory.train(
    run={{"dir": "b", "env_steps": 10**6}}, env="tests.envs:Counter", actors={{"count": 1}},
    algo={{"name": "td3", "hidden": 16, "policy": "tests.networks:noting_threads"}},
    replay={{"warmup_rows": 200}}, on_evaluation=lambda _: RunClient("b").stop(), quiet=True,
)
print(json.dumps(seen | {{"torch": "torch" in sys.modules}}))
"""
# A namespace of its own, whose second interface and default route lead nowhere.
SECOND_INTERFACE = (
    "ip link set lo up; ip link add eth0 type veth peer name eth1; ip link set eth0 up; "
    "ip link set eth1 up; ip address add 10.99.0.1/24 dev eth0; "
    'ip route add default via 10.99.0.2; ip route add prohibit 169.254.0.0/16; exec "$@"'
)


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    """Made in turn by one process, which has imported Ray first, and has the metrics port taken."""
    require("ip", "unshare")
    (seen := (folder := tmp_path_factory.mktemp("two")) / "seen").mkdir()
    command = ["unshare", "--net", "bash", "-ec", SECOND_INTERFACE, "-", sys.executable, "-c"]
    env = os.environ | IMPORTS | {"THREADS_SEEN": str(seen)}
    env.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
    output = subprocess.check_output([*command, TWO_RUNS], cwd=folder, env=env, timeout=250)
    return folder, json.loads(output.splitlines()[-1])


def test_ray_stays_on_loopback_though_it_was_imported_first_and_stop_reaches_the_run(two_runs):
    folder, seen = two_runs
    assert {host.removeprefix("::ffff:") for host in seen["hosts"]} == {"127.0.0.1"}
    assert summary(folder / "b")["reason"] == "asked to stop"


def test_a_taken_metrics_port_gives_way_to_a_free_one(two_runs):
    assert f":{PORTS[0]}/" not in two_runs[1]["metrics"]


def test_the_driver_imports_no_torch(two_runs):
    assert two_runs[1]["torch"] is False


def test_a_budget_is_spent_at_the_set_ratio_and_every_step_is_saved(two_runs):
    ended = summary(run_dir := two_runs[0] / "a")
    assert 6000 <= ended["env_steps"] == ended["replay_size"] < 6100
    assert ended["updates"] * 32 / 5800 == pytest.approx(16, rel=0.02)
    assert ended["eval_return"] == 2000
    assert sum(assert_counters_are_whole(saved_rows(run_dir)).values()) == ended["env_steps"]


def test_a_forked_learner_alone_takes_the_threads_that_are_worked_out_for_it(two_runs):
    assert {file.name for file in (two_runs[0] / "seen").iterdir()} == {"1", "2"}


def test_a_standalone_shard_serves_over_tls_and_refuses_a_run_with_other_rows(tmp_path, tls_files):
    env, (certificate, key) = {"REPERTORY_TOKEN": "sesame"}, tls_files
    options = f"replay-server --port 0 --tls-certificate {certificate} --tls-key {key}"
    with subprocess.Popen(
        [*COMMAND, *options.split()], env=os.environ | env, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            tls = f"--set cluster.tls_certificate={certificate} --set cluster.tls_key={key}"
            arguments = (
                f"{COUNTER} --actors 1 --time-limit 100 {tls} --set replay.addresses={address}"
            )
            with start(tmp_path / "a", arguments, env=env) as run:
                run.until_learning()
                assert not run.pids("shard")
                assert cli("stop", run.dir, "--wait").returncode == 0
                assert (ended := summary(run.dir))["status"] == "stopped"
            with start(tmp_path / "b", arguments, "--set", "algo.gamma=0.5", env=env) as run:
                assert run.process.wait(120) == 2
                assert address in (error := run.output.splitlines()[-1])
                assert "algo.gamma" in error
                assert "Traceback" not in run.output
                assert not run.processes()
            assert not run.dir.exists()
            link = RemoteLink(address, server_access("sesame", *tls_files))
            assert link.stats().result().inserted == ended["env_steps"]
        finally:
            server.terminate()
        assert eventually(server.poll) == 128 + signal.SIGTERM


STARTS = """
import os
from repertory.backends.ray.embedded import embedded_ray
from tests.plans import setup_for
"""
TASK = """
with embedded_ray(setup_for(env="any", actors={"count": 1})):
    import ray

    options = {"num_cpus": 0, "runtime_env": {"env_vars": {"WORD": "given"}}}
    task = ray.remote(**options)(lambda: os.environ["WORD"])
    assert ray.get(task.remote(), timeout=90) == "given"
"""


def test_the_embedded_ray_starts_its_agent_for_a_task_with_a_runtime_env():
    subprocess.run([sys.executable, "-c", STARTS + TASK], check=True, timeout=200)


DROPPED = """
import psutil, threading
from benchmarks.runs import eventually

with embedded_ray(setup_for(env="any", actors={"count": 1})):
    import ray
    from repertory.backends.ray.worker import RayWorker

    worker = ray.remote(num_cpus=0)(RayWorker).remote("shard", [], "name", {}, {})
    ray.get(worker.__ray_call__.remote(lambda _: threading.Timer(999, print).start()), timeout=90)
    pid = ray.get(worker.hello.remote(), timeout=90).pid
    del worker
    eventually(lambda: not psutil.pid_exists(pid), 20)
"""


def test_a_worker_with_a_busy_thread_ends_though_ray_never_kills_it():
    subprocess.run([sys.executable, "-c", STARTS + DROPPED], check=True, timeout=200)
