"""Relabelled rows, and when goals may be relabelled."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repertory import InputError
from repertory.actors.actor import Actor
from repertory.actors.adders import hindsight
from repertory.actors.adders.hindsight import HindsightAdder
from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.envs.environments import Environments
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.settings import EnvSettings, ExplorationSettings
from repertory.protos.data import concatenate, count_rows
from repertory.protos.support.settings import ReturnSettings
from tests.actors.support import ListWriter
from tests.plans import plan_for

GAMMA = 0.5


def goal_env(name, **env):
    return {"id": f"tests.goal_envs:{name}"} | env


def collect(env, steps=40, goals=4, seed=0, n_step=1, copies=3):
    """The rows, how many env steps made them, and the spec."""
    rng = np.random.default_rng(seed)
    envs = Environments(EnvSettings(**env), copies, rng)
    real = NStepAdder(ReturnSettings(gamma=GAMMA, n_step=n_step), envs.size)
    explorer = Explorer(ExplorationSettings(), envs.spec.actions, envs.size, rng)
    writer = ListWriter()
    actor = Actor(envs, explorer, HindsightAdder(real, envs, goals, GAMMA, rng), writer)
    counted = 0
    for _ in range(steps):
        counted += actor.step(0)
        if rng.random() < 0.3:
            actor.flush()
    actor.flush(drain=True)
    assert actor.rows == sum(map(count_rows, writer))
    return concatenate(writer), counted, envs.spec


def read(rows, spec, role, *path):
    """[N, frames, ...] of one leaf."""
    name, columns = spec.place_of(next(leaf for leaf in spec.leaves if leaf.path == path))
    values = rows[f"{role}.{name}"]
    return values.reshape(len(values), spec.frame_stack, -1, *values.shape[2:])[:, :, columns]


def relabelled(rows, spec):
    is_new = read(rows, spec, "obs", "desired_goal")[:, -1, 0] >= 0
    return {name: column[is_new] for name, column in rows.items()}


TRACKS = [
    goal_env("EndingTrack"),
    *(goal_env("tracks", kwargs={"mode": mode}) for mode in ("NextStep", "SameStep", "Disabled")),
]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(TRACKS),
    st.integers(0, 1000),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(1, 3),
    st.sampled_from([(), ("desired_goal",), ("observation",)]),
)
def test_a_relabelled_row_stays_within_its_episode(env, seed, goals, n_step, frames, critic_only):
    env = env | {"frame_stack": frames, "critic_only": critic_only}
    rows, counted, spec = collect(env, 25, goals, seed, n_step)
    assert count_rows(rows) == (1 + goals) * counted
    rows = relabelled(rows, spec)
    assert count_rows(rows) == goals * counted
    before, after = (read(rows, spec, role, "observation")[:, -1] for role in ("obs", "next_obs"))
    aims = np.hstack([read(rows, spec, role, "desired_goal") for role in ("obs", "next_obs")])
    aim = aims[:, 0]
    assert (aims == aim[:, None]).all()
    np.testing.assert_array_equal(after - before, [[0, 1]] * len(aim))
    np.testing.assert_array_equal(aim[:, 0], after[:, 0])
    assert (aim[:, 1] >= after[:, 1]).all()
    is_reached = aim[:, 1] == after[:, 1]
    np.testing.assert_array_equal(rows["reward"], is_reached - after[:, 1] / 8)
    np.testing.assert_array_equal(rows["discount"], GAMMA * ~is_reached)


def test_every_later_goal_is_as_likely():
    rows, _, spec = collect(goal_env("Track", kwargs={"longest": 10**6}), 4, 64, copies=20)
    rows = relabelled(rows, spec)
    is_first = read(rows, spec, "obs", "observation")[:, 0, 1] == 0
    steps = read(rows, spec, "obs", "desired_goal")[is_first, 0, 1].astype(int)
    np.testing.assert_allclose(np.bincount(steps) / len(steps), [0, *[0.25] * 4], atol=0.04)


@pytest.mark.parametrize("name", ["Track", "BatchTrack", "AbstractTrack"])
def test_without_compute_terminated_only_the_reward_changes(name):
    rows, _, spec = collect(goal_env(name))
    rows = relabelled(rows, spec)
    after, aim = (
        read(rows, spec, "next_obs", key)[:, 0] for key in ("observation", "desired_goal")
    )
    np.testing.assert_array_equal(rows["reward"], (aim == after).all(1) - after[:, 1] / 8)
    assert (rows["discount"] == GAMMA).all()


@pytest.mark.parametrize("ends", [True, False])
def test_real_successes_tell_whether_a_relabelled_one_is_terminal(ends):
    rows, *_ = collect(goal_env("QuietBits", kwargs={"ends": ends}), 200)
    later = {name: column[len(column) // 4 :] for name, column in rows.items()}
    assert set(later["discount"][later["reward"] == 0]) == {0 if ends else GAMMA}
    assert set(rows["discount"][rows["reward"] == -1]) == {GAMMA}


def test_a_crash_and_its_penalty_hold_for_any_goal(caplog):
    rows, _, spec = collect(goal_env("EndingTrack", kwargs={"crash_at": 3}))
    rows = relabelled(rows, spec)
    has_crashed = read(rows, spec, "next_obs", "observation")[:, 0, 1] == 3
    assert set(rows["reward"][has_crashed]) == {1 - 3 / 8 - 5}
    assert set(rows["discount"][has_crashed]) == {0}
    assert "was -5.375 where compute_reward gives -0.375" in caplog.text


def test_a_faulty_episode_lends_no_goals():
    rows, _, spec = collect(goal_env("Track", kwargs={"nan_at": 5}), 60, copies=1)
    real = read(rows, spec, "next_obs", "observation")[:, 0]
    lent = read(relabelled(rows, spec), spec, "obs", "desired_goal")[:, 0]
    assert np.isfinite(rows["reward"]).all()
    assert set(lent[:, 0]) < set(real[:, 0])


def test_an_endless_episode_is_relabelled_in_pieces(monkeypatch):
    monkeypatch.setattr(hindsight, "MAX_WAITING_STEPS", 10)
    rows, _, spec = collect(goal_env("Track", kwargs={"longest": 10**9}), 35)
    rows = relabelled(rows, spec)
    step, aim = (read(rows, spec, "obs", key)[:, 0, 1] for key in ("observation", "desired_goal"))
    assert (aim - step).max() == 10


def test_goals_may_be_nested_pictures_and_categories():
    rows, counted, spec = collect(goal_env("Lamps", frame_stack=2))
    lamp = read(rows, spec, "next_obs", "desired_goal", "lamp").argmax(2) + 1
    view = read(rows, spec, "next_obs", "desired_goal", "view")
    assert (view == lamp[:, :, None, None, None]).all()
    assert (lamp[:, 0] < 5).sum() == 4 * counted
    np.testing.assert_array_equal(rows["reward"], lamp[:, 0] == rows["action"] + 1)


def fitted(env, **sections):
    return plan_for(env=env, **sections)


def wrapped(wrapper, **kwargs):
    module = (
        "gymnasium.wrappers" if wrapper.endswith(("Observation", "Action")) else "tests.goal_envs"
    )
    return goal_env("Track", wrappers=[{"id": f"{module}:{wrapper}", "kwargs": kwargs}])


@pytest.mark.parametrize(
    "env",
    [
        goal_env("Track", max_episode_steps=4),
        goal_env("Track", ignore="achieved_goal"),
        goal_env("tracks", kwargs={"mode": "SameStep"}),
        wrapped("ClipAction") | {"action_bounds": (-1, 1)},
        wrapped("Rescaled", key="observation"),
        wrapped("DoubledThroughout"),
    ],
)
def test_it_is_on_by_itself_for_a_goal_environment(env):
    config = fitted(env)
    assert (config.replay.hindsight, config.algo.n_step, config.rows_per_env_step) == (4, 1, 5)
    assert fitted(env, replay={"hindsight": 0}).algo.n_step > 1


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (wrapped("Doubled"), "Doubled changes the rewards"),
        (wrapped("Rescaled", key="desired_goal"), "Rescaled changes the desired_goal"),
        (wrapped("Rescaled", key="achieved_goal"), "Rescaled changes the achieved_goal"),
        (wrapped("FlattenObservation"), "FlattenObservation hides the goals"),
        (goal_env("Track", action_repeat=2), "ActionRepeat changes the rewards"),
        (goal_env("Track", ignore="desired_goal"), "env.ignore hides desired_goal"),
        (goal_env("DeafTrack"), "compute_reward ignores the goals that it is given"),
        (goal_env("SilentTrack"), "the environment has no compute_reward"),
    ],
)
def test_what_stands_in_its_way_is_named(env, cause):
    plan = fitted(env)
    assert plan.replay.hindsight == 0
    assert f"Hindsight replay is off: {cause}" in plan.warnings[0]
    with pytest.raises(InputError, match=f"replay.hindsight is 2, but {cause}"):
        fitted(env, replay={"hindsight": 2})


def test_a_reward_that_wants_more_than_the_goal_keeps_it_on(caplog):
    assert fitted(goal_env("FussyTrack")).replay.hindsight == 4
    assert "compute_reward has paid the same" in caplog.text


def test_a_task_without_goals_hears_nothing_of_it():
    plan = fitted({"id": "Pendulum-v1"})
    assert (plan.replay.hindsight, plan.warnings) == (0, ())
    with pytest.raises(InputError, match="not a Dict with achieved_goal and desired_goal"):
        fitted({"id": "Pendulum-v1"}, replay={"hindsight": 4})


def test_a_config_of_format_1_keeps_it_off(tmp_path):
    (path := tmp_path / "old.yaml").write_text("format: 1\nenv: {id: 'tests.goal_envs:Track'}")
    assert plan_for(path).replay.hindsight == 0
