"""Memory follows need, and what cannot fit is refused before it is allocated."""

import re
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

import repertory
from repertory import InputError, memory
from repertory.learner import learner as learner_module
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.footprint import footprint
from repertory.learner.networks.users import count_user_weights
from repertory.learner.parts import Parts
from repertory.learner.recording.operations import tensors
from repertory.learner.sources.resident import SURVEY_BYTES
from repertory.protos.spec import Leaf
from tests.actors.support import spec_of
from tests.learner.support import IMAGE, VECTOR, make_learner, same, settings_for, spec_for, trained
from tests.plans import plain_parts

FRAMES = Leaf(path=(), kind="image", shape=(4, 40, 44), dtype="uint8", peak=255)
USERS = {"policy": "tests.networks:Policy", "critic": "tests.networks:Critic"}


class Meter(TorchDispatchMode):
    """The most memory that the tensors made inside it have held at once."""

    def __init__(self, limit_bytes=2e9):
        super().__init__()
        self.limit_bytes, self.peak_bytes, self._live = limit_bytes, 0, {}

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = {id(tensor.untyped_storage()) for tensor in tensors((args, kwargs))}
        for storage in (tensor.untyped_storage() for tensor in tensors(result)):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.peak_bytes = max(self.peak_bytes, sum(self._live.values()))
        assert self.peak_bytes <= self.limit_bytes, f"{op} went past the limit"
        return result


class Sized(gym.Env):
    def __init__(self, states=None, width=3, actions=None, box=1):
        self.observation_space = spaces.Discrete(states) if states else spaces.Box(-1, 1, (width,))
        self.action_space = spaces.Discrete(actions) if actions else spaces.Box(-1, 1, (box,))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


def huge_policy(shapes, outputs):
    """Its pages are never touched."""
    module = torch.nn.Module()
    module.table = torch.nn.Parameter(torch.empty(2**28))
    module.forward = lambda obs: obs["vector"][:, :1].expand(-1, outputs)
    return module


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("", (), {"available": 4 * 10**9}))


def train(run_dir, spaces, **sections):
    env = {"id": f"{__name__}:Sized", "kwargs": spaces}
    run = {"dir": run_dir, "inline": True, "env_steps": 64}
    return repertory.train(run=run, env=env, quiet=True, **sections)


@pytest.mark.parametrize(
    ("name", "leaves", "changes"),
    [
        *((name, (VECTOR, IMAGE, FRAMES), {}) for name in ALGORITHMS),
        *((name, (VECTOR, IMAGE), {"memory": "gru"}) for name in ALGORITHMS),
        *((name, (VECTOR, FRAMES), {"shared_encoder": True}) for name in ("sac", "hybrid-sac")),
        ("sac", (VECTOR,), {"critics": 1, "atoms": 11}),
        ("sac", (VECTOR,), {"target_policy": True, "critic_hidden": (7, 5, 3)}),
        ("td3", (VECTOR,), {"optimizer": "sgd", "optimizer_kwargs": {"momentum": 0.9}}),
        ("sac", (VECTOR, IMAGE), {"conservatism": 1}),
        ("sac", (VECTOR,), USERS),
        ("d4pg", (VECTOR,), USERS),
        ("rainbow", (VECTOR,), {"policy": USERS["policy"]}),
    ],
)
def test_the_estimate_counts_every_weight(name, leaves, changes):
    spec, settings = spec_for(name, leaves), settings_for(name, **changes)
    parts = Parts(spec, settings, torch.device("cpu"), torch.Generator(), 0)
    sizes = footprint(spec, settings, count_user_weights(spec, settings))
    small = r"scaler\.|rewards\.|values\.|.*\.temperature$|log_temperature\.|.*\.step$"
    held = [tensor for key, tensor in parts.tensors.items() if not re.match(small, key)]
    assert sizes.state_bytes == sum(tensor.nbytes for tensor in held)
    published = filter(None, [parts.algorithm.policy, parts.encoder])
    assert sizes.policy_bytes == sum(network.flat.nbytes for network in published)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(
    ("name", "leaves", "changes"),
    [
        ("sac", (VECTOR,), {"hidden": (512, 512)}),
        ("td3", (VECTOR,), {"batch_size": 2048, "hidden": (64, 64)}),
        ("rainbow", (VECTOR,), {"atoms": 501, "batch_size": 128, "hidden": (64,)}),
        ("dqn", (FRAMES,), {"batch_size": 64}),
    ],
)
def test_the_estimate_is_near_the_real_peak(monkeypatch, name, leaves, changes, graphs):
    monkeypatch.setenv("REPERTORY_KERNELS", "torch")  # The meter sees only torch's memory.
    sizes = footprint(spec_for(name, leaves), settings_for(name, **changes))
    with Meter() as meter:
        learner, _ = make_learner(name, leaves=leaves, resident=0.0, graphs=graphs, **changes)
        assert learner.step(2) == 2 and learner.update.enabled == graphs
    estimate = sizes.learner_bytes + graphs * sizes.recording_bytes
    assert 0.5 < meter.peak_bytes / estimate < 2


