"""A game, as the policy sees it from one seat."""

import numpy as np
import pytest

from repertory.actors.envs.environments import Environments
from repertory.actors.envs.players import Lineup, PolicyPlayer, UsersPlayer
from repertory.actors.settings import EnvSettings
from repertory.protos.support.errors import InputError
from tests import games
from tests.actors.support import collect, results

TAKE_ONE = {"one": UsersPlayer(games.take_one, "one")}


def nim(copies=1, lineup=None, env=None, **kwargs):
    settings = EnvSettings(id="tests.games:Nim", kwargs=kwargs, **env or {})
    envs = Environments(settings, copies, np.random.default_rng(0))
    envs.play_against(lineup or Lineup())
    return envs


def take_ones(envs, steps):
    """Each step as (stones before, reward, whether it goes on)."""
    envs.reset()
    taken = [envs.step(np.zeros(1, np.int64)) for _ in range(steps)]
    return [(s.obs["vector"].argmax(), s.reward[0], s.continuation[0]) for s in taken if s.valid[0]]


def test_seats_alternate_and_a_reward_on_the_others_turn_goes_to_the_last_move():
    envs = nim(lineup=Lineup(TAKE_ONE, is_scored=True), stones=[4])
    assert take_ones(envs, 4) == [(4, 0, 1), (2, -1, 0), (3, 0, 1), (1, 1, 0)]
    episodes = envs.take_episodes()
    assert episodes.returns.tolist() == [-1, 1]
    assert {k: v.tolist() for k, v in episodes.info.items()} == {
        "wins/one": [0, 1],
        "draws/one": [0, 0],
        "losses/one": [1, 0],
    }


def test_three_players_wait_for_two_others():
    envs = nim(lineup=Lineup(TAKE_ONE), stones=[5], players=3)
    assert take_ones(envs, 5) == [(5, 0, 1), (2, -1, 0), (4, 0, 1), (1, 1, 0), (3, -1, 0)]


def test_a_game_that_is_lost_before_a_move_is_an_episode_with_no_transition():
    envs = nim(lineup=Lineup(TAKE_ONE), stones=[1])
    assert take_ones(envs, 2) == [(1, 1, 0)]
    assert [total for total, _ in results(envs)] == [1, -1]


def test_random_openings_vary_the_start_and_never_end_a_game():
    envs = nim(64, Lineup(TAKE_ONE, opening_moves=6), stones=[11])
    envs.reset()
    stones = set(envs.obs["vector"].argmax(1).tolist())
    assert len(stones) > 6 and 0 not in stones


def test_an_opposing_policy_has_its_own_stack_of_frames():
    seen = []

    class Watching:
        state_size = 0

        def act(self, obs, noise_scale):
            seen.append(obs["vector"].reshape(2, -1)[:, :12].argmax(1).tolist())
            return np.zeros(1, np.int64)

    lineup = Lineup({"self": PolicyPlayer(Watching())})
    envs = nim(lineup=lineup, env={"frame_stack": 2}, stones=[6])
    envs.reset()
    for _ in range(3):
        envs.step(np.zeros(1, np.int64))
    assert seen == [[5, 5], [5, 3], [3, 1], [6, 6]]


def test_an_illegal_move_of_the_users_opponent_is_named():
    envs = nim(lineup=Lineup({"three": UsersPlayer(games.take_three, "three")}), stones=[3])
    with pytest.raises(InputError, match="the action of three is 3, which the mask does not allow"):
        take_ones(envs, 1)


@pytest.mark.parametrize(
    ("env_id", "kind"),
    [
        ("pettingzoo:classic/tictactoe-v3", "turns"),
        ("pettingzoo:classic/connect_four-v3", "turns"),
        ("pettingzoo.classic.rps.rps:env", "simultaneous"),
    ],
)
def test_pettingzoos_games_give_legal_moves_and_whole_returns(env_id, kind):
    envs = Environments(EnvSettings(id=env_id), 1, np.random.default_rng(0))
    rows, counted = collect(envs, 90)
    episodes = envs.take_episodes()
    assert envs.spec.game == kind and counted == 90 and len(episodes) > 3
    ended = rows["reward"][: episodes.lengths.sum()]
    assert ended.sum() == episodes.returns.sum() and ended.any()
    assert "obs.mask" not in rows or rows["obs.mask"][range(90), rows["action"]].all()
