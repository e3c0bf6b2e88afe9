"""Python's values reach an environment or a wrapper as they were given, also after a resume."""

import collections
import dataclasses
import enum
import os
import pickle
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import repertory
from repertory import Config, InputError, load_config
from repertory.actors.envs.environments import read_task
from repertory.actors.envs.factory import context_names
from repertory.cli import main
from repertory.config import yaml_text
from repertory.config.layers import parse_assignments
from repertory.config.mistakes import PEERS_NAMES, all_keys
from repertory.protos.support import arguments
from tests.plans import to_yaml
from tests.system.support import train_inline

STORED = Path(__file__).parents[1] / "compatibility/fc04362/sac"


class Side(enum.Enum):
    LEFT = 1


class Point(NamedTuple):
    x: float
    y: tuple


@dataclasses.dataclass
class Plant:
    gains: np.ndarray
    side: Side


class Opaque:
    def __init__(self, number):
        self.number = number


class Options(dict):
    pass


VALUES = [
    collections.OrderedDict(b=(1,), a=2),
    collections.defaultdict(list, a=[1]),
    Options(a=1),
    (84, (1, [2.5])),
    {0: "a", (1, 2): None},
    {"b", "a"},
    range(2, 9, 3),
    b"\x00\xff",
    -np.inf,
    Path("a/b"),
    np.float32(0.1),
    np.dtype("uint8"),
    np.float32,
    np.arange(6, dtype=np.int16).reshape(2, 3),
    np.float32([0.1, np.nan]),
    np.zeros((0, 3)),
    np.random.default_rng(0).random(8760),
    Point(1.0, (2,)),
    Plant(np.ones(2), Side.LEFT),
    spaces.Dict(a=spaces.Box(-1, np.inf, (2,)), b=spaces.Discrete(3, start=1)),
    np.tanh,
    [0.5] * 30_000,
]


def through_a_file(value, tmp_path):
    (file := tmp_path / "c.yaml").write_text(
        to_yaml(Config(env={"id": "A", "kwargs": {"x": value}}))
    )
    return arguments.decode(load_config(file).env.kwargs, "")["x"]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_from_a_config_file_as_it_was(value, tmp_path):
    back = through_a_file(value, tmp_path)
    assert "__main__" not in (tmp_path / "c.yaml").read_text()
    assert type(back) is type(value)
    if isinstance(value, np.ndarray | Plant):
        assert pickle.dumps(back) == pickle.dumps(value)
    else:
        assert back == value


def test_other_objects_go_by_value_and_are_told_apart(tmp_path):
    one, two = through_a_file([Opaque(1), Opaque(2)], tmp_path)
    assert (one.number, two.number) == (1, 2)
    with pytest.raises(InputError, match=r"env\.kwargs: Opaque_0 was defined in a script"):
        arguments.decode({"$code": "__main__:Opaque_0"}, "env.kwargs")


@pytest.mark.parametrize("value", [{"$npy": "abc"}, {"$call": "numpy:load", "args": ["absent"]}])
def test_a_value_that_cannot_be_built_is_named(value):
    with pytest.raises(InputError, match=r"^env\.kwargs: "):
        arguments.decode(value, "env.kwargs")


def test_without_an_annotation_a_list_follows_the_parameters_default():
    def make(size=(4, 4), cells=None, gains=np.ones(1)): ...  # noqa: B008

    given = arguments.for_call(make, {"size": [5, 5], "cells": [1], "gains": [2.0]}, "")
    assert list(map(type, given.values())) == [tuple, list, np.ndarray]


def test_a_mapping_that_is_filled_again_changes_no_earlier_config():
    config = Config(env={"id": "A", "kwargs": (kwargs := {"g": 1})})
    kwargs["g"] = 2
    assert load_config(config).env.kwargs == {"g": 1}


