"""Whole runs on the defaults that follow from the task."""

import json

import numpy as np
import onnxruntime
import pytest

import repertory
from repertory.cli import main
from repertory.driver.inline import ROUND_ENV_STEPS
from repertory.machine import Machine
from tests.system.support import SMALL, start, train_inline

pytestmark = pytest.mark.slow

PIXELS = {"id": "tests.envs:Spotlight", "pixels": 16, "action_repeat": 2}


def last_lr(run_dir):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line["lr"] for line in lines if "lr" in line][-1]


def test_a_larger_budget_stretches_the_fall_of_the_rate(tmp_path):
    train_inline(tmp_path, algo={"lr": 0.01, "final_lr": 0})
    assert last_lr(tmp_path) == pytest.approx(0.01 * ROUND_ENV_STEPS / 1024)
    run = {"resume": True, "env_steps": 10_240, "stop_return": -1e9}
    steps = train_inline(tmp_path, run=run, eval={"every_env_steps": 2048}).env_steps
    assert 1024 < steps < 5 * 1024
    assert last_lr(tmp_path) == pytest.approx(0.01 * (1 - (steps - ROUND_ENV_STEPS) / 10240))


def test_a_task_is_learned_from_its_pixels_and_resumes_evaluates_and_exports(tmp_path, capsys):
    pacing = {"samples_per_insert": 16}
    train_inline(tmp_path, env=PIXELS, run={"env_steps": 1024}, pacing=pacing)
    resume = {"dir": tmp_path, "resume": True, "env_steps": 2560}
    assert repertory.train(repertory.load_config(run=resume), quiet=True).env_steps == 2560
    policy = repertory.load_policy(tmp_path)
    assert policy.stored.algo.shared_encoder and policy.stored.algo.random_shift

    with pytest.raises(SystemExit, match=r"^0$"):
        main(["eval", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["mean_return"] > 0.5

    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", str(tmp_path), "--onnx", str(tmp_path / "policy.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    stack = np.zeros((3, 16, 16, 3), np.uint8)
    stack[:, :, 8:, 0] = 255
    stacks = np.stack([stack, stack[:, :, ::-1]])
    (actions,) = session.run(["action"], {session.get_inputs()[0].name: stacks})
    assert actions[0].mean() > 0.5 > -0.5 > actions[1].mean()
    np.testing.assert_allclose(actions[0], policy.act(stack[-1]), atol=1e-3)


def test_a_warm_start_keeps_the_networks_that_another_machine_chose(tmp_path, monkeypatch):
    def train(name, **run):
        run |= {"dir": tmp_path / name, "inline": True, "env_steps": 64}
        repertory.train(repertory.Config(env="Pendulum-v1", run=run), quiet=True)
        return repertory.load_policy(tmp_path / name).stored.algo

    with monkeypatch.context() as patch:
        patch.setattr("repertory.driver.inline.this_machine", lambda _: Machine(has_gpu=True))
        source = train("source")
    assert train("warm", init_from=tmp_path / "source").hidden == source.hidden
    assert train("cold").hidden != source.hidden


@pytest.mark.ray
def test_the_rate_falls_to_its_end_on_ray_with_pixels_and_repeated_actions(tmp_path):
    arguments = f"--env tests.envs:Spotlight {SMALL} --env-steps 3000 --actors 1"
    with start(tmp_path, arguments, "--set=env.pixels=16", "--set=env.action_repeat=2") as run:
        final = run.finish()
    algo = repertory.load_policy(tmp_path).stored.algo
    assert last_lr(tmp_path) < algo.final_lr + 0.2 * (algo.lr - algo.final_lr) < algo.lr
    assert final["eval_return"] > 0
