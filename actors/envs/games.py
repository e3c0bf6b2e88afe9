"""The simulator of games: PettingZoo's `AECEnv`s, seen from one seat while opponents play the rest.

A step runs from one of that seat's moves to its next, and gathers the rewards in between.
"""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from repertory.actors import heartbeat
from repertory.actors.envs.calls import as_number
from repertory.actors.envs.episodes import OUTCOMES, PAST_UPDATES
from repertory.actors.envs.infos import Info, Reported, read_each
from repertory.actors.envs.multi_agent import is_turn_based
from repertory.actors.envs.observer import Observed, Observer
from repertory.actors.envs.players import Lineup, Player, RandomPlayer, Room, Seat, Turn
from repertory.actors.envs.simulator import EpisodeStep, SimulatorStep
from repertory.protos.data import Arrays
from repertory.protos.support.errors import InputError

# Of the others, while the policy's own agent waits for its turn.
MAX_MOVES_IN_A_ROW = 10_000
# An opponent's ε is drawn log-uniformly, from this share of the most.
LEAST_NOISE_SHARE = 0.01
_CHANCE = RandomPlayer()


class _Game:
    """One game in one copy of the environment. `agent` is the policy's."""

    def __init__(
        self, env: Any, agent: Hashable, opponent: str, noise: float, opening: int
    ) -> None:
        self.env, self.agent, self.opponent, self.noise = env, agent, opponent, noise
        self.opening_left = opening
        self.seats: dict[Hashable, Seat] = defaultdict(Seat)
        self.totals: dict[Hashable, float] = dict.fromkeys(env.agents, 0.0)
        # How much of the agent's total has been reported.
        self.counted, self.steps = 0.0, 0
        self.is_over = self.has_terminated = False
        self.info: Info = {}

    def move(self, action: Any) -> None:
        heartbeat.beat()
        self.env.step(action)
        for agent, reward in self.env.rewards.items():
            self.totals[agent] = self.totals.get(agent, 0) + as_number(reward, "each reward")

    def next_mover(self) -> Hashable:
        """Retires others that have finished. Sets `is_over` once the policy's agent has."""
        env = self.env
        while True:
            terminations = env.terminations
            truncations = env.truncations
            mover = env.agent_selection
            self.has_terminated = bool(terminations.get(self.agent, True))
            self.is_over = self.has_terminated or bool(truncations[self.agent])
            if self.is_over or not (terminations[mover] or truncations[mover]):
                return mover
            env.step(None)
            if env.agent_selection == mover and mover in env.agents:
                raise InputError(f"step(None) must retire {mover!r}, which has finished")

    @property
    def outcome(self) -> str:
        others = [total for agent, total in self.totals.items() if agent != self.agent]
        lead = self.totals[self.agent] - fmean(others or [0])
        return OUTCOMES[0 if lead > 1e-9 else 2 if lead < -1e-9 else 1]


