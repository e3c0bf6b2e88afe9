"""Steps separate environments, or one `VectorEnv`, behind the same methods."""

from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from actors import heartbeat
from actors.envs.dm_adapter import DISCOUNT
from actors.envs.encoding import ObservationEncoder
from protos.data import Arrays


class SimulatorStep(NamedTuple):
    """What one step did to N environments. Every array is [N, ...]."""

    frames: Arrays  # at an episode's end, its true final observation
    reward: np.ndarray
    continuation: np.ndarray  # 0 on termination, else 1 or the environment's own discount
    done: np.ndarray
    acted: np.ndarray  # false where the step only reset the environment, or left it out


def _overlay(frames: Arrays, where: np.ndarray, replacements: Arrays) -> Arrays:
    frames = {name: part.copy() for name, part in frames.items()}
    for name, part in frames.items():
        part[where] = replacements[name]
    return frames


class EnvList:
    def __init__(self, envs: list[gym.Env], encoder: ObservationEncoder) -> None:
        self.size = len(envs)
        self._envs = envs
        self._encoder = encoder
        self._running = np.ones(self.size, bool)
        self._leaves: list[list[np.ndarray]] = [[] for _ in envs]  # Each one's latest observation.

    def reset(self, seeds: list[int]) -> Arrays:
        self._running = np.ones(self.size, bool)
        return self._reset(np.arange(self.size), seeds)

    def suspend(self, index: int) -> None:
        self._running = self._running & (np.arange(self.size) != index)

    def step(self, actions: np.ndarray) -> SimulatorStep:
        rewards, continuations, dones = [0.0] * self.size, [1.0] * self.size, [False] * self.size
        # Discrete actions go as plain ints. Indexing with an ellipsis keeps a 0-d Box an array.
        discrete = actions.dtype.kind == "i"
        each = actions.tolist() if discrete else [actions[i, ...] for i in range(self.size)]
        for i in self._running.nonzero()[0].tolist():
            heartbeat.beat()
            obs, reward, terminated, truncated, info = self._envs[i].step(each[i])
            self._leaves[i] = self._encoder.copy_leaves(obs)
            rewards[i] = reward.item() if isinstance(reward, np.ndarray) else float(reward)
            continuations[i] = 0.0 if terminated else info.get(DISCOUNT, 1.0)
            dones[i] = bool(terminated or truncated)
        frames, acted = self._encoder.encode_each(self._leaves), self._running
        return SimulatorStep(
            frames, np.array(rewards), np.array(continuations), np.array(dones), acted
        )

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """Starts the episodes that are due, and new ones in place of those to `abandon`.

        Returns the frames to act on next, and which of them begin an episode.
        """
        first = result.done | abandon
        if not np.count_nonzero(first):
            return result.frames, first
        indices = np.flatnonzero(first)
        return _overlay(result.frames, first, self._reset(indices, [None] * len(indices))), first

    def _reset(self, indices: np.ndarray, seeds: list[Any]) -> Arrays:
        for index, seed in zip(indices, seeds, strict=True):
            heartbeat.beat()
            self._leaves[index] = self._encoder.copy_leaves(self._envs[index].reset(seed=seed)[0])
        return self._encoder.encode_each([self._leaves[index] for index in indices])

    def close(self) -> None:
        for env in self._envs:
            env.close()


class _KeepFinalObservation(gym.Wrapper):
    """`SyncVectorEnv` keeps a final observation without a copy, and a reset may overwrite it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return (
            deepcopy(obs) if terminated or truncated else obs,
            reward,
            terminated,
            truncated,
            info,
        )


class VectorSimulator:
    """Follows whichever autoreset mode the environment declares."""

    def __init__(self, env: VectorEnv, encoder: ObservationEncoder) -> None:
        self.size = env.num_envs
        self._env = env
        self._encoder = encoder
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        if self._mode == AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs[:] = map(_KeepFinalObservation, env.unwrapped.envs)
        self._resetting = np.zeros(self.size, bool)
        self._frames: Arrays = {}

    def reset(self, seeds: list[int]) -> Arrays:
        # Every VectorEnv takes one integer, and not all take a list.
        return self._reset_all(seeds[0])

    def suspend(self, index: int) -> None:
        """A `VectorEnv` steps all of its environments or none."""

    def step(self, actions: np.ndarray) -> SimulatorStep:
        heartbeat.beat()
        obs, reward, terminated, truncated, info = self._env.step(actions)
        terminated = np.array(terminated, bool)
        acted = ~self._resetting
        done = (terminated | np.array(truncated, bool)) & acted
        frames = self._frames = self._encode(obs)
        if self._mode == AutoresetMode.SAME_STEP and done.any():
            frames = _overlay(frames, done, self._final_frames(info["final_obs"], done))
        reward = np.where(acted, np.reshape(reward, self.size), 0.0).astype(np.float64)
        return SimulatorStep(frames, reward, 1.0 - terminated, done, acted)

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """As `EnvList.carry_on`, but one abandoned episode restarts them all: a simulator with
        many agents need not be able to reset one."""
        if abandon.any():
            return self._reset_all(None), np.ones(self.size, bool)
        if self._mode == AutoresetMode.NEXT_STEP:
            first, self._resetting = self._resetting, result.done
            return self._frames, first
        if self._mode == AutoresetMode.DISABLED and result.done.any():
            heartbeat.beat()
            obs, _ = self._env.reset(options={"reset_mask": result.done.copy()})
            fresh = {name: part[result.done] for name, part in self._encode(obs).items()}
            return _overlay(self._frames, result.done, fresh), result.done
        return self._frames, result.done

    def _final_frames(self, final: Any, done: np.ndarray) -> Arrays:
        if isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object):
            leaves = [self._encoder.copy_leaves(final[index]) for index in np.flatnonzero(done)]
            return self._encoder.encode_each(leaves)
        return self._encoder.encode([leaf[done] for leaf in self._encoder.copy_leaves(final)])

    def _reset_all(self, seed: int | None) -> Arrays:
        self._resetting = np.zeros(self.size, bool)
        heartbeat.beat()
        return self._encode(self._env.reset(seed=seed)[0])

    def _encode(self, obs: Any) -> Arrays:
        return self._encoder.encode(self._encoder.copy_leaves(obs))

    def close(self) -> None:
        self._env.close()
