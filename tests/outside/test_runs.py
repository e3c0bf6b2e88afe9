"""Real `repertory actor` processes, with real runs on Ray."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

import repertory
from benchmarks.runs import COMMAND, eventually
from repertory.backends.remote.connection import MAX_TURN_ENV_STEPS
from repertory.store.journal import read_journal
from tests.system.network import ADDRESSES, ENVIRONMENT, Network
from tests.system.support import (
    IMPORTS,
    ROOT,
    SMALL,
    assert_counters_are_whole,
    cli,
    require,
    saved_rows,
    start,
)
from tests.system.test_monitoring import fetch

pytestmark = [pytest.mark.ray, pytest.mark.slow]

COUNTER = ["--env", "tests.envs:Counter"]


def outside_steps(status):
    return sum(each["env_steps"] for each in status["outside_actors"])


@pytest.fixture
def join():
    with ExitStack() as stack:

        def join(*arguments, **variables):
            command = [*COMMAND, "actor", *map(str, arguments)]
            process = subprocess.Popen(command, env=os.environ | IMPORTS | variables)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield join


def test_outside_actors_alone_train_through_a_dead_driver_within_budget_and_pacing(tmp_path, join):
    settings = "--set pacing.samples_per_insert=8,16 --set checkpoint.every_s=1"
    with start(tmp_path, f"--env remote --algo td3 {SMALL} {settings} --env-steps 1e9") as run:
        eventually(lambda: "Outside actors join with" in run.output)
        address, token = run.status()["control_address"], (tmp_path / "token").read_text()
        unfit = cli("actor", tmp_path, "--env", "CartPole-v1")
        assert unfit.returncode == 2 and "td3 does not fit the discrete actions" in unfit.stderr
        actor = join(address, *COUNTER, REPERTORY_TOKEN=token)
        status = run.until(lambda status: status["updates"] > 2000)
        assert [worker["role"] for worker in status["workers"]] == ["learner", "shard"]
        assert status["actors"] == 1 and status["outside_actors"][0]["pid"] == actor.pid
        assert "actor on " in cli("status", tmp_path).stdout
        assert "repertory_outside_lag_updates{" in fetch(status["metrics_url"])
        assert "starts no actors" in cli("scale", tmp_path, 2).stderr
        eventually((tmp_path / "policy.safetensors").exists)
        assert "go by training returns" in run.output
        evaluator = join(tmp_path, *COUNTER, "--evaluate", "--set", "env.kwargs.length=7")
        env_steps = run.until(lambda status: status["eval_return"] == 7)["env_steps"]
    budget = env_steps + 30_000
    with start(tmp_path, f"--resume --env-steps {budget}") as run:
        assert run.until_learning()["control_address"] == address
        summary = run.finish()
    assert (actor.wait(20), evaluator.wait(20)) == (0, 0)
    last = [each for each in read_journal(tmp_path / "metrics.jsonl") if "eval_return" in each][-1]
    assert (last["eval_return"], last["updates"]) == (7, summary["updates"])
    assert budget <= summary["env_steps"] <= budget + MAX_TURN_ENV_STEPS
    assert 7.5 <= 32 * summary["updates"] / summary["env_steps"] <= 16
    obs = saved_rows(tmp_path)["obs.vector"]
    assert len(np.unique(obs, axis=0)) == len(obs) >= 30_000
    assert "give --env" in cli("eval", tmp_path).stderr
    assert repertory.evaluate(repertory.load_policy(tmp_path, env=COUNTER[1])).mean_return == 5


def test_an_outside_actor_shares_the_work_with_rays_and_leaves_nothing_behind(tmp_path, join):
    # Both wait for the learner, so the driver decides their shares, and not who gets a core.
    pacing = "--set", "pacing.samples_per_insert=64"
    with start(
        tmp_path, f"--algo td3 {SMALL} --actors 1 --time-limit 200", *COUNTER, *pacing
    ) as run:
        run.until_learning()
        actor = join(tmp_path, "--envs", 3)
        before = run.until(lambda status: status["actors"] == 2 and outside_steps(status))
        after = run.until(lambda status: status["env_steps"] > before["env_steps"] + 10_000)
        steps = after["env_steps"] - before["env_steps"]
        assert 0.2 < (outside_steps(after) - outside_steps(before)) / steps < 0.8
        actor.send_signal(signal.SIGINT)
        assert actor.wait(20) == 130
        run.until(lambda status: status["actors"] == 1)
        summary = run.stop()
    counts = assert_counters_are_whole(saved_rows(tmp_path))
    assert (len(counts), sum(counts.values())) == (8 + 3, summary["env_steps"])


@pytest.mark.timeout(600)
def test_two_actors_on_a_closed_host_learn_over_tls_through_delay_partition_and_a_kill(tmp_path):
    require("sshd", "nsenter", "ip", root=True)
    with closing(Network(tmp_path)) as network, (tmp_path / "log").open("w") as log:
        head, worker = network.head, network.worker
        # The host answers nobody but the run's port, so nothing can connect to it.
        worker.run("ip rule add priority 1 ipproto tcp dport 20000 lookup main")
        worker.run("ip rule add priority 2 ipproto tcp blackhole")
        assert not head.run("timeout 1 bash -c 'head -1 </dev/tcp/worker/22'", check=False)

        def begin(host, script, token="secret"):
            command = host.command(f"REPERTORY_TOKEN={token} exec {script}")
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, env=ENVIRONMENT, **options)

        def until(condition):
            def check():
                assert train.poll() is None, (tmp_path / "log").read_text()
                file = head.path("run/summary.json")
                status = json.loads(file.read_text()) if file.exists() else {}
                return status.get("control_address") and condition(status) and status

            return eventually(check, 180)

        train = begin(
            head,
            "repertory train --env remote --run-dir run --time-limit 400 --set algo.hidden=64,64 "
            f"--set cluster.host={ADDRESSES['head']} --set cluster.ports=20000-20009",
        )
        begin(worker, f"python {ROOT}/tests/outside/delay.py 7000 head 20000 0.1")
        until(lambda status: True)
        actor = "repertory actor 127.0.0.1:7000 --env Pendulum-v1"
        actors, stranger = [begin(worker, actor) for _ in range(2)], begin(worker, actor, "guess")
        assert stranger.wait(60) == 2
        status = until(lambda status: status["actors"] == 2 and status["updates"])
        listening = {line.split()[3] for line in head.run("ss -Hltn").splitlines()}
        beyond_loopback = {each for each in listening if "127.0.0.1" not in each}
        assert {each.rpartition(":")[2] for each in beyond_loopback} == {"22", "20000"}

        worker.run(f"kill -KILL {status['outside_actors'][0]['pid']}")
        actors.append(begin(worker, actor))
        network.connect(worker, False)
        time.sleep(20)
        status = until(lambda status: status["actors"] == 0)
        network.connect(worker, True)
        until(lambda now: now["actors"] == 2 and now["updates"] > status["updates"] + 8000)

        head.run("repertory stop run --wait")
        assert train.wait(60) == 0
        assert sorted(bool(each.wait(30)) for each in actors) == [False, False, True]
        scores = head.run("repertory eval run --env Pendulum-v1 --episodes 100 --json")
        assert json.loads(scores)["mean_return"] > -200
        rows = saved_rows(head.path("run"))
        steps = np.column_stack([rows["obs.vector"], rows["action"]])
        assert len(np.unique(steps, axis=0)) == len(steps) > 5000
