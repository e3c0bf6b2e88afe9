"""What keeps the start and the end of a run short."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.runs import summary
from learner.algorithms import ALGORITHMS
from repertory.backends.ray.compat import shortened
from tests.system.support import (
    COUNTER,
    IMPORTS,
    SMALL,
    assert_counters_are_whole,
    saved_rows,
    start,
)


def python(script):
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | IMPORTS,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    return result


def imports_torch(code):
    result = python(f"import sys\ntry:\n  {code}\nfinally:\n  print('torch' in sys.modules)")
    return {"True": True, "False": False}[result.stdout.split()[-1]]


def command(arguments):
    return f"from repertory.cli import main; main({arguments.split()})"


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "import repertory, repertory.settings as s; repertory.Config(env='a', algo=s.TD3(lr=0.1))",
        command("config --env CartPole-v1"),
    ],
)
def test_settings_import_no_torch(code):
    assert not imports_torch(code)


@pytest.mark.ray
@pytest.mark.slow
def test_the_driver_of_a_ray_run_imports_no_torch(tmp_path):
    train = f"train --env Pendulum-v1 {SMALL} --env-steps 600 --run-dir {tmp_path}"
    assert not imports_torch(command(train))
    assert (tmp_path / "best.safetensors").exists()


@pytest.mark.parametrize("entry", ALGORITHMS.values(), ids=ALGORITHMS)
def test_the_registry_says_of_each_algorithm_what_its_class_does(entry):
    assert (entry.Settings, entry.actions) == (entry.algorithm.Settings, entry.algorithm.actions)


@pytest.mark.ray
@pytest.mark.slow
def test_workers_are_forked_and_are_still_replaced_once_the_server_is_dead(tmp_path):
    with start(tmp_path, f"{COUNTER} --actors 1 --time-limit 300") as run:
        workers = [psutil.Process(worker["pid"]) for worker in run.until_learning()["workers"]]
        (server,) = {worker.parent() for worker in workers}
        assert "fork_server" in " ".join(server.cmdline())
        assert not any("agent.py" in " ".join(each.cmdline()) for each in run.processes())
        server.kill()
        os.kill(run.pids("actor")[0], signal.SIGKILL)
        run.until(lambda status: status["restarts"]["actor"])
        run.until_learning()
        assert run.stop()["restarts"] == {"actor": 1, "shard": 0, "learner": 0, "evaluator": 0}
        assert not run.processes()


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "retried"),
    [("s.shortened = lambda *_: 1 / 0", True), ("s._NODE = 'ray._private.renamed:Node'", False)],
    ids=["a shortcut fails", "a private name is gone"],
)
def test_a_run_trains_on_a_ray_that_the_shortcuts_do_not_fit(change, retried, tmp_path):
    train = f"train {COUNTER} --actors 1 --env-steps 600 --run-dir {tmp_path}"
    result = python(f"import repertory.backends.ray.compat as s; {change}; {command(train)}")
    assert ("without shortcuts" in result.stderr) == retried
    assert summary(tmp_path)["updates"] > 0


@pytest.mark.slow
def test_a_run_that_turns_out_to_be_inline_keeps_no_fork_server(tmp_path):
    with start(tmp_path, f"{COUNTER} --set run.inline=true --time-limit 300") as run:
        run.until_learning()
        assert [process.pid for process in run.processes()] == [run.process.pid]


def test_a_worker_command_with_spaces_in_its_paths_keeps_its_arguments():
    worker = ["/a b/python", "/a b/setup_worker.py", "/a b/default_worker.py", "--x=1"]
    given = f"--python_worker_command={subprocess.list2cmdline(worker)}"
    (changed,) = shortened([given], ["-S", "/c d/client.py"])
    expected = [*worker[:2], "-S", "/c d/client.py", *worker[2:]]
    assert shlex.split(changed.partition("=")[2]) == expected


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs scheduler statistics")
def test_roles_that_share_one_core_name_it_as_the_bottleneck(tmp_path):
    core = min(os.sched_getaffinity(0))
    arguments = f"{COUNTER} --time-limit 300 --set pacing.samples_per_insert=null"
    with start(tmp_path, arguments, preexec_fn=lambda: os.sched_setaffinity(0, {core})) as run:
        run.until(lambda status: status["bottleneck"] == "cpu", timeout_s=200)


@pytest.mark.ray
@pytest.mark.slow
def test_replay_that_is_saved_during_the_last_evaluation_holds_every_step(tmp_path):
    # Episodes that never end make the evaluation long, and leave n-step windows open.
    settings = "env.kwargs.length=-1 algo.n_step=3 eval.max_episode_steps=2000 eval.episodes=2"
    more = [word for setting in settings.split() for word in ("--set", setting)]
    with start(tmp_path, f"{COUNTER} --env-steps 3000", *more) as run:
        ended = run.finish()
    assert ended["eval_return"] == 2000
    assert sum(assert_counters_are_whole(saved_rows(tmp_path)).values()) == ended["env_steps"]


@pytest.mark.ray
@pytest.mark.slow
def test_a_forked_learner_alone_takes_the_threads_that_are_worked_out_for_it(tmp_path, monkeypatch):
    (seen := tmp_path / "seen").mkdir()
    monkeypatch.setenv("THREADS_SEEN", str(seen))
    train = f"train {COUNTER} --actors 1 --env-steps 300 --run-dir {tmp_path / 'run'}"
    network = "--set algo.policy=tests.networks:noting_threads"
    roomy = "import repertory.driver.placement as c; c.learner_threads = lambda *_: 2"
    python(f"{roomy}; {command(f'{train} {network}')}")
    assert {file.name for file in seen.iterdir()} == {"1", "2"}


@pytest.mark.ray
@pytest.mark.slow
def test_a_users_own_task_can_have_a_runtime_env_on_the_embedded_ray():
    script = """
import os, repertory
from repertory.backends.ray.embedded import embedded_ray
with embedded_ray(repertory.Config(env="any")):
    import ray
    task = ray.remote(runtime_env={"env_vars": {"WORD": "given"}})(lambda: os.environ["WORD"])
    print(ray.get(task.remote(), timeout=90))
"""
    result = python(script)
    assert result.stdout.split()[-1] == "given"
    assert "without shortcuts" not in result.stderr
