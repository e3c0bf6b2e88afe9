"""ONNX Runtime against `load_policy`."""

from functools import cache
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from torch.onnx._internal.exporter._registration import ONNXRegistry

import repertory
from repertory.actors.envs.encoding import ObservationEncoder
from repertory.actors.settings import EnvSettings
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.learner import Learner
from repertory.protos.data import Weights
from repertory.store.policy_file import StoredPolicy, write_policy
from tests.actors.support import spec_of
from tests.learner.support import RandomReplay, settings_for, spec_for, streamed

IMAGE = spaces.Box(0, 255, (8, 9, 3), np.uint8)
OBSERVATIONS = {
    "vector": spaces.Box(-30, 30, (5,)),
    "image": IMAGE,
    "dict": spaces.Dict(
        pose=spaces.Box(-3, 3, (2, 2), np.float64),
        gear=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
        dials=spaces.MultiDiscrete([2, 3], start=[0, 5]),
        depth=spaces.Box(0, 1, (2, 6, 6)),
    ),
}
BOX = spaces.Box(np.float32([[0, -10], [2, 3]]), np.float32([[1, -2], [2, 300]]))


@pytest.fixture(autouse=True, scope="module")
def one_registry():
    """torch parses its whole library of operators for each export, which takes a second.
    The API example's test exports without this."""
    once = staticmethod(cache(ONNXRegistry.from_torchlib))
    with mock.patch.object(ONNXRegistry, "from_torchlib", once):
        yield


def stored_policy(path, name, observations, frame_stack=1, **changes):
    """A few updates on made-up rows give it statistics and weights that are not the first."""
    kind = ALGORITHMS[name].algorithm.actions
    actions = spaces.Discrete(4, start=-2) if kind == "discrete" else BOX
    spec = spec_of(observations, actions, frame_stack=frame_stack)
    settings = settings_for(name, initializer="he", **changes)
    learner = Learner(spec, settings, streamed(RandomReplay(spec)), seed=0, graphs=False)
    assert learner.step() and learner.step()
    env = EnvSettings(id="no_such_simulator:make")
    write_policy(path, StoredPolicy(env, spec, settings, Weights(1, 2, learner.weights())))
    return repertory.load_policy(path)


def run_onnx(path, observations):
    session = onnxruntime.InferenceSession(path)

    def leaf(obs, name):
        if isinstance(obs, list):
            return [leaf(each, name) for each in obs]
        for key in name.split(".")[1:]:
            obs = obs[int(key) if key.isdigit() else key]
        return obs

    dtypes = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8}
    feed = {
        i.name: np.array(leaf(observations, i.name), dtypes[i.type]) for i in session.get_inputs()
    }
    return session.run(["action"], feed)[0]


def is_a_tie(policy, obs, *actions):
    """Whether float32 cannot tell the two actions' values apart, so that either is the best."""
    encoder, acting = ObservationEncoder(policy.stored.spec), policy.acting
    parts = encoder.encode_each([encoder.copy_leaves(obs)])
    (outputs,) = acting.network(acting.scaler({k: torch.tensor(v) for k, v in parts.items()}))
    chosen = outputs[np.array(actions) - policy.stored.spec.actions.start].double()
    atoms = chosen.shape[1]
    first, second = chosen[:, 0] if atoms == 1 else chosen.softmax(1) @ torch.arange(atoms).double()
    return abs(first - second) <= torch.finfo(torch.float32).eps * abs(first)


def assert_same_actions(found, expected):
    assert len(np.unique(expected, axis=0)) > 1
    assert found.dtype == np.array(expected).dtype
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


# An export takes seconds, so each kind of network and each kind of observation comes once or twice.
EXPORTED = {"td3": "vector", "sac": "dict", "dqn": "image", "rainbow": "vector", "bc": "vector"}


def test_each_algorithms_policy_network_is_one_of_those_exported_here():
    def network(name):
        return repr(ALGORITHMS[name].algorithm.Policy(spec_for(name), settings_for(name)))

    # test_policy.py has the two for actions of several parts.
    assert set(map(network, ALGORITHMS)) == set(map(network, [*EXPORTED, "decqn", "hybrid-sac"]))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), EXPORTED.items())
def test_onnx_actions_equal_the_policys_at_any_batch_size(tmp_path, name, kind):
    space = OBSERVATIONS[kind]
    space.seed(0)
    policy = stored_policy(tmp_path / "policy", name, space)
    repertory.export_onnx(policy, model := tmp_path / "policy.onnx")
    observations = [space.sample() for _ in range(200)]
    actions, expected = run_onnx(model, observations), [policy.act(o) for o in observations]
    for index in np.flatnonzero(actions != expected) if actions.ndim == 1 else ():
        if is_a_tie(policy, observations[index], actions[index], expected[index]):
            expected[index] = int(actions[index])
    assert_same_actions(actions, expected)
    np.testing.assert_allclose(run_onnx(model, observations[:1]), actions[:1], rtol=1e-4, atol=1e-3)
    assert str(tmp_path.parent).encode() not in model.read_bytes()
    assert torch.__path__[0].encode() not in model.read_bytes()


@pytest.mark.slow
def test_stacked_frames_go_in_oldest_first(tmp_path):
    space = spaces.Dict(camera=IMAGE, gear=spaces.Discrete(3), speed=spaces.Box(0, 9, ()), seed=0)
    policy = stored_policy(tmp_path / "policy", "td3", space, frame_stack=3)
    inputs = repertory.export_onnx(policy, tmp_path / "policy.onnx")
    assert inputs["obs.camera"] == "uint8 [batch, 3, 8, 9, 3]"
    frames = [space.sample() for _ in range(8)]
    expected = [policy.act(frame) for frame in frames][2:]
    stacks = [frames[start : start + 3] for start in range(6)]
    assert_same_actions(run_onnx(tmp_path / "policy.onnx", stacks), expected)


@pytest.mark.slow
def test_a_users_network_is_exported_or_refused_with_the_cause(tmp_path):
    space, model = OBSERVATIONS["vector"], tmp_path / "policy.onnx"
    policy = stored_policy(tmp_path / "a", "sac", space, policy="tests.networks:Fancy")
    repertory.export_onnx(policy, model)
    observations = [space.sample() for _ in range(5)]
    assert_same_actions(run_onnx(model, observations), [policy.act(o) for o in observations])
    policy = stored_policy(tmp_path / "b", "sac", space, policy="tests.networks:Branching")
    with pytest.raises(repertory.InputError, match="cannot export"):
        repertory.export_onnx(policy, model)