class GameSimulator:
    """Each copy takes the seats in turn. A new `lineup` holds from each copy's next game, but for
    its players, which take over at once from those of the same name."""

    streams_each = 1

    def __init__(
        self, envs: list[Any], observer: Observer, max_steps: int | None, rng: np.random.Generator
    ) -> None:
        self.copies, self.lineup = len(envs), Lineup()
        self._envs = [
            _unchecked(env, bool(observer.spec.mask)) if is_turn_based(env) else _in_turns(env)
            for env in envs
        ]
        self._observer, self._max_steps = observer, max_steps
        self._room = Room(observer, self.copies, rng)
        self._games: dict[int, _Game] = {}
        self._observed: list[Observed] = [[] for _ in envs]
        self._running, self._dealt = np.ones(self.copies, bool), np.arange(self.copies)

    def reset(self, seeds: list[int]) -> Arrays:
        self._running, self._dealt = np.ones(self.copies, bool), np.arange(self.copies)
        self._begin(dict(enumerate(seeds)))
        return self._observer.encode(self._observed)

    def suspend(self, copies: np.ndarray) -> None:
        self._running = self._running & ~copies

    def step(self, actions: np.ndarray) -> SimulatorStep:
        games = [self._games[copy] for copy in range(self.copies)]
        each = self._room.codec.decode_each(actions)
        # A game that ended before the policy's first move is an episode with no transition.
        acted = self._running & [not game.is_over for game in games]
        before = np.array([game.totals[game.agent] for game in games])
        for copy in (movers := acted.nonzero()[0].tolist()):
            games[copy].move(each[copy])
            games[copy].steps += 1
        self._play_others(movers)
        totals = np.array([game.totals[game.agent] for game in games])
        gained = np.where(self._running, totals - [game.counted for game in games], 0)
        for game, total in zip(games, totals.tolist(), strict=True):
            game.counted = total
        done = self._running & [game.is_over or game.steps == self._max_steps for game in games]
        terminated = np.array([game.has_terminated for game in games])
        frames = self._observer.encode(self._observed)
        episodes = EpisodeStep(gained, self._running, done, terminated)
        return SimulatorStep(frames, totals - before, 1.0 - terminated, done, acted, episodes, {})

    def agents(self, copies: np.ndarray) -> int:
        return 1

    def reported(self, copies: np.ndarray, keys: Sequence[str]) -> Reported:
        """A scored game also gives its outcome. To win is to succeed."""
        success, info, texts = read_each([self.infos(copy) for copy in copies], keys)
        if self.lineup.is_scored:
            (opponent,) = self.lineup.players
            outcomes = np.array([self._games[copy].outcome for copy in copies])
            info |= {f"{kind}/{opponent}": 1.0 * (outcomes == kind) for kind in OUTCOMES}
            success = np.where(np.isnan(success), outcomes == OUTCOMES[0], success)
            if self.lineup.past_updates is not None:
                info[PAST_UPDATES] = np.full(len(copies), float(self.lineup.past_updates))
        return Reported(success, info, texts)

    def infos(self, copy: int) -> list[Info]:
        return [self._games[copy].info]

    def returned(self, stream: int) -> tuple[Any, Mapping[str, Any]]:
        raise InputError("replay.hindsight cannot go with a game")

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        if not (first := result.done | abandon).any():
            return result.frames, first
        self._begin(dict.fromkeys(first.nonzero()[0].tolist()))
        return self._observer.encode(self._observed), first

    def _begin(self, seeds: Mapping[int, int | None]) -> None:
        """A game that its random opening has ended is dealt again, with a shorter one."""
        lineup, rng = self.lineup, self._room.rng
        most, names, ends = lineup.opening_moves, list(lineup.players), np.cumsum(lineup.shares)
        while seeds:
            openings = {}
            for copy, seed in seeds.items():
                (env := self._envs[copy]).reset(seed=seed)
                if not (agents := env.agents):
                    raise InputError("the environment's `agents` is empty after a reset")
                share, noise, opening = rng.random(3).tolist()
                opponent = names[ends.searchsorted(share * ends[-1])]
                openings[copy] = int(opening * (most + 1))
                agent = agents[self._dealt[copy] % len(agents)]
                noise = lineup.noise * LEAST_NOISE_SHARE**noise
                self._games[copy] = _Game(env, agent, opponent, noise, openings[copy])
            self._play_others(list(seeds))
            again = [copy for copy in seeds if openings[copy] and self._games[copy].is_over]
            self._dealt[[copy for copy in seeds if copy not in again]] += 1
            seeds, most = dict.fromkeys(again), most // 2

    def _play_others(self, copies: list[int]) -> None:
        """Until each of these games is over, or waits for the policy. A player gets all of its
        turns at once."""
        for _ in range(MAX_MOVES_IN_A_ROW):
            waiting: dict[Player, dict[int, Turn]] = defaultdict(dict)
            for copy in copies:
                if turn := self._others_turn(copy, game := self._games[copy]):
                    player = self.lineup.players.get(game.opponent, _CHANCE)
                    waiting[_CHANCE if game.opening_left else player][copy] = turn
                    game.opening_left = max(0, game.opening_left - 1)
            if not (copies := [copy for turns in waiting.values() for copy in turns]):
                return
            for player, turns in waiting.items():
                for copy, move in zip(
                    turns, player.moves([*turns.values()], self._room), strict=True
                ):
                    self._games[copy].move(move)
        agent = self._games[copies[0]].agent
        raise InputError(f"the game gave {agent!r} no turn in {MAX_MOVES_IN_A_ROW:,} moves")

    def _others_turn(self, copy: int, game: _Game) -> Turn | None:
        """Without one, it reads what the policy is to see."""
        env, mover = game.env, game.next_mover()
        agent = game.agent if game.is_over else mover
        obs, info = env.observe(agent) if agent in env.agents else None, env.infos.get(agent) or {}
        if obs is None and game.is_over and self._observed[copy]:
            return None
        observed = self._observer.read(obs, info, env, game.is_over)
        if agent == game.agent and (game.is_over or not game.opening_left):
            self._observed[copy], game.info = observed, info
            return None
        is_random = self._room.rng.random() < game.noise
        return Turn(env, agent, obs, info, observed, game.seats[agent], is_random)


def _unchecked(env: Any, is_masked: bool) -> Any:
    """Without the outer wrappers that only check their caller, and slow every move."""
    checks = {"OrderEnforcingWrapper", "AssertOutOfBoundsWrapper"}
    if is_masked:  # No player can then make an illegal move.
        checks.add("TerminateIllegalWrapper")
    while type(env).__name__ in checks:
        env = env.env
    return env


def _in_turns(env: Any) -> Any:
    """A `ParallelEnv`'s agents move one by one, and see nothing new until all have."""
    from pettingzoo.utils.conversions import parallel_to_aec_wrapper

    # Of its missing `render_mode` and empty `infos`, which do no harm.
    warnings.filterwarnings("ignore", module="pettingzoo.utils.conversions")
    env.metadata = getattr(env, "metadata", {})
    return parallel_to_aec_wrapper(env)
