"""Runs on an embedded Ray that lose their parts."""

import os
import signal

import psutil
import pytest

from benchmarks.chaos import chaos, kill_and_recover
from benchmarks.driver_kills import kill_and_resume
from benchmarks.runs import eventually
from tests.system.support import COUNTER, SMALL, start

pytestmark = [pytest.mark.ray, pytest.mark.slow]

FAULTY = f"--env tests.envs:Faulty --algo td3 {SMALL} --actors 1 --time-limit 200"


def test_a_short_chaos_run(tmp_path):
    outcome = chaos(tmp_path, shards=2, kills=4, seed=0, env_steps=50_000)
    assert outcome["restarts"] == 4
    assert outcome["fresh return"] > -200


def test_a_killed_driver_leaves_nothing_and_its_run_resumes(tmp_path):
    assert kill_and_resume(tmp_path, kills=1, seed=0)["env steps"] > 5000


@pytest.mark.parametrize("fault", ["raise", "exit", "block"])
def test_an_actor_whose_env_fails_once_is_replaced(tmp_path, fault):
    kwargs = f"env.kwargs={{fault: {fault}, once: {tmp_path / 'once'}}}"
    with start(
        tmp_path / "run", FAULTY, "--set", kwargs, "--set", "actors.step_timeout_s=3"
    ) as run:
        run.until(lambda status: status["restarts"]["actor"])
        run.until_learning()
        assert run.stop()["restarts"] == {"actor": 1, "shard": 0, "learner": 0, "evaluator": 0}
        assert not run.processes()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", 'raise ZeroDivisionError("the simulator broke")'),
        ("observation", "step 50: the observation is NaN"),
    ],
)
def test_an_env_that_always_fails_ends_the_run_with_its_own_words(tmp_path, fault, message):
    with start(
        tmp_path, f"{FAULTY} --set env.kwargs.fault={fault} --set cluster.max_failures=2"
    ) as run:
        assert run.process.wait(200) == 1
        assert message in run.output
        assert message in run.status()["reason"]
        assert not run.processes()


def test_learning_goes_round_a_frozen_shard_until_it_is_replaced(tmp_path):
    with start(
        tmp_path, f"{COUNTER} --actors 1 --shards 2 --time-limit 200 --set cluster.max_failures=2"
    ) as run:
        run.until(lambda status: status["replay_size"] > 5000)
        frozen = run.pids("shard")[0]
        os.kill(frozen, signal.SIGSTOP)
        since = run.status()["wall_s"]
        updates = run.until(lambda status: status["wall_s"] > since + 2)["updates"]
        assert run.until(lambda status: status["updates"] > updates + 100)["restarts"]["shard"] == 0
        run.until(lambda status: status["restarts"]["shard"])
        run.until_learning()
        eventually(lambda: not psutil.pid_exists(frozen))
        # Once it has served again, its next failure is not the second in a row.
        since = run.until(lambda status: len(status["shard_addresses"]) == 2)["wall_s"]
        run.until(lambda status: status["wall_s"] > since + 3)
        kill_and_recover(run, "shard", run.pids("shard")[0], shards=2)
        assert len(run.stop()["shard_addresses"]) == 2
