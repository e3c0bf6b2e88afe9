"""Environments that leave the API, share state, or are given settings that cannot work."""

import random
import sys
import traceback

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from repertory.actors.envs.copies import Purpose
from repertory.actors.envs.environments import Environments, read_task
from repertory.actors.envs.episodes import TaskReport
from repertory.actors.settings import EnvSettings
from repertory.config.layers import parse_assignments
from repertory.config.loading import load_config
from repertory.protos.support import references
from repertory.protos.support.errors import InputError
from tests import users_envs
from tests.actors.support import collect, custom, users_env

OBS = np.zeros(2, np.float32)
BYTES = spaces.Box(0, 255, (8, 8, 3), np.uint8)


@pytest.mark.parametrize("limit", [None, 50], ids=["bare", "wrapped"])
@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        ({"reset": lambda: (OBS, {})}, "reset must take the keywords seed and options"),
        ({"reset": lambda **_: OBS}, r"reset must return \(obs, info\).* not one ndarray"),
        ({"reset": lambda **_: (0.5, 0.5)}, r"not \(float, float\)"),
        ({"step": lambda _: (OBS, 1, True, {})}, "step must return five values"),
        ({"step": lambda _: None}, "step must return five values"),
        ({"step": lambda _: (OBS, 1, True, False, [1])}, "a dict for info"),
        ({"step": lambda _: (OBS, OBS, True, False, {})}, "one value for the reward"),
        ({"step": lambda _: (OBS, None, True, False, {})}, "one value for the reward, not None"),
        ({"step": lambda _: (None, 1, True, False, {})}, "obs is None, not an array"),
        ({"step": lambda _: ({"a": 1}, 1, True, False, {})}, "not an array of numbers"),
        ({"observation_space": None}, "has no observation_space"),
    ],
)
def test_a_breach_of_the_api_gets_one_line(behaviour, message, limit):
    with pytest.raises(InputError, match=message) as error:
        collect(custom({"max_episode_steps": limit}, **behaviour), 2)
    assert "\n" not in str(error.value)


def test_harmless_liberties_are_taken_as_meant():
    result = [0.5, 0.25], torch.tensor([2.0]), np.array([True]), np.False_, None
    rows, _ = collect(custom(reset=lambda **_: [OBS, None], step=lambda _: result), 1)
    assert [rows[name].tolist() for name in ("next_obs.vector", "reward", "discount")] == [
        [[0.5, 0.25]],
        [2],
        [0],
    ]


def test_the_users_own_unpacking_error_stays_theirs():
    def step(action):
        _, _, _ = OBS

    with pytest.raises(ValueError, match="not enough values") as error:
        collect(custom(step=step), 1)
    assert not isinstance(error.value, InputError)


@pytest.mark.parametrize(
    ("space", "later", "message"),
    [
        (BYTES, np.full(BYTES.shape, 0.25), r"floats such as 0.25.*\(uint8\)"),
        (BYTES, np.full(BYTES.shape, 300), "values such as 300"),
        (spaces.Discrete(3), 1.5, "floats such as 1.5"),
    ],
)
def test_values_that_a_whole_number_would_lose_are_refused_whenever_they_come(
    space, later, message
):
    shown = iter([np.zeros(space.shape)] * 100 + [later])
    envs = custom(observation_space=space, step=lambda _: (next(shown), 0, False, False, {}))
    assert collect(envs, 100)[1] == 100
    with pytest.raises(InputError, match=message):
        collect(envs, 1)


def test_a_value_outside_its_bounds_and_an_undeclared_key_are_warned_of_once(caplog):
    space, obs = spaces.Dict(a=spaces.Box(0, 1, (2,))), {"a": OBS + 7, "b": 1}
    collect(custom(observation_space=space, step=lambda _: (obs, 0, False, False, {})), 5)
    assert sorted(caplog.messages) == [
        "obs['a'] leaves the bounds of its space, 0 to 1",
        "obs['b'] is not in the observation space, so nothing sees it",
    ]


@pytest.mark.parametrize("final_key", ["final_obs", "final_observation"])
def test_a_simulator_of_tensors_gets_tensors_and_its_final_observations_are_used(final_key):
    envs = users_env("TensorBatch", final_key=final_key, truncates=True)
    rows, _ = collect(envs, 4)
    np.testing.assert_array_equal(rows["next_obs.vector"], rows["obs.vector"] + 1)
    np.testing.assert_array_equal(rows["reward"], rows["action"][:, 0].clip(0, 1))
    assert TaskReport.of(envs.take_episodes()).success_rate == pytest.approx(1 / 3)


def test_a_final_observation_is_needed_only_where_it_would_be_bootstrapped_from():
    rows, _ = collect(users_env("TensorBatch"), 4)
    np.testing.assert_array_equal(rows["discount"] == 0, rows["obs.vector"][:, 0] == 1)
    rows, counted = collect(users_env("TensorBatch", truncates=True), 4)
    assert counted == 12
    assert (rows["obs.vector"].tolist(), rows["next_obs.vector"].tolist()) == ([[0]] * 6, [[1]] * 6)


def test_an_undeclared_autoreset_mode_is_refused_except_under_format_1():
    with pytest.raises(InputError, match=r'metadata\["autoreset_mode"\]'):
        users_env("TensorBatch", declared=False)
    assert users_env("TensorBatch", declared=False, env={"autoreset_mode": "next_step"}).size == 3


def test_one_object_cannot_be_two_live_copies():
    with pytest.raises(InputError, match="each call must build a new environment"):
        users_env("the_only_one", count=2)
    only = users_env("the_only_one", count=8, env={"one_per_process": True})
    with pytest.raises(InputError, match="same object twice"):
        users_env("the_only_one")
    only.close()
    users_env("the_only_one").close()


