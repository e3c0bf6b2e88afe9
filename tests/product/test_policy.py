"""The policy object, and the exported model beside it, on every kind of space."""

import shutil
from functools import cache

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import repertory
from repertory import InputError
from tests.product.test_export import one_registry  # noqa: F401
from tests.system.support import train_inline
from tests.users_envs import Privileged, Relay, Strict, is_legal

pytestmark = pytest.mark.slow

PRIVILEGED = {"id": "tests.users_envs:Privileged", "critic_only": "sim", "ignore": "note"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A short run on `Strict`, which raises at any illegal action, and then its resume."""

    @cache
    def trained(actions, place=None, frame_stack=1):
        run_dir, kwargs = tmp_path_factory.mktemp("run"), {"actions": actions, "place": place}
        env = {"id": "tests.users_envs:Strict", "kwargs": kwargs, "frame_stack": frame_stack}
        first = train_inline(run_dir, env=env, run={"env_steps": 512}, learner={"graphs": False})
        second = repertory.train(run={"dir": run_dir, "resume": True, "env_steps": 768}, quiet=True)
        assert second.updates > first.updates > 0
        return run_dir

    return trained


def situations(actions, place, count=30):
    """Observations, and their masks."""
    env = Strict(actions, place)
    return zip(*((env.reset(seed=seed)[0], env.mask) for seed in range(count)), strict=True)


def flat(mask):
    """Of Gymnasium's form, as the exported model takes it."""
    if isinstance(mask, dict | tuple):
        parts = mask.values() if isinstance(mask, dict) else mask
        return np.concatenate([flat(part) for part in parts])
    return np.zeros(0) if mask is None else mask


def part_of(action, name):
    for key in name.split(".")[1:]:
        action = action[int(key) if key.isdigit() else key]
    return action


@pytest.mark.parametrize(
    ("actions", "place", "algorithm"),
    [
        ("discrete", "obs", "dqn"),
        ("multi", "method", "decqn"),
        ("mixed", "info", "hybrid-sac"),
        ("rounded", None, "sac"),
    ],
)
def test_one_a_batch_and_the_export_give_the_same_legal_actions(
    trained, tmp_path, actions, place, algorithm
):
    policy, space = repertory.load_policy(trained(actions, place)), Strict(actions).action_space
    assert policy.stored.algo.name == algorithm
    observations, masks = situations(actions, place)
    given = list(masks) if place in ("info", "method") else [None] * len(masks)
    singly = [policy.act(obs, mask=mask) for obs, mask in zip(observations, given, strict=True)]
    for action, mask in zip(singly, masks, strict=True):
        assert action in space and (not place or is_legal(space, action, mask))

    batched = {key: np.array([obs[key] for obs in observations]) for key in observations[0]}
    feed = {f"obs.{key}": np.float32(values) for key, values in batched.items()}
    table = None if given[0] is None else np.float32([flat(mask) for mask in masks])
    feed |= {} if table is None else {"action_mask": table}
    assert repertory.export_onnx(policy, tmp_path / "model").keys() == feed.keys()
    session = onnxruntime.InferenceSession(tmp_path / "model")
    batches = policy.act_batch(batched, table), policy.act_batch(list(observations), given)
    assert batches[0] in gym.vector.utils.batch_space(space, len(singly))
    for output, exported in zip(session.get_outputs(), session.run(None, feed), strict=True):
        expected = [part_of(action, output.name) for action in singly]
        for found in exported, *(part_of(batch, output.name) for batch in batches):
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_policy_trained_with_a_mask_asks_for_it(trained):
    (obs, *_), _ = situations("mixed", "info")
    with pytest.raises(InputError, match=r"Pass mask=info\['action_mask'\]"):
        repertory.load_policy(trained("mixed", "info")).act(obs)


def test_any_discrete_policy_takes_a_mask(trained):
    policy, obs = repertory.load_policy(trained("discrete", None, 3)), {"cue": [0.5]}
    assert [policy.act(obs, mask) for mask in np.eye(5)] == [-2, -1, 0, 1, 2]
    with pytest.raises(InputError, match="allows nothing"):
        policy.act(obs, np.zeros(5))


def test_a_batch_keeps_a_stack_of_frames_for_each_place(trained):
    policy = repertory.load_policy(trained("boxes", None, 3))
    cues = np.random.default_rng(0).uniform(-1, 1, (5, 2, 1))
    firsts = np.array([[1, 1], [0, 0], [0, 1], [0, 0], [1, 0]], bool)
    batches = [policy.act_batch({"cue": c}, first=f) for c, f in zip(cues, firsts, strict=True)]
    for place in range(2):
        for cue, first, batch in zip(cues, firsts, batches, strict=True):
            if first[place]:
                policy.reset()
            found = policy.act({"cue": torch.tensor(cue[place])})["arm"]
            np.testing.assert_allclose(found, batch["arm"][place], atol=1e-5)


def test_q_follows_the_frames_that_act_has_seen(trained):
    policy, values = repertory.load_policy(trained("discrete", None, 3)), []
    for earlier in -1, 1:
        policy.reset()
        policy.act({"cue": [earlier]})
        values.append(policy.q({"cue": [0.5]}, 0))
        policy.act({"cue": [0.5]})
        assert policy.q({"cue": [0.5]}, 0) == values[-1]
    assert values[0] != values[1]


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (({"cue": [0.5]}, {}), r"Write `obs, info = env.reset\(\)`"),
        ({"cue": np.zeros((4, 1))}, "use act_batch"),
        ({"cue": [np.nan]}, "NaN"),
        ({"cue": "left"}, "not an array of numbers"),
        ([0.5], r"has no obs\['cue'\]"),
    ],
)
def test_what_is_no_observation_is_named(trained, obs, message):
    with pytest.raises(InputError, match=message):
        repertory.load_policy(trained("rounded")).act(obs)