@pytest.mark.parametrize("changes", [{"hidden": (300, 300)}, USERS | {"batch_size": 4096}])
def test_an_update_that_is_too_large_to_record_runs_eagerly(monkeypatch, caplog, changes):
    monkeypatch.setattr(learner_module, "MAX_RECORDING_BYTES", 2_000_000)
    learner = trained("td3", 2, resident=0.0, **changes)
    assert "too much memory" in learner.update.method and not caplog.text
    assert same(learner.state(), trained("td3", 2, resident=0.0, graphs=False, **changes).state())


def test_wide_rows_are_surveyed_a_few_at_a_time():
    wide = Leaf(path=(), kind="real", shape=(10_000,))
    learner, _ = make_learner("dqn", leaves=(wide,), resident=0.0, graphs=False)
    assert learner.source.ready(1)
    survey = learner.source.take_survey(learner.generator)
    assert SURVEY_BYTES / 2 < sum(column.nbytes for column in survey.rows.values()) <= SURVEY_BYTES


@pytest.mark.parametrize(
    ("spaces", "sections", "setting"),
    [
        ({}, {"algo": {"hidden": "16384,16384"}}, "algo.hidden"),
        ({}, {"algo": {"critic_hidden": "16384,16384"}}, "algo.critic_hidden"),
        ({"actions": 1000}, {"algo": {"atoms": 1001}}, "algo.atoms"),
        ({"actions": 1000}, {"algo": {"name": "rainbow", "batch_size": 65_536}}, "algo.batch_size"),
        ({"actions": 10**9}, {}, "action space"),
        ({"box": 1000}, {"replay": {"capacity": 10**6}}, "replay.capacity"),
        ({"states": 100_000}, {"replay": {"warmup_rows": 5000}}, "replay.capacity"),
        (
            {"states": 100_000},
            {"replay": {"capacity": 1000, "warmup_rows": 9}, "actors": {"envs": 4096}},
            "actors.envs",
        ),
        ({}, {"algo": {"hidden": "1024,1024"}, "actors": {"count": 4096}}, "actors.count"),
    ],
)
def test_what_cannot_fit_is_refused_with_both_figures(tmp_path, machine, spaces, sections, setting):
    with Meter(limit_bytes=1e6), pytest.raises(InputError) as refusal:
        train(tmp_path / "run", spaces, **sections)
    figures = re.search(r"needs about ([\d,.]+) GB.* has 4\.0 GB available", str(refusal.value))
    assert figures and float(figures[1].replace(",", "")) >= 4
    assert setting in str(refusal.value).partition("lower")[2]
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_the_weights_of_a_users_network_count(tmp_path, machine):
    with pytest.raises(InputError, match=r"needs about \d+\.\d GB.* has 4\.0 GB available"):
        train(tmp_path, {}, algo={"policy": f"{__name__}:huge_policy"})


def test_the_driver_and_an_actor_refuse_without_a_learner(machine):
    config = repertory.Config(env="Any-v0", algo={"name": "td3", "hidden": (16_384,) * 6})
    with pytest.raises(InputError, match=r"this run needs .* has 4\.0 GB"):
        memory.require_room_for_embedded_run(plain_parts(config, spec_for("td3")).rollout)
    with pytest.raises(InputError, match=r"an actor needs about 5\.4 GB.* has 4\.0 GB"):
        memory.require_room_for_actor(plain_parts(config, spec_for("td3")).rollout)


def test_a_batch_that_no_shard_can_send_is_refused(tmp_path):
    sections = {"algo": {"hidden": 1, "batch_size": 4096}, "learner": {"resident": False}}
    replay = {"capacity": 100, "warmup_rows": 10}
    with pytest.raises(InputError, match=r"327\.7 MB.* at most 268\.4 MB.*algo\.batch_size"):
        train(tmp_path, {"width": 10_000}, replay=replay, **sections)


def test_categories_beyond_any_row_are_refused():
    with pytest.raises(InputError, match=r"1,000,000,000,000 one-hot columns.* at most 33,554,432"):
        spec_of(spaces.Discrete(np.int64(10**12)), spaces.Discrete(2))


@pytest.mark.parametrize("width", [256, 8192])
def test_a_gpus_graphs_are_counted_at_any_size(width):
    def needed(**learner):
        plan = plain_parts(repertory.Config(env="Unused-v0", learner=learner), spec)
        return memory.total_bytes(memory.learner_needs(plan.learner, sizes, on_gpu=True))

    spec = spec_for("td3")
    sizes = footprint(spec, settings_for("td3", hidden=(width, width)))
    assert needed() - needed(graphs=False) > 2 * sizes.state_bytes + sizes.batch_bytes
    # A tape that would pass its limit is not kept.
    assert (needed(fuse=True) > needed()) == (width == 256)
