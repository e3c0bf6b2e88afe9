"""PettingZoo's parallel environments, whose agents come and go."""

import numpy as np
import pytest

from repertory.actors.envs.environments import Environments
from repertory.actors.envs.episodes import TaskReport
from repertory.actors.settings import EnvSettings
from repertory.protos.support.errors import InputError
from tests.actors.support import collect, evaluator, results, score, users_env


def relay_rows(rows):
    """Each as (runner, its step, reward, discount)."""
    table = np.column_stack([rows["obs.vector"][:, :2], rows["reward"], rows["discount"]])
    return sorted(map(tuple, table.tolist()))


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("vanish", [False, True])
def test_each_agents_steps_make_rows_of_their_own(listed, vanish):
    envs = users_env("Relay", count=2, listed=listed, vanish=vanish)
    rows, counted = collect(envs, 14, n_step=2, gamma=0.5)  # The env asserts the masks.
    one_episode = [
        (runner, step, (runner + 1) * paid, discount)
        for runner in range(3)
        for step, paid, discount in ((0, 1.5, 0.25), (1, 1.5, 0), (2, 1, 0))
    ]
    assert counted == 36 and relay_rows(rows) == sorted(one_episode * 4)
    np.testing.assert_array_equal(rows["obs.vector"][:, 0], rows["next_obs.vector"][:, 0])
    assert results(envs) == [(6, 7)] * 4


def test_a_reused_stream_starts_its_own_stack_of_frames():
    rows, _ = collect(users_env("Relay", runners=5, env={"frame_stack": 2}), 30)
    older, newer = rows["obs.vector"][:, :2], rows["obs.vector"][:, 3:5]
    np.testing.assert_array_equal(older, (newer - [0, 1]).clip(0))


def test_a_step_limit_truncates_every_agent():
    envs = users_env("Relay", env={"max_episode_steps": 3})
    rows, _ = collect(envs, 3, gamma=0.5)
    assert relay_rows(rows) == [(0, 0, 1, 0.5), (0, 1, 1, 0.5), (0, 2, 1, 0), (1, 0, 2, 0.5)]
    assert results(envs) == [(2.5, 3)]


class ByMask:
    def act(self, obs, noise_scale=0):
        return obs["mask"].argmax(1)


def test_an_evaluation_counts_whole_episodes_and_averages_over_agents():
    result = score(evaluator("tests.users_envs:Relay", 3, 2, info_keys="number"), ByMask())
    assert result.returns == (6, 6, 6)
    assert TaskReport(result.success_rate, result.info) == (pytest.approx(1 / 3), {"number": 1})


def build(env_id):
    return Environments(EnvSettings(id=env_id), 2, np.random.default_rng(0))


def test_a_real_one_steps_and_repeats_for_a_seed():
    first, second = map(build, ["mpe2.simple_spread_v4:parallel_env", "mpe2:mpe/simple_spread-v4"])
    rows = [collect(envs, 25)[0] for envs in (first, second)]
    np.testing.assert_array_equal(rows[0]["obs.vector"], rows[1]["obs.vector"])
    episodes = first.take_episodes()
    assert (len(rows[0]["reward"]), len(episodes)) == (150, 2)
    total = episodes.returns.sum()
    assert 3 * total == pytest.approx(rows[0]["reward"].sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("mpe2.simple_adversary_v3:env", "'agent_0' differ from those of 'adversary_0'"),
        ("mpe2.simple_adversary_v3:parallel_env", "'agent_0' differ from those of 'adversary_0'"),
    ],
)
def test_what_one_policy_cannot_play_is_refused(env_id, message):
    with pytest.raises(InputError, match=message):
        build(env_id)
