"""Early in a run, most of an actor's environments cut their episodes short."""

import numpy as np
import pytest

import repertory
from repertory.actors.envs.environments import Environments
from repertory.actors.restarts import RESTART_STEPS, Restarts
from repertory.actors.settings import EnvSettings
from repertory.protos.data import concatenate
from tests.actors.support import make_actor

STEPS = 600


def play(env_id, copies, restarts, **env):
    """Its rows, its scored episodes, and how many episodes each copy has ended."""
    envs = Environments(EnvSettings(id=env_id, **env), copies, np.random.default_rng(0))
    actor, writer = make_actor(envs)
    actor.restarts = Restarts(envs, np.random.default_rng(0)) if restarts else None
    ends = np.zeros(envs.copies, int)
    for _ in range(STEPS):
        had_ended = envs.has_ended  # A batch may then spend a step on its reset.
        actor.step(0)
        ends += envs.has_ended & ~had_ended
    actor.flush(drain=True)
    return concatenate(writer), envs.take_episodes(), ends


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "envpool/Pendulum-v1", "gymnax/Pendulum-v1"])
def test_most_restart_and_no_transition_or_score_spans_a_restart(env_id):
    rows, episodes, ends = play(env_id, 16, True, max_episode_steps=300)
    assert ends[:2].max() <= 2
    assert ends[2:].mean() == pytest.approx(STEPS / RESTART_STEPS, rel=0.2)
    assert set(episodes.lengths) == {300} and len(set(rows["discount"])) == 1
    # A pendulum turns by its new speed, over 0.05 s.
    before, after = (rows[f"{which}.vector"] for which in ("obs", "next_obs"))
    turned = (after[:, 0] + 1j * after[:, 1]) / (before[:, 0] + 1j * before[:, 1])
    np.testing.assert_allclose(np.angle(turned), 0.05 * after[:, 2], atol=0.06)
    assert len(turned) > 0.99 * 16 * STEPS


@pytest.mark.parametrize(("copies", "limit"), [(1, 300), (16, 30)])
def test_a_lone_copy_and_short_episodes_play_on(copies, limit):
    episodes = play("Pendulum-v1", copies, True, max_episode_steps=limit)[1]
    assert len(episodes) == copies * STEPS / limit


@pytest.mark.parametrize(
    ("sections", "ends_at"),
    [
        ({}, 1600),
        ({"exploration": {"restart_updates": 10}}, 400),
        ({"exploration": {"restart_updates": 0}}, 0),
    ],
)
def test_a_run_restarts_until_its_updates_or_a_fifth_of_its_budget(
    tmp_path, monkeypatch, sections, ends_at
):
    steps, step = [], Restarts.step
    monkeypatch.setattr(Restarts, "step", lambda *given: steps.append(8) or step(*given))
    repertory.train(
        env="Pendulum-v1",
        run={"dir": str(tmp_path), "env_steps": 8000, "inline": True},
        actors={"count": 1, "envs": 8},
        replay={"warmup_rows": 200},
        eval={"episodes": 1},
        **sections,
    )
    assert sum(steps) == pytest.approx(ends_at, rel=0.5)


def test_an_episode_plays_on_while_its_reward_stands_still():
    constant = {"id": "gymnasium.wrappers:ClipReward", "kwargs": {"min_reward": 3}}
    ends = play("Pendulum-v1", 16, True, max_episode_steps=300, wrappers=[constant])[2]
    assert set(ends) == {2}


def test_restarts_stop_once_an_episode_has_terminated():
    _, episodes, ends = play("Hopper-v5", 16, True)
    assert len(episodes) > 200 and episodes.lengths.max() > 60 and ends.sum() == len(episodes)


def test_a_batch_that_resets_as_a_whole_plays_on():
    ends = play("tests.batched_envs:IsaacLab", 1, True, critic_only="critic")[2]
    later = play("tests.batched_envs:IsaacLab", 1, False, critic_only="critic")[2]
    np.testing.assert_array_equal(ends, later)
