"""Batched simulators, in the shapes in which they come."""

import sys
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pytest

from repertory.actors.envs.environments import Environments, read_task
from repertory.actors.envs.episodes import TaskReport
from repertory.actors.settings import EnvSettings
from repertory.protos.support.errors import InputError
from tests.actors.support import collect, evaluator, make_actor, score
from tests.batched_envs import LIMIT

# Each with whether it keeps a truncated episode's final observation.
SHAPES = [
    ("IsaacLab", {}, False),
    ("IsaacLab", {"can_keep_final": True}, True),
    ("made_isaac_lab", {}, False),
    ("MjLab", {}, False),
    ("MjLab", {"auto_reset": False}, True),
    ("ManiSkill", {}, True),
    ("ManiSkillVector", {}, True),
]


def build(env_id, count=1, seed=0, env=None, **kwargs):
    settings = EnvSettings(id=env_id, kwargs=kwargs, **env or {})
    return Environments(settings, count, np.random.default_rng(seed))


def stand_in(name, **kwargs):
    return build(f"tests.batched_envs:{name}", env={"critic_only": "critic"}, **kwargs)


def require_true_counts(rows, n_step, keeps_final, gamma=0.5):
    obs, after = rows["obs.vector"], rows["next_obs.vector"]
    np.testing.assert_array_equal(obs[:, :2], after[:, :2])
    np.testing.assert_array_equal(rows["obs.critic_vector"][:, 0], obs[:, 2])
    ends = obs[:, 0] % 3 == 0
    last = np.where(ends, np.maximum(4, obs[:, 2] + 1), LIMIT - (not keeps_final))
    reached = np.minimum(obs[:, 2] + n_step, last)
    is_terminal, spans = ends & (reached >= 4), (reached - obs[:, 2]).astype(int)
    assert spans.min() >= 1 and is_terminal.any() and (reached == last)[~ends].any()
    np.testing.assert_array_equal(after[~is_terminal, 2], reached[~is_terminal])
    np.testing.assert_array_equal(rows["discount"], ~is_terminal * gamma**spans)
    paid = [
        sum(gamma**k * (t + 1 + k) for k in range(n)) for t, n in zip(obs[:, 2], spans, strict=True)
    ]
    np.testing.assert_array_equal(rows["reward"], paid)
    is_single = (spans == 1) & ~is_terminal
    np.testing.assert_array_equal(after[is_single, 3], rows["action"][is_single, 0])


def finished_rows(actor, writer):
    actor.flush()
    return {name: np.concatenate([part[name] for part in writer]) for name in writer[0]}


@pytest.mark.parametrize(("name", "kwargs", "keeps_final"), SHAPES)
@pytest.mark.parametrize("n_step", [1, 3])
def test_every_row_is_true_in_each_shape(name, kwargs, keeps_final, n_step):
    envs = stand_in(name, **kwargs)
    actor, writer = make_actor(envs, n_step=n_step, gamma=0.5)
    for step in range(40):
        assert actor.step(0) == 6
        if step % 3 == 0:
            actor.flush()
    require_true_counts(finished_rows(actor, writer), n_step, keeps_final)
    episodes = envs.take_episodes()
    np.testing.assert_array_equal(episodes.success, episodes.copies % 3 == 0)
    assert set(episodes.returns[episodes.copies % 3 != 0]) == {LIMIT * (LIMIT + 1) / 2}


@pytest.mark.parametrize(
    ("env_id", "limit"),
    [("tests.batched_envs:IsaacLab", LIMIT), ("envpool/Pendulum-v1", 9), ("gymnax/Pendulum-v1", 9)],
)
def test_first_episodes_are_staggered_in_training_and_left_out_of_the_scores(env_id, limit):
    options = {"env": {"max_episode_steps": limit}} if "/" in env_id else {"num_envs": 200}
    envs = build(env_id, 200, **options)
    envs.reset()
    steps = [envs.step(np.zeros((200, 1), np.float32)) for _ in range(3 * limit)]
    assert all(0 < step.last.mean() < 0.5 for step in steps)
    episodes = envs.take_episodes()
    assert set(episodes.lengths[episodes.copies % 3 != 0]) == {limit}


def test_evaluation_is_not_staggered():
    result = score(evaluator("tests.batched_envs:MjLab", 6), Idle())
    assert sorted(result.returns) == [10, 10, 28, 28, 28, 28]
    assert result.success_rate == pytest.approx(1 / 3)


class Idle:
    def __init__(self, actions=1):
        self.actions = actions

    def act(self, obs, noise_scale=0):
        return np.zeros((len(obs["vector"]), self.actions), np.float32)


def wrapper_of_gymnax():
    import gymnax
    from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

    env, params = gymnax.make("Pendulum-v1")
    return GymnaxToVectorGymWrapper(env, 32, params.replace(max_steps_in_episode=9))


