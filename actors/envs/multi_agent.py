"""The simulator of PettingZoo's `ParallelEnv`s. Each agent is one stream of a shared policy."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.actors.envs import calls
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.infos import Info, Reported, read_each
from repertory.actors.envs.observer import Observed, Observer
from repertory.actors.envs.simulator import EXECUTED_ACTION, EpisodeStep, SimulatorStep
from repertory.protos.data import Arrays
from repertory.protos.spec import GameKind
from repertory.protos.support.errors import InputError

# Room for the agents of an environment that does not list its `possible_agents`.
UNLISTED_AGENTS = 64


def is_multi_agent(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None))


def is_turn_based(env: Any) -> bool:
    return hasattr(env, "agent_iter")


def kind_of_game(env: Any) -> GameKind | None:
    """PettingZoo also writes simultaneous moves as turns, and then says so."""
    if not is_turn_based(env):
        return None
    return "simultaneous" if getattr(env, "metadata", {}).get("is_parallelizable") else "turns"


def known_agents(env: Any) -> list[Hashable]:
    """Those that it lists, or else those of one episode's start."""
    if not getattr(env, "possible_agents", None):
        env.reset(seed=0) if is_turn_based(env) else calls.reset(env, seed=0)
    if not (agents := list(getattr(env, "possible_agents", None) or env.agents)):
        raise InputError("the environment has no agents")
    return agents


class _Team:
    """One environment, and which of its streams each live agent has."""

    def __init__(self, env: Any, streams: range) -> None:
        self.env = env
        self.streams = streams
        self.seats: dict[Hashable, int] = {}
        self.infos: dict[Hashable, Mapping[str, Any]] = {}
        # The observations of live agents that have no stream yet.
        self.arrivals: dict[Hashable, Any] = {}
        self.steps = 0
        self.is_running = True


