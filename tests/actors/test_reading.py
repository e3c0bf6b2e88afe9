"""How observations are read, and how two sets of spaces are compared."""

import enum

import numpy as np
import pytest
from gymnasium import spaces

from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError
from repertory.protos.wording import describe_reading, require_same_spaces
from tests.actors.support import collect, spec_of, users_env
from tests.users_envs import ACTIONS, UNIT, Privileged


def board(*shape, high=1):
    return spaces.Box(0, high, shape)


@pytest.mark.parametrize(
    ("space", "settings", "shapes"),
    [
        (board(17, 9, 9), {}, {"image0": (17, 9, 9)}),
        (board(9, 9, 17), {}, {"image0": (17, 9, 9)}),
        (board(3, 30, 40), {}, {"image0": (3, 30, 40)}),
        (board(30, 40, 3), {}, {"image0": (3, 30, 40)}),
        (board(12, 6, 7), {"read_as": "channels_first"}, {"image0": (12, 6, 7)}),
        (board(30, 20), {"read_as": "vector"}, {"vector": (600,)}),
        (spaces.Box(-np.inf, np.inf, (4, 5)), {"read_as": "channels_last"}, {"image0": (1, 4, 5)}),
        (
            spaces.Dict(a=board(20, 20), b=board(20, 20)),
            {"read_as": {"b": "vector"}},
            {"vector": (400,), "image0": (1, 20, 20)},
        ),
    ],
)
def test_an_array_is_read_by_its_shape_or_as_the_setting_says(space, settings, shapes):
    assert spec_of(space, UNIT, **settings).shapes == shapes


def test_an_image_that_stored_networks_read_another_way_is_read_as_they_do():
    today = spec_of(board(17, 9, 9), UNIT)
    leaf = today.leaves[0].model_copy(update={"channels_last": True, "is_fitted": False})
    stored = today.model_copy(update={"leaves": (leaf,)})
    assert today.read_like(stored).shapes == {"image0": (9, 17, 9)}
    assert stored.read_like(today) == stored != today == today.read_like(today)


def test_critic_only_keys_get_parts_of_their_own_and_ignored_ones_none():
    envs = users_env("Privileged", env={"critic_only": "sim", "ignore": "note"})
    assert envs.spec.shapes == {"vector": (1,)}
    assert envs.spec.critic_shapes == {"vector": (2,), "critic_image0": (1, 6, 6)}
    rows, _ = collect(envs, 20)
    miss = abs(rows["action"] - rows["obs.vector"])
    np.testing.assert_allclose(
        rows["reward"], 100 * (rows["obs.critic_vector"] - miss)[:, 0], atol=1e-3
    )


class Colour(enum.Enum):
    RED = 1


OldBox = type("Box", (), {"__module__": "gym.spaces.box"})


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (Privileged.observation_space, {}, r"obs\['note'\].* Text .*env\.ignore=note"),
        (Privileged.observation_space, {"ignore": "notes"}, "no key 'notes'. It has: .*sim.bonus"),
        (UNIT, {"critic_only": "sim"}, "no key 'sim'. It is not a Dict"),
        (spaces.Dict(a=UNIT), {"critic_only": "a"}, "nothing to learn from for the policy"),
        (spaces.Dict(a=UNIT, b=UNIT), {"critic_only": "a", "ignore": "a"}, "in both"),
        (UNIT, {"read_as": "vector"}, "env.read_as has no effect"),
        (spaces.Dict(a=UNIT), {"read_as": {"a": "vector"}}, "not an array of two or more axes"),
        (board(9, 9, 2), {"read_as": "channels_first"}, "is not an image"),
        (spaces.Dict({Colour.RED: UNIT}), {}, "has the key <Colour.RED"),
        (OldBox(), {}, "from the old package `gym`. Use `gymnasium.spaces`"),
    ],
)
def test_what_cannot_be_read_is_named(space, settings, message):
    with pytest.raises(InputError, match=message):
        spec_of(space, UNIT, **settings)


def test_tuples_as_keys_survive_storage():
    spec = spec_of(spaces.Dict({(0, 1): UNIT}), spaces.Dict({(2, "a"): UNIT}))
    assert EnvSpec(**spec.model_dump(mode="json")) == spec
    assert spec.leaves[0].path == ((0, 1),)


def test_the_start_says_how_each_part_is_read():
    spec = spec_of(
        Privileged.observation_space, ACTIONS["mixed"], critic_only="sim.view", ignore="note"
    )
    assert set(describe_reading(spec, ["note"])) == {
        "obs['cue']: 1 number",
        "obs['sim']['bonus']: 1 number",
        "obs['sim']['view']: a 6×6 image with 1 channel last, uint8 up to 255, scaled by the "
        "values seen, for critics only",
        "ignored: note",
        "action['tool']: 1 discrete action from 1 to 3",
        "action['how'][0]: 2 continuous actions from 2 to 4, float32",
        "action['how'][1]: 2 discrete actions from 0 to [1, 3]",
        "action['nothing']: empty",
    }
    many = spec_of(spaces.Dict({f"key{i}": UNIT for i in range(500)}), UNIT)
    assert len(describe_reading(many)) == 7


def sensors(*names, high=1):
    return spaces.Dict([(name, spaces.Box(0, high, (1,))) for name in names])


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (sensors("a", "c"), UNIT, r"obs\['c'\], not .*obs\['b'\]"),
        (sensors("b", "a"), UNIT, r"has obs\['b'\], obs\['a'\], not obs\['a'\], obs\['b'\]"),
        (sensors("a", "b"), spaces.Box(-5, 5, (1,)), "from -5 to 5, float32, not .* -1 to 1"),
    ],
)
def test_other_keys_and_other_action_bounds_are_refused_by_name(observations, actions, message):
    with pytest.raises(InputError, match=message):
        require_same_spaces(spec_of(observations, actions), spec_of(sensors("a", "b"), UNIT), "it")


def test_one_bound_among_many_is_a_difference():
    high = np.ones(50, np.float32)
    first = spec_of(UNIT, spaces.Box(-1, high + np.arange(50, dtype="f")))
    second = spec_of(UNIT, spaces.Box(-1, high + np.arange(50, dtype="f").clip(max=48)))
    with pytest.raises(InputError, match="action is 50 continuous actions"):
        require_same_spaces(first, second, "it")


def test_other_observation_bounds_are_warned_of(caplog):
    require_same_spaces(spec_of(sensors("a", high=9), UNIT), spec_of(sensors("a"), UNIT), "it")
    assert "obs['a'] has the bounds 0 to 9, not 0 to 1" in caplog.text