@pytest.mark.parametrize(
    "env_id", ["envpool/Pendulum-v1", "gymnax/Pendulum-v1", f"{__name__}:wrapper_of_gymnax"]
)
def test_every_row_of_a_real_batch_follows_the_physics_and_a_time_out_is_no_end(env_id):
    envs = build(env_id, 32, env={"max_episode_steps": 9} if "/" in env_id else {})
    rows, counted = collect(envs, 40, gamma=0.5)
    assert len(rows["reward"]) == counted - 32 > 1000 and set(rows["discount"]) == {0.5}
    pendulum = gym.make("Pendulum-v1").unwrapped
    for obs, action, reward, after in zip(
        *(rows[name] for name in ("obs.vector", "action", "reward", "next_obs.vector")), strict=True
    ):
        pendulum.state = np.array([np.arctan2(obs[1], obs[0]), obs[2]])
        expected = pendulum.step(2 * action)
        np.testing.assert_allclose([*after, reward], [*expected[0], expected[1]], atol=1e-3)


def test_myosuite_says_solved_for_a_success():
    assert score(evaluator("envpool/myoFingerReachFixed-v0", 2, envs=2), Idle(5)).success_rate == 0


@pytest.mark.parametrize("env_id", ["envpool/CartPole", "gymnax/CartPole-v1"])
def test_a_named_batch_terminates_and_follows_its_seed(env_id):
    first, again, other = (collect(build(env_id, 8, seed), 60)[0] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first["obs.vector"], again["obs.vector"])
    assert first["obs.vector"][0, 0] != other["obs.vector"][0, 0]
    has_fallen = abs(first["next_obs.vector"][:, 2]) > np.radians(12)
    assert has_fallen.any() and (has_fallen == (first["discount"] == 0)).all()


def test_a_named_batch_is_evaluated_on_the_episodes_that_were_asked_for():
    assert len(score(evaluator("envpool/Pendulum-v1", 7, envs=3), Idle()).returns) == 7


def test_what_a_batch_reports_is_read_with_no_python_for_each_episode():
    def calls(copies):
        actor, _ = make_actor(
            build("envpool/CartPole-v1", copies, env={"info_keys": "elapsed_step"})
        )
        events = []
        sys.setprofile(lambda frame, event, arg: events.append(event))
        try:
            for _ in range(60):
                actor.step(0)
            episodes = actor.envs.take_episodes()
        finally:
            sys.setprofile(None)
        assert TaskReport.of(episodes).info == {"elapsed_step": episodes.lengths.mean()}
        return len(events)

    assert calls(2048) < 1.2 * calls(128)


def test_a_look_at_a_batch_finds_its_copies_its_limit_and_its_privileged_keys():
    task = read_task(EnvSettings(id="tests.batched_envs:MjLab"))
    assert (task.copies, task.episode_steps, task.privileged) == (6, LIMIT, ("critic",))
    assert (task.spec.actions.low, task.spec.actions.high) == ((-1,), (1,))
    task = read_task(EnvSettings(id="envpool/Go1JoystickFlatTerrain"))
    assert (task.copies, task.episode_steps, task.privileged) == (None, 1000, ("privileged_state",))


@pytest.mark.parametrize(
    ("env_id", "kwargs", "message"),
    [
        ("envpool/Acrobat-v1", {}, "Did you mean: `Acrobot-v1`"),
        ("envpool/Acrobot-v1", {"gravity": 1}, "takes no 'gravity'"),
        ("envpool/Acrobot-v1", {"num_envs": 9}, r"set by actors\.envs"),
        ("envpool/Acrobot-v1", {"batch_size": 2}, "batch_size is not supported"),
        ("envpool/TicTacToe-v1", {}, "several players"),
        ("gymnax/Pendulum", {}, "Did you mean: `Pendulum-v1`"),
        ("gymnax/Pendulum-v1", {"gravity": 1}, "gravity.*parameters: dt, g,"),
    ],
)
def test_what_a_suite_cannot_make_is_refused_with_the_cause(env_id, kwargs, message):
    with pytest.raises(InputError, match=message):
        build(env_id, 4, **kwargs)


@pytest.mark.slow
def test_playground_steps_and_restarts_or_names_its_extra():
    if not find_spec("mujoco_playground"):
        with pytest.raises(InputError, match=r"\[playground\]"):
            build("playground/CartpoleBalance")
        return
    envs = build("playground/CartpoleBalance", 4, env={"max_episode_steps": 5})
    rows, _ = collect(envs, 20, gamma=0.5)
    assert set(rows["discount"]) == {0.5} and set(envs.take_episodes().lengths) == {5}
    assert len(np.unique(rows["obs.vector"], axis=0)) == len(rows["reward"])
