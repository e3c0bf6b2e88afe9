import logging

import numpy as np
import pytest

from repertory import Config
from repertory.actors.envs.environments import Environments, read_task
from repertory.actors.settings import EnvSettings
from repertory.protos.support.errors import InputError
from tests.actors.support import collect


def build(env_id, **settings):
    return Environments(EnvSettings(id=env_id, **settings), 1, np.random.default_rng(0))


def test_a_repeated_action_sums_its_rewards_and_stops_at_the_episodes_end():
    envs = build("tests.envs:Counter", action_repeat=2, kwargs={"ending": "terminated"})
    rows, counted = collect(envs, 3, gamma=0.9)
    assert counted == 3
    assert rows["next_obs.vector"][:, 1].tolist() == [2, 4, 5]
    assert rows["reward"].tolist() == [2, 2, 1]
    assert rows["discount"] == pytest.approx([0.9, 0.9, 0])


def test_the_environments_own_discounts_are_multiplied():
    rows, _ = collect(build("tests.envs:discounting", action_repeat=2), 2, gamma=1)
    assert rows["discount"].tolist() == [0.5, 0]


def test_a_step_limit_counts_the_simulators_steps(caplog):
    envs = build("Pendulum-v1", action_repeat=4, max_episode_steps=10)
    envs.reset()
    with caplog.at_level(logging.WARNING):
        ends = [envs.step(np.zeros((1, 1), np.float32)).last[0] for _ in range(3)]
    assert ends == [False, False, True]
    assert not caplog.records


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"id": "Pendulum-v1"}, 200),
        ({"id": "Pendulum-v1", "max_episode_steps": 50, "action_repeat": 4}, 13),
        ({"id": "dm_control/cartpole-swingup", "action_repeat": 8}, 125),
        ({"id": "tests.envs:Counter"}, None),
    ],
)
def test_the_length_of_an_episode_is_read_in_decisions(settings, steps):
    assert read_task(EnvSettings(**settings)).episode_steps == steps


def test_pixels_are_the_picture_made_square():
    envs = build("tests.envs:Spotlight", pixels=16)
    envs.reset()
    (image,) = envs.obs["image0"]
    assert (image.shape, image.dtype) == ((3, 16, 16), np.uint8)
    assert {int(image[0, 8, 0]), int(image[0, 8, -1])} == {0, 255}
    assert not image[1:].any()


def test_pixels_come_in_threes_unless_the_user_says_otherwise():
    env = {"id": "Pendulum-v1", "pixels": 32}
    assert Config(env=env).env.frame_stack == 3
    assert Config(env=env | {"frame_stack": 1}).env.frame_stack == 1


@pytest.mark.parametrize(
    ("env_id", "settings", "message"),
    [
        ("tests.envs:Counter", {"pixels": 16}, "env.pixels needs an environment that draws"),
        ("Taxi-v4", {"action_repeat": 2}, "env.action_repeat cannot go with an action mask"),
        (
            "tests.envs:counter_vector",
            {"action_repeat": 2, "kwargs": {"mode": "NextStep"}},
            "env.action_repeat cannot go with a VectorEnv",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(env_id, settings, message):
    with pytest.raises(InputError, match=message):
        build(env_id, **settings)