@pytest.mark.parametrize("discrete", [False, True])
def test_only_q_sees_critic_only_keys_and_it_is_in_the_tasks_units(tmp_path, discrete):
    env = PRIVILEGED | {"kwargs": {"discrete": discrete}, "ignore": "note,sim.view"}
    train_inline(
        tmp_path,
        env=env,
        run={"env_steps": 3000},
        algo={"hidden": (32, 32), "lr": 0.003},
        pacing={"samples_per_insert": 16},
    )
    policy, task = repertory.load_policy(tmp_path), Privileged(discrete)
    errors, successes = [], []
    for seed in range(50):
        obs, _ = task.reset(seed=seed)
        action = policy.act(obs)
        assert np.array_equal(action, policy.act({"cue": obs["cue"]}))
        _, reward, *_, info = task.step(action)
        errors.append(abs(policy.q(obs, action) - reward))
        successes.append(info["is_success"])
    # Without the bonus, it would be out by 50 on average.
    assert np.mean(errors) < 15 and np.mean(successes) > 0.85
    assert list(repertory.export_onnx(policy, tmp_path / "model")) == ["obs.cue"]
    with pytest.raises(InputError, match="outside its space"):
        policy.q(obs, 7)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(InputError, match=r"holds no critic.*there is none"):
        repertory.load_policy(tmp_path).q(obs, action)


def test_each_agent_has_a_stack_of_its_own(tmp_path):
    env = {"id": "tests.users_envs:Relay", "kwargs": {"mixed": True}, "frame_stack": 2}
    train_inline(tmp_path, env=env, run={"env_steps": 300}, learner={"graphs": False})
    policy, (everyone, _) = repertory.load_policy(tmp_path), Relay().reset()
    obs, other = everyone["r0"], everyone["r0"] | {"observation": [2, 2]}
    alone = policy.act(obs, [1, 0], agent="a")[1]
    policy.act(other, [1, 0], agent="b")
    assert policy.act(obs, [1, 0], agent="a")[1] == alone != policy.act(obs, [1, 0], agent="b")[1]
    with pytest.raises(InputError, match="pass agent="):
        policy.act(obs, [1, 0])
    with pytest.raises(InputError, match="one agent's observation"):
        policy.act(everyone, [1, 0])