def test_one_per_process_sets_the_counts_and_refuses_what_needs_a_second_copy():
    config = load_config(env={"id": "A", "one_per_process": True})
    assert (config.actors.envs, config.eval.envs) == (1, 1)
    for change, name in (
        ({"run": {"inline": True}}, "--inline"),
        ({"eval": {"envs": 2}}, "eval.envs"),
    ):
        with pytest.raises(InputError, match=f"one_per_process cannot go with {name}"):
            config.replace(**change)


def test_copies_with_different_spaces_are_refused():
    with pytest.raises(
        InputError, match="its first copy: action is 1 continuous action from -2 to 2"
    ):
        users_env("wider_by_index", count=2)


def test_each_copy_gets_its_own_kwargs_and_dotted_keys_nest(monkeypatch):
    monkeypatch.setattr(users_envs, "SEEN", [])
    base = {"env": {"id": "tests.users_envs:noting", "kwargs": {"config": {"wage": 1, "tax": 2}}}}
    settings = load_config(base, **parse_assignments(["env.kwargs.config.wage=7"])).env
    Environments(settings, 2, np.random.default_rng(0), Purpose(first_copy_index=5))
    assert users_envs.SEEN == [(5, 7), (6, 7)]
    assert settings.kwargs == {"config": {"wage": 7, "tax": 2}}
    with pytest.raises(
        InputError, match=r"cannot set config\.wage\.x, since wage is not a mapping"
    ):
        load_config(base, **parse_assignments(["env.kwargs.config.wage.x=7"]))


def test_a_longer_limit_takes_the_place_of_a_factorys_registered_one(caplog):
    envs = users_env("noting", env={"max_episode_steps": 230})
    collect(envs, 230)
    assert envs.take_episodes().lengths.tolist() == [230] and not caplog.text
    collect(custom({"max_episode_steps": 9}, step=lambda _: (OBS, 0, False, True, {})), 1)
    assert "truncated an episode after 1 steps" in caplog.text


def test_global_generators_follow_the_seed_and_differ_by_worker():
    first, again, other = (collect(users_env("Dice", seed=seed), 3)[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first["obs.vector"], again["obs.vector"])
    assert (first["obs.vector"] != other["obs.vector"]).all()


@pytest.mark.parametrize(
    ("wrapper", "messages"),
    [
        ("NormalizeObservation", ["algo.normalize_obs does the same job"]),
        ("NormalizeReward", ["algo.scale_rewards does the same job", "use the wrapped rewards"]),
        ("RecordEpisodeStatistics", []),
    ],
)
def test_wrappers_with_statistics_or_other_rewards_are_warned_of(wrapper, messages, caplog):
    users_env("Dice", count=2, env={"wrappers": f"gymnasium.wrappers:{wrapper}"})
    assert all(part in line for part, line in zip(messages, caplog.messages, strict=True))


def test_what_the_task_reports_is_read_from_the_last_step(caplog):
    keys = "stats.miss,name,absent"
    envs = users_env("Privileged", env={"ignore": "note", "info_keys": keys})
    rows, _ = collect(envs, 40)
    misses = abs(rows["action"][:, 0] - rows["obs.vector"][:, 0])
    report = TaskReport.of(envs.take_episodes())
    assert report == (np.mean(misses < 0.3), {"stats.miss": pytest.approx(misses.mean())})
    assert ["'absent'" in line for line in caplog.messages] == [True]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """As the command's current directory."""
    monkeypatch.setattr(references, "first_folders", [str(tmp_path)])
    yield tmp_path
    for name in "colorsys", "mine":
        sys.modules.pop(name, None)


def build(env_id):
    return Environments(EnvSettings(id=env_id), 1, np.random.default_rng(0))


def test_a_module_in_the_current_directory_comes_before_an_installed_one(folder):
    sys.modules.pop("colorsys", None)
    (folder / "colorsys.py").write_text("from tests.users_envs import Dice")
    assert build("colorsys:Dice").size == 1 and str(folder) not in sys.path
    (folder / f"{random.__name__}.py").write_text("from tests.users_envs import Dice")
    with pytest.raises(InputError, match=r"already loaded from .*Rename your file"):
        build("random:Dice")


def test_an_error_in_the_users_module_shows_their_line(folder):
    (folder / "mine.py").write_text("size = 3\nlevel = int('three')\n")
    with pytest.raises(InputError, match=r"(?s)mine.py\", line 2.*int\('three'\)") as error:
        build("mine:make")
    assert "references.py" not in str(error.value)


def test_a_type_error_inside_a_registered_env_is_not_blamed_on_its_kwargs(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Mine-v0", lambda: len(1, 2))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(TypeError, match="exactly one argument"):
        build(spec.id)


@pytest.mark.parametrize("mistake", [{"typo": 1}, {"size": None}])
def test_a_constructors_error_does_not_repeat_the_kwargs(monkeypatch, mistake):
    spec = gym.envs.registration.EnvSpec("Keyed-v0", lambda key, size=1: size + 1)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    settings = EnvSettings(id=spec.id, kwargs={"key": "sesame"} | mistake)
    with pytest.raises((InputError, TypeError), match=r"typo|NoneType") as raised:
        read_task(settings)
    assert "sesame" not in "".join(traceback.format_exception(raised.value))


def test_a_hint_is_given_only_if_it_is_near():
    with pytest.raises(InputError, match=r"registered\. If .* write module:parking-v0$"):
        build("parking-v0")
    with pytest.raises(InputError, match=r"Did you mean: `CartPole`"):
        build("cartpole-v1")
    with pytest.raises(InputError, match=r"unknown setting pacing\.zzz\. pacing has: samples"):
        load_config(env="A", pacing={"zzz": 1})
