"""Whole runs on an embedded Ray, through the command."""

import os
import signal
import socket
import subprocess
import sys
from itertools import pairwise

import grpc
import numpy as np
import psutil
import pytest

import repertory
from benchmarks.runs import COMMAND, eventually, fresh_return
from protos import control_pb2
from protos.transport import Access, open_channel
from repertory.control.access import server_access
from repertory.monitor.prometheus import DEFAULT_PORT
from repertory.store.checkpoints import latest_checkpoint
from replay_server.client.links import RemoteLink
from tests.system.support import (
    COUNTER,
    IMPORTS,
    SMALL,
    assert_counters_are_whole,
    cli,
    saved_rows,
    start,
)

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_pendulum_is_learned_at_the_set_ratio_and_nothing_is_left(tmp_path):
    arguments = "--env Pendulum-v1 --algo td3 --shards 2 --env-steps 60000"
    with start(tmp_path, arguments, "--set", "pacing.samples_per_insert=16") as run:
        roles = sorted(worker["role"] for worker in run.until_learning()["workers"])
        assert roles == ["actor", "actor", "evaluator", "learner", "shard", "shard"]
        listening = {
            connection.laddr.ip.removeprefix("::ffff:")
            for process in run.processes()
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert listening == {"127.0.0.1"}
        summary = run.finish(200)
        assert not run.processes()
    assert len({worker["pid"] for worker in summary["workers"]}) == 6
    assert 60_000 <= summary["env_steps"] == summary["replay_size"] < 60_100
    assert summary["updates"] * 256 / 55_000 == pytest.approx(16, rel=0.02)
    assert fresh_return(tmp_path, 500) > -200


def test_scaling_a_live_run_loses_and_repeats_no_row(tmp_path):
    (ledger := tmp_path / "ledger").mkdir()
    arguments = f"{COUNTER} --actors 1 --shards 2 --time-limit 280 --set actors.envs=2"
    slow_env = "--set", f"env.kwargs={{ledger: {ledger}, sleep_s: 0.002}}"
    with start(tmp_path / "run", arguments, *slow_env) as run:
        seen = [run.until_learning()]
        for count in 8, 2:
            assert cli("scale", run.dir, count).returncode == 0

            def has_scaled(status, count=count):
                if status["wall_s"] >= seen[-1]["wall_s"] + 2:
                    seen.append(status)
                return status["actors"] == count == len(status["workers"]) - 4

            run.until(has_scaled, 150)
            run.until_learning()
        assert cli("stop", run.dir).returncode == 0
        summary = run.finish()
    assert len(seen) > 2
    assert all(later["updates"] > earlier["updates"] for earlier, later in pairwise(seen))
    assert (summary["status"], sum(summary["restarts"].values())) == ("stopped", 0)
    rows = saved_rows(run.dir)
    made = {int(file.name): file.stat().st_size for file in ledger.iterdir()}
    assert assert_counters_are_whole(rows) == made
    assert (len(made), sum(made.values())) == (16, summary["env_steps"])
    steps = (rows["next_obs.vector"][:, 1] - rows["obs.vector"][:, 1]).astype(int)
    np.testing.assert_allclose(rows["discount"], 0.99**steps, rtol=1e-6)
    np.testing.assert_allclose(rows["reward"], (1 - 0.99**steps) / 0.01, rtol=1e-6)


def control(address, method, data, token):
    with open_channel(address, Access(token)) as channel:
        try:
            call = channel.unary_unary(f"/repertory.v1.Control/{method}")
            call(data, metadata=Access(token).metadata, timeout=10)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_actors_act_on_the_average_and_control_is_guarded_until_ctrl_c(tmp_path):
    # The average stays at the first weights, while the online ones run away from them.
    frozen = "--set algo.average_rate=1e-12 --set algo.normalize_obs=false --set algo.lr=0.01"
    arguments = f"--env Pendulum-v1 --algo ddpg {SMALL} --actors 1 --time-limit 200 {frozen}"
    with start(tmp_path, arguments) as run:
        address, token = run.until_learning()["control_address"], (tmp_path / "token").read_text()
        for method in control_pb2.DESCRIPTOR.services_by_name["Control"].methods_by_name:
            assert control(address, method, b"", "wrong") == "UNAUTHENTICATED"
        too_many = control_pb2.ScaleRequest(actors=10**6).SerializeToString()
        not_a_number = control_pb2.NoiseRequest(scale=np.nan).SerializeToString()
        for method, data in ("Scale", too_many), ("Scale", b""), ("Noise", not_a_number):
            assert control(address, method, data, token) == "INVALID_ARGUMENT"
        assert control(address, "Stop", b"\xff", token) == "INTERNAL"
        assert control(address, "Stop", bytes(10**5), token) == "RESOURCE_EXHAUSTED"
        assert cli("noise", address, 0, env={"REPERTORY_TOKEN": token}).returncode == 0
        quiet_from = run.until(lambda status: status["noise_multiplier"] == 0)["env_steps"]
        updates = run.until(lambda status: status["env_steps"] > quiet_from + 10_000)["updates"]
        assert not any(token in " ".join(process.cmdline()) for process in run.processes())

        os.killpg(run.process.pid, signal.SIGINT)
        assert run.process.wait(60) == 130
        assert not run.processes()
        assert token not in run.output
        assert "Traceback" not in run.output
    checkpoint, rows = latest_checkpoint(tmp_path / "checkpoints"), saved_rows(tmp_path)
    assert checkpoint.totals.updates >= updates
    key = "body.1.layers.0.weight"
    assert (
        np.abs(checkpoint.learner[f"policy.{key}"] - checkpoint.learner[f"average.{key}"]).max()
        > 0.1
    )
    errors = np.abs(
        repertory.load_policy(tmp_path).acting.act({"vector": rows["obs.vector"]}) - rows["action"]
    )
    assert errors[-1000:].max() < 1e-5
    assert errors[:quiet_from].mean() > 0.1


def test_envs_are_built_on_workers_that_set_their_own_threads(tmp_path):
    (seen := tmp_path / "seen").mkdir()
    (tmp_path / "my_env.py").write_text("from tests.envs import witness as make\n")
    arguments = f"--env my_env:make {SMALL} --time-limit 100 --set env.kwargs.folder={seen}"
    with start(tmp_path / "run", arguments, cwd=tmp_path, env={"OMP_NUM_THREADS": "64"}) as run:
        run.until_learning()
        roles = {worker["pid"]: worker["role"] for worker in run.stop()["workers"]}
    built = {
        (roles[int(pid)], *rest) for pid, *rest in (file.name.split() for file in seen.iterdir())
    }
    assert built == {
        ("actor", "0", "False", "1"),
        ("actor", "1", "False", "1"),
        ("evaluator", "0", "True", "1"),
    }


def test_two_runs_in_turn_in_one_process_beside_a_third_with_the_port_taken(tmp_path):
    script = """if True:
        import repertory
        for name in "ab":
            result = repertory.train(
                run={"dir": name, "env_steps": 2000}, env="tests.envs:Counter", actors={"count": 1},
                replay={"warmup_rows": 1000}, quiet=True,
            )
            print("result", result.status, result.updates > 0)
    """
    with socket.create_server(("127.0.0.1", DEFAULT_PORT)):
        arguments = f"{COUNTER} --actors 1 --time-limit 250 --set env.kwargs.sleep_s=0.01"
        with start(tmp_path / "c", arguments) as run:
            command, env = [sys.executable, "-c", script], os.environ | IMPORTS
            output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=250)
            assert f":{DEFAULT_PORT}/" not in run.until_learning()["metrics_url"]
            assert sum(run.stop()["restarts"].values()) == 0
    assert output.count("result finished True") == 2


