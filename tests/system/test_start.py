"""What keeps the start and the end of a run short."""

import os
import shlex
import subprocess
import sys

import pytest

from repertory.backends.ray.compat import shortened
from repertory.learner.algorithms import ALGORITHMS
from tests.system.support import (
    COUNTER,
    IMPORTS,
    start,
    train_inline,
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


@pytest.mark.parametrize("entry", ALGORITHMS.values(), ids=ALGORITHMS)
def test_the_registry_says_of_each_algorithm_what_its_class_does(entry):
    assert (entry.Settings, entry.actions) == (entry.algorithm.Settings, entry.algorithm.actions)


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


def test_variables_give_the_token_and_the_folder_of_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPERTORY_TOKEN", "a-long-secret")
    monkeypatch.setenv("REPERTORY_RUNS_IN", str(tmp_path / "runs"))
    tokens = set()
    train_inline(
        "mine",
        lambda report: tokens.add((tmp_path / "runs/mine/token").read_text()),
        run={"env_steps": 256},
        learner={"graphs": False},
    )
    assert tokens == {"a-long-secret"}
