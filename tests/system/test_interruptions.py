"""Inline runs whose environment is slow or hangs, and how they are ended all the same."""

import os
import signal
import threading
import time

import pytest

from benchmarks.runs import eventually, summary
from repertory.control.client import RunClient
from repertory.store.checkpoints import latest_checkpoint
from tests.system.support import SMALL, assert_counters_are_whole, saved_rows, start, train_inline


@pytest.fixture
def upset(tmp_path):
    """Trains until the first evaluation, has the env misbehave, and calls `end` from a thread."""
    orders, run_dir = tmp_path / "orders", tmp_path / "run"

    def train(fault, end, **sections):
        def end_once_upset():
            eventually(lambda: not orders.exists())
            end(run_dir)

        def on_evaluation(report):
            if not ender.ident:
                orders.write_text(fault)
                ender.start()

        ender = threading.Thread(target=end_once_upset)
        env = {"id": "tests.envs:Commanded", "kwargs": {"orders": str(orders), "sleep_s": 0}}
        sections["run"] = {"env_steps": 10**9} | sections.get("run", {})
        return train_inline(run_dir, on_evaluation, env=env, **sections)

    return train


def stop(run_dir):
    RunClient(str(run_dir)).stop()


def assert_is_saved(run_dir):
    env_steps = latest_checkpoint(run_dir / "checkpoints").totals.env_steps
    assert sum(assert_counters_are_whole(saved_rows(run_dir)).values()) == env_steps > 0


# Left alone, either fault would outlast the tests' own timeout.
FAULTS = pytest.mark.parametrize("fault", ["slow 1000", "block"])


@FAULTS
def test_stop_is_honoured_and_every_step_is_saved(upset, fault):
    result = upset(fault, stop)
    assert result.reason == "asked to stop"
    assert_is_saved(result.run_dir)


@FAULTS
def test_a_signal_is_honoured(upset, fault, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        upset(fault, lambda _: os.kill(os.getpid(), signal.SIGINT))
    assert_is_saved(tmp_path / "run")


def test_a_hang_is_named_and_the_time_limit_is_honoured(upset, caplog):
    sections = {"run": {"time_limit_s": 3}, "actors": {"step_timeout_s": 0.5}}
    result = upset("block", lambda _: None, **sections)
    assert (result.status, result.eval_return) == ("finished", 5)
    assert "step has taken 0.5 s (actors.step_timeout_s)" in caplog.text


@pytest.mark.slow
def test_a_repeated_signal_ends_a_process_that_hangs_in_native_code(tmp_path):
    orders = tmp_path / "orders"
    arguments = f"--env tests.envs:Commanded {SMALL} --inline --time-limit 200"
    with start(tmp_path / "run", arguments, "--set", f"env.kwargs.orders={orders}") as run:
        assert eventually(lambda: run.output).startswith(f"Starting in {run.dir}")
        assert run.status()["status"] == "starting"
        env_steps = run.until_learning()["env_steps"]
        (tmp_path / "draft").write_text("deadlock")
        (tmp_path / "draft").rename(orders)
        eventually(lambda: not orders.exists())
        for _ in range(2):
            time.sleep(0.5)
            run.process.terminate()
        assert run.process.wait(30) == 128 + signal.SIGTERM
    assert latest_checkpoint(run.dir / "checkpoints").totals.env_steps >= env_steps
    assert summary(run.dir)["status"] == "stopped"


def test_a_slow_last_evaluation_is_awaited_in_sight_and_stop_skips_it(tmp_path):
    def stop_once_awaited():
        eventually((tmp_path / "summary.json").exists)
        eventually(lambda: summary(tmp_path)["waiting_for"] == "the last evaluation")
        saved.append(latest_checkpoint(tmp_path / "checkpoints").totals.updates)
        stop(tmp_path)

    saved = []
    threading.Thread(target=stop_once_awaited).start()
    endless = {"max_episode_steps": 10**9, "every_env_steps": 10**9}
    result = train_inline(tmp_path, env={"kwargs": {"length": -1}}, eval=endless)
    assert (result.status, result.eval_return, [result.updates]) == ("finished", None, saved)