def test_input_that_only_a_worker_can_judge_exits_2(tmp_path):
    with start(tmp_path / "run", "--env CartPole-v1 --algo td3 --actors 1") as run:
        assert run.process.wait(120) == 2
        assert run.output.splitlines()[-1].endswith("These do: dqn, rainbow")
        assert "Traceback" not in run.output
        assert not run.processes()
    assert not run.dir.exists()


def test_a_run_can_use_a_standalone_shard_over_tls(tmp_path, tls_files):
    env, (certificate, key) = {"REPERTORY_TOKEN": "sesame"}, tls_files
    command = [
        *COMMAND,
        "replay-server",
        "--port",
        "0",
        "--tls-certificate",
        certificate,
        "--tls-key",
        key,
    ]
    with subprocess.Popen(
        command, env=os.environ | env, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = server.stdout.readline().split()[-1]
            tls = f"--set cluster.tls_certificate={certificate} --set cluster.tls_key={key}"
            arguments = (
                f"{COUNTER} --actors 1 --time-limit 100 {tls} --set replay.addresses={address}"
            )
            with start(tmp_path, arguments, env=env) as run:
                run.until_learning()
                assert not run.pids("shard")
                summary = run.stop()
            link = RemoteLink(address, server_access("sesame", *tls_files))
            assert link.stats().result().inserted == summary["env_steps"]
        finally:
            server.terminate()
        assert eventually(server.poll) == 128 + signal.SIGTERM


def test_auto_adds_actors_for_a_starved_learner(tmp_path):
    slow = "--set env.kwargs.sleep_s=0.02 --set actors.envs=1 --set pacing.samples_per_insert=16"
    with start(
        tmp_path, f"{COUNTER} --actors auto --set actors.max_count=2 --time-limit 200 {slow}"
    ) as run:
        assert run.until(lambda status: status["actors"])["actors"] == 1
        run.until(lambda status: status["actors"] == 2 and status["bottleneck"] == "actors")
        assert run.stop()["pending_actors"] == 0
