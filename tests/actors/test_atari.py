"""Atari games by name."""

import numpy as np
import pytest

from repertory.actors.envs.environments import Environments, read_task
from repertory.actors.envs.factory import make_env
from repertory.config.loading import load_request
from repertory.config.resolver import resolve_setup
from repertory.protos.support.errors import InputError


def settings_for(env):
    return resolve_setup(load_request(None, env=env)).env


def play(settings, steps, choose, copies=2):
    envs, rng = Environments(settings, copies, np.random.default_rng(0)), np.random.default_rng(0)
    envs.reset()
    return envs, [envs.step(choose(rng, envs)) for _ in range(steps)]


def at_random(rng, envs):
    return rng.integers(envs.spec.actions.size, size=envs.size)


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "ale_py:PongNoFrameskip-v4"])
def test_a_game_alone_is_four_grey_frames(env_id):
    task = read_task(settings_for(env_id))
    assert task.spec.shapes == {"image0": (4, 84, 84)}
    assert (task.episode_steps, task.copies) == (27_000, None)


@pytest.mark.parametrize(
    "own",
    [
        {"wrappers": ["gymnasium.wrappers:GrayscaleObservation"]},
        {"kwargs": {"obs_type": "ram"}},
        {"kwargs": {"frameskip": [2, 5]}},
        {"atari": False},
    ],
)
def test_the_users_own_way_wins(own):
    settings = settings_for({"id": "ALE/Pong-v5", **own})
    assert (settings.atari, settings.frame_stack) == (False, 1)


@pytest.mark.parametrize("kwargs", [{}, {"difficulty": 0}])
def test_returns_are_the_games_score_and_the_learner_gets_signs_and_lives(kwargs):
    settings = settings_for({"id": "ALE/SpaceInvaders-v5", "kwargs": kwargs})
    envs, steps = play(settings, 1200, at_random)
    episodes = envs.take_episodes()
    first = next(t for t, step in enumerate(steps) if step.last[0])
    rewards, continuations = np.array(
        [(s.reward[0], s.continuation[0]) for s in steps[: first + 1]]
    ).T
    assert set(rewards) == {0, 1} and np.count_nonzero(continuations == 0) in (3, 4)
    # No invader is worth less than 5.
    assert episodes.returns[list(episodes.copies).index(0)] >= 5 * rewards.sum() > 0


@pytest.mark.parametrize("kwargs", [{}, {"difficulty": 0}, {"repeat_action_probability": 0.6}])
def test_a_policy_that_never_serves_still_ends_its_game(kwargs):
    settings = settings_for({"id": "ALE/Breakout-v5", "kwargs": kwargs})
    envs, _ = play(settings, 600, lambda rng, envs: np.zeros(envs.size, np.int64))
    assert envs.finished_episodes >= 4


@pytest.mark.parametrize(
    ("kwargs", "is_sticky"), [({}, True), ({"repeat_action_probability": 0}, False)]
)
def test_actions_stick_as_the_id_or_the_user_says(kwargs, is_sticky):
    env = make_env(settings_for({"id": "ALE/Breakout-v5", "kwargs": kwargs}), 8)
    env.reset(seed=0)
    for action in [0, *[2, 3] * 4, 3]:
        frames, *_ = env.step(np.full(8, action))
    paddles = {frame[76].tobytes() for frame in frames}
    assert (len(paddles) > 1) == is_sticky


def test_the_batched_emulator_and_the_single_ones_show_the_same_screen():
    def screen(**kwargs):
        env = make_env(settings_for({"id": "ALE/Breakout-v5", "kwargs": kwargs}), 1)
        return env.reset(seed=0)[0].astype(int)

    assert np.abs(screen() - screen(difficulty=0)).max() <= 2


def test_an_episode_can_be_limited():
    settings = settings_for({"id": "ALE/Pong-v5", "max_episode_steps": 7})
    _, steps = play(settings, 14, at_random)
    assert [t for t, step in enumerate(steps) if step.last[0]] == [6, 13]
    assert all(step.continuation.all() for step in steps)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"id": "CartPole-v1", "atari": True}, "needs an id such as"),
        ({"id": "ALE/Pong-v5", "kwargs": {"sticky": 0}}, "unexpected keyword argument 'sticky'"),
        ({"id": "ALE/Pong-v5", "atari": True, "kwargs": {"obs_type": "ram"}}, "needs the screen"),
    ],
)
def test_what_cannot_be_preprocessed_is_refused_with_the_cause(env, message):
    with pytest.raises(InputError, match=message):
        read_task(settings_for(env))
