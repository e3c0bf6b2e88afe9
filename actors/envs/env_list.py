"""The simulator of separate Gymnasium environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from repertory.actors.envs import calls
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.dm_adapter import DISCOUNT
from repertory.actors.envs.infos import Info, Reported, read_each
from repertory.actors.envs.observer import Observed, Observer
from repertory.actors.envs.simulator import EXECUTED_ACTION, EpisodeStep, SimulatorStep, overlay
from repertory.protos.data import Arrays


class EnvList:
    streams_each = 1

    def __init__(self, envs: list[gym.Env], observer: Observer) -> None:
        self.copies = len(envs)
        self._envs = envs
        self._observer = observer
        self._codec = ActionCodec(observer.spec.actions)
        self._running = np.ones(self.copies, bool)
        self._observed: list[Observed] = [[] for _ in envs]
        self._returned: list[tuple[Any, Mapping[str, Any]]] = [(None, {}) for _ in envs]

    def reset(self, seeds: list[int]) -> Arrays:
        self._running = np.ones(self.copies, bool)
        return self._reset(np.arange(self.copies), seeds)

    def suspend(self, copies: np.ndarray) -> None:
        self._running = self._running & ~copies

    def step(self, actions: np.ndarray) -> SimulatorStep:
        each, count = self._codec.decode_each(actions), self.copies
        rewards, continuations, dones = [0.0] * count, [1.0] * count, [False] * count
        executed, envs, read = {}, self._envs, self._observer.read
        observed, returned = self._observed, self._returned
        for i in self._running.nonzero()[0].tolist():
            obs, reward, terminated, truncated, info = calls.step(envs[i], each[i])
            if terminated is not False or truncated is not False:
                terminated = calls.as_number(terminated, "terminated")
                dones[i] = bool(terminated or calls.as_number(truncated, "truncated"))
            rewards[i] = (
                reward if isinstance(reward, float) else calls.as_number(reward, "the reward")
            )
            if terminated or DISCOUNT in info:
                continuations[i] = 0.0 if terminated else info[DISCOUNT]
            observed[i], returned[i] = read(obs, info, envs[i], dones[i]), (obs, info)
            if EXECUTED_ACTION in info:
                executed[i] = info[EXECUTED_ACTION]
        frames, acted = self._observer.encode(self._observed), self._running
        reward, done = np.array(rewards, np.float64), np.array(dones)
        continuation = np.array(continuations)
        episodes = EpisodeStep(reward, acted, done, continuation == 0)
        return SimulatorStep(frames, reward, continuation, done, acted, episodes, executed)

    def agents(self, copies: np.ndarray) -> int:
        return 1

    def reported(self, copies: np.ndarray, keys: Sequence[str]) -> Reported:
        return read_each([self.infos(copy) for copy in copies], keys)

    def infos(self, copy: int) -> list[Info]:
        return [self._returned[copy][1]]

    def returned(self, stream: int) -> tuple[Any, Mapping[str, Any]]:
        return self._returned[stream]

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        first = result.done | abandon
        if not np.count_nonzero(first):
            return result.frames, first
        indices = np.flatnonzero(first)
        return overlay(result.frames, first, self._reset(indices, [None] * len(indices))), first

    def _reset(self, indices: np.ndarray, seeds: list[Any]) -> Arrays:
        for index, seed in zip(indices, seeds, strict=True):
            env = self._envs[index]
            obs, info = self._returned[index] = calls.reset(env, seed=seed)
            self._observed[index] = self._observer.read(obs, info, env)
        return self._observer.encode([self._observed[index] for index in indices])
