"""Whole runs with hindsight, and with memory."""

import numpy as np
import onnxruntime
import pytest

import repertory
from benchmarks.runs import summary
from examples.recall import Cue
from repertory import InputError
from tests.system.support import SMALL, saved_rows, survive_kills_and_resume, train_inline

pytestmark = pytest.mark.slow

BITS = {"id": "examples.bit_flipping:BitFlipping", "kwargs": {"bits": 8}}
MEMORY = {"memory": "gru", "memory_size": 16, "sequence_length": 6, "burn_in": 1, "batch_size": 16}


def cue(name="examples.recall:Cue", **kwargs):
    return {"id": name, "kwargs": {"shortest": 3, "longest": 5} | kwargs}


def test_hindsight_solves_what_is_not_solved_without_it(tmp_path):
    sections = {
        "env": BITS,
        "algo": {"hidden": (64,), "batch_size": 128, "lr": 0.003, "average_rate": 0.1},
        "eval": {"episodes": 50},
        "pacing": {"samples_per_insert": 8},
    }
    run = {"env_steps": 20_000, "stop_success": 0.9}
    result = train_inline(tmp_path / "with", run=run, **sections)
    assert result.success_rate >= 0.9
    sections |= {"pacing": {"samples_per_insert": 40}, "replay": {"hindsight": 0}}
    run = {"env_steps": result.env_steps}
    assert train_inline(tmp_path / "without", run=run, **sections).success_rate < 0.5


def test_pacing_and_counters_tell_rows_from_env_steps(tmp_path):
    result = train_inline(tmp_path, env=BITS)
    assert len(saved_rows(tmp_path)["reward"]) == summary(tmp_path)["rows"] == 5 * result.env_steps
    assert result.updates * 32 == pytest.approx(2 * (5 * result.env_steps - 200), rel=0.1)
    result = train_inline(tmp_path, env=BITS, run={"env_steps": 2048, "resume": True})
    assert len(saved_rows(tmp_path)["reward"]) == 5 * result.env_steps
    assert summary(tmp_path)["rows"] == pytest.approx(5 * result.env_steps, rel=0.01)


@pytest.mark.ray
def test_hindsight_survives_kills_and_a_resume_on_ray(tmp_path):
    survive_kills_and_resume(tmp_path, f"--env {BITS['id']} {SMALL}")
    rows = saved_rows(tmp_path)
    achieved, desired = np.hsplit(rows["next_obs.vector"], 2)
    is_reached = (achieved == desired).all(axis=1)
    assert is_reached.mean() > 0.1
    np.testing.assert_array_equal(rows["reward"], is_reached - 1.0)
    np.testing.assert_array_equal(rows["discount"] == 0, is_reached)


@pytest.fixture(scope="module", params=[False, True], ids=["discrete", "continuous"])
def recalling(request, tmp_path_factory):
    result = train_inline(
        run_dir := tmp_path_factory.mktemp("cue"),
        env=cue(continuous=request.param),
        algo=MEMORY | {"hidden": (32,), "lr": 0.003, "average_rate": 0.2},
        run={"env_steps": 30_000, "stop_success": 1},
        pacing={"samples_per_insert": 8},
        eval={"episodes": 50},
    )
    assert result.success_rate == 1
    return repertory.load_policy(run_dir), Cue(**cue(continuous=request.param)["kwargs"])


def play(env, act, seed):
    """Whether it answered rightly, with its observations."""
    observations, is_over = [env.reset(seed=seed)[0]], False
    while not is_over:
        obs, reward, is_over, *_ = env.step(act(observations[-1]))
        observations.append(obs)
    return reward > 0, observations[:-1]


def test_a_loaded_policy_keeps_its_state_until_reset(recalling):
    policy, env = recalling
    rights = []
    for seed in range(40):
        policy.reset()
        rights.append(play(env, policy.act, seed)[0])
    assert np.mean(rights) >= 0.95
    assert repertory.evaluate(policy, 40).success_rate >= 0.95

    def forgetful(obs):
        policy.reset()
        return policy.act(obs)

    assert np.mean([play(env, forgetful, seed)[0] for seed in range(40)]) < 0.8


def test_q_knows_the_past_that_act_was_given(recalling):
    policy, env = recalling
    answers = [0, 1] if env.action_space.shape == () else [[-0.9], [0.9]]
    for seed in range(6):
        policy.reset()
        question = play(env, policy.act, seed)[1][-1]
        assert np.argmax([policy.q(question, answer) for answer in answers]) == (env.cue > 0)


def test_onnx_and_batches_carry_the_state_as_act_does(recalling, tmp_path):
    policy, _ = recalling
    inputs = repertory.export_onnx(policy, tmp_path / "policy.onnx")
    assert inputs["state"] == "float32 [batch, 18]"
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    obs = np.random.default_rng(0).uniform(-1, 1, (12, 3, 3)).astype("f")
    firsts = np.arange(12)[:, None] % [12, 5, 3] == 0
    alone = []
    for own, starts in zip(obs.swapaxes(0, 1), firsts.T, strict=True):
        for each, is_first in zip(own, starts, strict=True):
            if is_first:
                policy.reset()
            alone.append(policy.act(each))
    alone = np.array(alone).reshape(3, 12, -1).swapaxes(0, 1)
    policy.reset()
    state = np.zeros((3, 18), "f")
    for each, first, expected in zip(obs, firsts, alone, strict=True):
        feed = {"obs": each, "state": state * ~first[:, None]}
        action, state = session.run(["action", "next_state"], feed)
        for found in action, policy.act_batch(each, first=first):
            np.testing.assert_allclose(found.reshape(3, -1), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("env", "sections"),
    [
        (cue(continuous=True), {"algo": {"name": "td3"}, "replay": {"prioritized": True}}),
        (cue(continuous=True), {"algo": {"name": "d4pg"}, "learner": {"resident": False}}),
        (cue("tests.sparse_envs:PictureCue") | {"frame_stack": 2}, {"algo": {"random_shift": 1}}),
        (cue("tests.sparse_envs:PictureCue"), {"learner": {"resident": False}}),
        ({"id": "tests.sparse_envs:Lock", "kwargs": {"masked": "info"}}, {"algo": {"name": "dqn"}}),
        ({"id": "examples.golf:Golf"}, {}),
        ({"id": "tests.users_envs:Relay"}, {}),
    ],
)
def test_memory_goes_with_the_rest_and_resumes(tmp_path, env, sections, caplog):
    sections = sections | {"algo": MEMORY | {"sequence_length": 2} | sections.get("algo", {})}
    sections["replay"] = {"warmup_rows": 50} | sections.get("replay", {})
    first = train_inline(tmp_path, env=env, run={"env_steps": 300}, **sections)
    rows = len(saved_rows(tmp_path)["steps"])
    second = train_inline(tmp_path, env=env, run={"env_steps": 600, "resume": True}, **sections)
    assert 0 < first.updates < second.updates
    assert len(saved_rows(tmp_path)["steps"]) > 1.5 * rows
    assert "eager" not in caplog.text


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"env": BITS, "replay": {"hindsight": 4}}, "cannot go with algo.memory"),
        ({"env": BITS | {"critic_only": "desired_goal"}}, "cannot go with env.critic_only"),
        ({"algo": {"segments": True}}, "cannot go with algo.segments"),
    ],
)
def test_what_cannot_go_with_memory_is_refused_at_the_start(tmp_path, sections, cause):
    with pytest.raises(InputError, match=cause):
        train_inline(tmp_path, **sections | {"algo": MEMORY | sections.get("algo", {})})