class MultiAgentSimulator:
    """An agent takes a free stream when it joins, and gives it back when it leaves. An episode
    lasts until no agent is left, or for `max_steps`."""

    def __init__(self, envs: list[Any], observer: Observer, max_steps: int | None) -> None:
        listed = max(len(getattr(env, "possible_agents", None) or ()) for env in envs)
        self.copies = len(envs)
        self.streams_each = each = listed or max(UNLISTED_AGENTS, 2 * len(envs[0].agents))
        self._teams = [_Team(env, range(i * each, (i + 1) * each)) for i, env in enumerate(envs)]
        self._observer = observer
        self._codec = ActionCodec(observer.spec.actions)
        self._max_steps = max_steps
        # A free stream shows some earlier observation, which counts for nothing.
        self._observed: list[Observed] = []

    def reset(self, seeds: list[int]) -> Arrays:
        for team, seed in zip(self._teams, seeds, strict=True):
            team.is_running = True
            self._reset(team, seed)
        return self._observer.encode(self._observed)

    def suspend(self, copies: np.ndarray) -> None:
        for copy in copies.nonzero()[0]:
            self._teams[copy].is_running = False

    def step(self, actions: np.ndarray) -> SimulatorStep:
        each, count = self._codec.decode_each(actions), len(actions)
        episodes = EpisodeStep(np.zeros(self.copies), *np.zeros((3, self.copies), bool))
        done, acted = np.zeros((2, count), bool)
        result = SimulatorStep({}, np.zeros(count), np.ones(count), done, acted, episodes, {})
        for copy, team in enumerate(self._teams):
            if team.is_running:
                episodes.reward[copy] = self._step(team, each, result)
                episodes.acted[copy] = True
                episodes.done[copy] = not (team.seats or team.arrivals)
        goes_on = (acted & (result.continuation != 0)).reshape(self.copies, -1)
        episodes.terminated[:] = ~goes_on.any(axis=1)
        return result._replace(frames=self._observer.encode(self._observed))

    def agents(self, copies: np.ndarray) -> np.ndarray:
        return np.array([len(self._teams[copy].infos) for copy in copies])

    def reported(self, copies: np.ndarray, keys: Sequence[str]) -> Reported:
        return read_each([self.infos(copy) for copy in copies], keys)

    def infos(self, copy: int) -> list[Info]:
        return list(self._teams[copy].infos.values())

    def returned(self, stream: int) -> tuple[Any, Mapping[str, Any]]:
        raise InputError("replay.hindsight cannot go with many agents")

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        first = np.zeros(len(result.done), bool)
        for team, restarts in zip(self._teams, result.episodes.done | abandon, strict=True):
            if restarts:
                self._reset(team, None)
                first[team.streams] = True
            elif team.arrivals:
                first[self._seat_arrivals(team)] = True
        return (self._observer.encode(self._observed) if first.any() else result.frames), first

    def _step(self, team: _Team, actions: list[Any], result: SimulatorStep) -> float:
        """Fills in the team's streams, and returns the sum of all its agents' rewards."""
        env, seats = team.env, team.seats
        *answers, infos = calls.step(env, {agent: actions[at] for agent, at in seats.items()})
        if not all(isinstance(answer, Mapping) for answer in answers):
            raise InputError("a ParallelEnv's step must return five dicts, each by agent")
        observations, rewards, terminations, truncations = answers
        team.steps += 1
        is_cut = team.steps == self._max_steps
        ended = {agent for flags in (terminations, truncations) for agent in flags if flags[agent]}
        live = [] if is_cut else [agent for agent in env.agents if agent not in ended]
        staying, listed = set(live), set(env.agents)
        team.infos |= {agent: infos.get(agent) or {} for agent in (*seats, *live)}
        team.seats = {agent: at for agent, at in seats.items() if agent in staying}
        for agent, at in seats.items():
            is_final, is_shown = agent not in staying, observations.get(agent) is not None
            if is_shown or not is_final:
                obs = _observation(observations, agent)
                self._observed[at] = self._observer.read(obs, team.infos[agent], None, is_final)
            # One that vanishes without a word has nothing more to earn.
            has_vanished = agent not in listed and agent not in ended
            result.continuation[at] = not (terminations.get(agent) or has_vanished)
            result.reward[at] = calls.as_number(rewards.get(agent, 0), "each agent's reward")
            result.done[at], result.acted[at] = is_final, True
            if EXECUTED_ACTION in team.infos[agent]:
                result.executed[at] = team.infos[agent][EXECUTED_ACTION]
        # One that has ended, and is still listed beside live ones, goes on as a new stream.
        joining = [agent for agent in env.agents if agent not in team.seats] if live else []
        team.arrivals = {
            agent: _observation(observations, agent)
            for agent in joining
            if agent in staying or observations.get(agent) is not None
        }
        return sum(calls.as_number(reward, "each agent's reward") for reward in rewards.values())

    def _reset(self, team: _Team, seed: int | None) -> None:
        observations, infos = calls.reset(team.env, seed=seed)
        if not team.env.agents:
            raise InputError("the environment's `agents` is empty after a reset")
        team.seats, team.steps = {}, 0
        team.infos = {agent: infos.get(agent) or {} for agent in team.env.agents}
        team.arrivals = {agent: _observation(observations, agent) for agent in team.env.agents}
        self._seat_arrivals(team)

    def _seat_arrivals(self, team: _Team) -> list[int]:
        """Returns the streams that they take."""
        taken = set(team.seats.values())
        free = [at for at in team.streams if at not in taken][: len(team.arrivals)]
        if len(free) < len(team.arrivals):
            raise InputError(
                f"the environment has more than {len(team.streams)} agents at once. List all that "
                "can take part in its possible_agents"
            )
        for at, (agent, obs) in zip(free, team.arrivals.items(), strict=True):
            observed = self._observer.read(obs, team.infos.setdefault(agent, {}), None)
            self._observed = self._observed or [observed] * (self.copies * self.streams_each)
            team.seats[agent], self._observed[at] = at, observed
        team.arrivals = {}
        return free


def _observation(observations: Any, agent: Hashable) -> Any:
    if not isinstance(observations, Mapping) or agent not in observations:
        raise InputError(f"the environment gave no observation for its live agent {agent!r}")
    return observations[agent]
