"""Whole runs on batched simulators, with nothing but the environment given."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest

import repertory
from tests.product.test_video import frames

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("env", "is_inline", "env_steps", "mark", "inputs"),
    [
        pytest.param(
            "tests.batched_envs:Reach", False, 40_000, -6, ["obs.policy"], marks=pytest.mark.ray
        ),
        ("envpool/CartPole-v1", True, 40_000, 100, ["obs"]),
        ("gymnax/CartPole-v1", True, 40_000, 100, ["obs"]),
    ],
)
def test_a_batch_learns_resumes_evaluates_and_exports(
    tmp_path, env, is_inline, env_steps, mark, inputs
):
    run = {"dir": str(tmp_path / "run"), "inline": is_inline}
    first = repertory.train(env=env, run=run | {"env_steps": env_steps // 2}, quiet=True)
    last = repertory.train(run=run | {"env_steps": env_steps, "resume": True}, quiet=True)
    assert 0 < first.updates < last.updates and last.env_steps >= env_steps

    policy = repertory.load_policy(last.run_dir)
    assert repertory.evaluate(policy).mean_return > mark
    repertory.export_onnx(policy, path := tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(path)
    assert [each.name for each in session.get_inputs()] == inputs
    obs = np.full((1, session.get_inputs()[0].shape[1]), 0.1, np.float32)
    own = policy.act({"policy": obs[0]} if "." in inputs[0] else obs[0])
    np.testing.assert_allclose(session.run(None, {inputs[0]: obs})[0][0], own, atol=1e-5)


@pytest.mark.ray
def test_an_atari_game_resumes_and_its_policy_plays_gymnasiums_own(tmp_path):
    run = {"dir": str(tmp_path / "run"), "env_steps": 600}
    sizes = {"actors": {"envs": 4}, "replay": {"warmup_rows": 200}, "eval": {"episodes": 1}}
    first = repertory.train(env="ALE/Breakout-v5", run=run, **sizes, quiet=True)
    last = repertory.train(run=run | {"env_steps": 900, "resume": True, "inline": True}, quiet=True)
    assert 0 < first.updates < last.updates

    policy = repertory.load_policy(last.run_dir)
    repertory.record_video(policy, film := tmp_path / "film.mp4", max_steps=5)
    assert frames(film).shape[1:] == (420, 320, 3)
    repertory.export_onnx(policy, path := tmp_path / "policy.onnx")
    frame, _ = gym.wrappers.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1)).reset()
    (actions,) = onnxruntime.InferenceSession(path).run(None, {"obs": np.tile(frame, (1, 4, 1, 1))})
    assert actions[0] == policy.act(frame)
