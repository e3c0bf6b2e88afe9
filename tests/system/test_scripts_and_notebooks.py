"""Environments, networks and algorithms that only a script or a notebook defines."""

import json
import subprocess
import sys
from functools import partial

import pytest
from jupyter_client.manager import run_kernel

import repertory
from tests.envs import Counter
from tests.system.support import cli, train_inline

PAID = """
import gymnasium as gym, numpy as np, repertory
PAY = {pay}

class Paid(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        return np.zeros(1, np.float32), PAY, True, False, {{}}

def train(env, run_dir, env_steps=600, algo="td3", **run):
    run |= dict(dir=run_dir, env_steps=env_steps)
    small = dict(actors=dict(count=1), replay=dict(warmup_rows=200), quiet=True)
    return repertory.train(env=env, algo=dict(name=algo, hidden=8), run=run, **small)
"""
OWN_ALGORITHM = """
from repertory import algorithms as rl

class Settings(rl.TD3Settings):
    mark: rl.Real = 0.5

class Mine(rl.TD3):
    Settings = Settings

gym.register("Mine-v0", entry_point="__main__:Paid")
import logging, sys; logging.basicConfig(stream=sys.stdout)
print(train("Mine-v0", "registered", 3000, algo=Mine).eval_return)
"""


@pytest.mark.ray
@pytest.mark.slow
def test_a_jupyter_kernel_trains_a_class_from_a_cell_and_then_its_next_version(tmp_path):
    with run_kernel(kernel_name="python3", cwd=tmp_path) as kernel:

        def cell(code):
            reply = kernel.execute_interactive(code, timeout=200)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])

        for pay in 1.0, 2.0:
            cell(PAID.format(pay=pay))
            cell(f"assert train(Paid, 'run{pay}').eval_return == {pay}")
        cell("assert repertory.evaluate(repertory.load_policy('run2.0')).mean_return == 2")
    assert "id: __main__:Paid" in (tmp_path / "run2.0/config.yaml").read_text()
    refused = cli("train", "--resume", "--run-dir", tmp_path / "run2.0")
    assert refused.returncode == 2
    assert "Paid was defined in a script or notebook" in refused.stderr
    (tmp_path / "moved.py").write_text(PAID.format(pay=2.0))
    again = "--resume --run-dir run2.0 --env moved:Paid --env-steps 1200 --inline"
    assert cli("train", *again.split(), cwd=tmp_path).returncode == 0
    assert json.loads((tmp_path / "run2.0/summary.json").read_text())["env_steps"] >= 1200


@pytest.mark.ray
@pytest.mark.slow
def test_a_scripts_own_registration_and_algorithm_reach_the_workers(tmp_path):
    (tmp_path / "script.py").write_text(PAID.format(pay=3.0) + OWN_ALGORITHM)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, timeout=200)
    assert output.split()[-1] == b"3.0" and b"eagerly" not in output


@pytest.mark.ray
@pytest.mark.slow
def test_a_closure_may_make_an_id_that_an_import_of_the_script_registered(tmp_path):
    (tmp_path / "paid.py").write_text(PAID.format(pay=4.0) + "gym.register('Paid-v0', 'paid:Paid')")
    script = "import gymnasium as gym, paid\n"
    script += "print(paid.train(lambda: gym.make('Paid-v0'), 'run').eval_return)"
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, timeout=200
    )
    assert (done.stdout.split()[-1:], b"Overriding" in done.stderr) == ([b"4.0"], False)


def test_lambdas_closures_and_partials_are_not_taken_for_each_other(tmp_path):
    def closure(length):
        return lambda: Counter(length)

    makers = {2: closure(2), 3: closure(3), 4: partial(Counter, 4), 6: partial(Counter, length=6)}
    makers |= {7: partial(lambda f: f(), lambda: Counter(7)), 8: partial(lambda f: f(), closure(8))}
    for length, make in makers.items():
        train_inline(tmp_path / str(length), env=make, run={"env_steps": 256})
    for length in makers:
        policy = repertory.load_policy(tmp_path / str(length))
        assert repertory.evaluate(policy, episodes=1).mean_return == length


def test_an_importable_class_is_named_by_its_module_and_an_instance_is_refused():
    assert repertory.Config(env=Counter).env.id == "tests.envs:Counter"
    with pytest.raises(repertory.InputError, match="not an instance"):
        repertory.Config(env=Counter())


@pytest.mark.ray
def test_what_cannot_be_sent_is_refused_before_ray_starts(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.raises(repertory.InputError, match="be sent"):
        repertory.train(env=lambda: log and Counter(), run={"dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()