def test_a_simulator_for_pixels_is_not_imported_before_it_can_draw(tmp_path, monkeypatch):
    (tmp_path / "draws.py").write_text(
        "import os\nos.environ['SDL_VIDEODRIVER']\nmake = lambda a: 0"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    assert context_names(Config(env={"id": "draws:make", "pixels": 16}).env) == {"a"}


def strict(prices, shape):
    assert (type(prices), prices.shape, shape) == (np.ndarray, (8760,), (2, 3))
    prices[:] = 0  # Each copy has its own.
    return gym.make("Pendulum-v1")


def test_an_array_and_a_tuple_train_resume_evaluate_and_plot(tmp_path):
    env = {"id": strict, "kwargs": {"prices": np.linspace(0, 1, 8760), "shape": (2, 3)}}
    train_inline(tmp_path, env=env, run={"env_steps": 256}, learner={"graphs": False})
    resume = {"dir": tmp_path, "resume": True, "env_steps": 512}
    assert repertory.train(run=resume, quiet=True).env_steps == 512
    assert repertory.evaluate(repertory.load_policy(tmp_path), episodes=1).mean_return < 0
    assert repertory.plot(tmp_path).axes
    assert not list(tmp_path.glob("best-*"))


@pytest.mark.parametrize(
    ("wrapper", "width"),
    [
        ("{id: 'gymnasium.wrappers:ReshapeObservation', kwargs: {shape: [3, 1]}}", 3),
        ("{id: 'gymnasium.wrappers:RescaleAction', kwargs: {min_action: [0], max_action: [1]}}", 3),
        ("{id: 'gymnasium.wrappers:FrameStackObservation', kwargs: {stack_size: 2}}", 6),
        ("{id: 'gymnasium.wrappers:DtypeObservation', kwargs: {dtype: float64}}", 3),
        ("{id: 'gymnasium.wrappers:TransformReward', kwargs: {func: 'numpy:sign'}}", 3),
        (
            "{id: 'gymnasium.wrappers:TransformObservation', kwargs: {func: 'numpy:diff', "
            "observation_space: {$call: 'gymnasium.spaces:Box', args: [-9, 9, [2]]}}}",
            2,
        ),
    ],
    ids=lambda value: str(value)[25:45],
)
def test_gymnasiums_wrappers_work_from_yaml(wrapper, width):
    config = load_config(yaml_text.parse(f"env: {{id: Pendulum-v1, wrappers: [{wrapper}]}}", ""))
    assert read_task(config.env).spec.shapes == {"vector": (width,)}


def test_a_wrapper_that_refuses_its_arguments_is_named():
    wrapper = {"id": gym.wrappers.ReshapeObservation, "kwargs": {"shape": (5,)}}
    with pytest.raises(InputError, match=r"env\.wrappers: .*ReshapeObservation raised"):
        read_task(Config(env={"id": "Pendulum-v1", "wrappers": [wrapper]}).env)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([0] * 1_000_001, "more than 1,000,000 values"),
        (np.zeros(3_000_000), "larger than a config may be"),
        ({"$tuple": 3}, r"\$tuple takes a list"),
        ({"$call": "numpy:ones", "arg": [3]}, r"arg cannot stand beside \$call"),
    ],
    ids=["list", "array", "tag", "stray key"],
)
def test_what_a_run_could_not_read_again_is_refused_before_it_starts(tmp_path, value, cause):
    with pytest.raises(InputError, match=cause):
        train_inline(tmp_path / "run", env={"kwargs": {"x": value}})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("assignment", "ours"),
    [
        ("algo.buffer_size=1", "replay.capacity"),
        ("algo.bufer_size=1", "replay.capacity"),
        ("replay.learning_starts=1", "replay.warmup_rows"),
        ("algo.alpha=0.2", "algo.temperature"),
        ("algo.train_freq=4", r"pacing.samples_per_insert \(batch_size ×"),
        ("total_timesteps=9", "run.env_steps"),
        ("training.num_env_runners=2", "actors.count"),
    ],
)
def test_another_librarys_name_leads_to_ours(assignment, ours):
    with pytest.raises(InputError, match=f"Did you mean {ours}"):
        load_config(env="A", **parse_assignments([assignment]))


def test_those_names_lead_to_settings_that_exist():
    assert set(PEERS_NAMES.values()) <= set(all_keys())


def test_a_flag_of_another_library_leads_to_the_setting(capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["config", "--env", "A", "--buffer-size=9"])
    assert "no --buffer-size. Use --set replay.capacity=VALUE" in capsys.readouterr().err


def ranged(span=(0, 1)):
    assert span == (20, 22)
    return gym.make("Pendulum-v1")


@pytest.mark.parametrize("typed", ["(20,22)", "20,22", "[20,22]"])
def test_a_tuple_is_read_however_it_is_typed(typed):
    changes = parse_assignments([f"env.kwargs.span={typed}"])
    assert read_task(load_config({"env": ranged}, **changes).env).episode_steps == 200


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        (
            lambda: load_config({"A-v0": {"n_timesteps": 1, "buffer_size": 2}}),
            "replay.capacity for",
        ),
        (lambda: load_config(run={"resume": True}), "--resume needs --run-dir"),
        (lambda: load_config(env="A", callback=print), "on_evaluation"),
        (lambda: load_config(Opaque(1)), "as env="),
        (lambda: repertory.evaluate("runs/a"), "load_policy"),
        (lambda: repertory.load_policy(STORED).predict, r"Use act\(obs\)"),
    ],
)
def test_a_slip_of_someone_who_knows_another_library_gets_a_hint(slip, hint):
    with pytest.raises((InputError, AttributeError), match=hint):
        slip()
