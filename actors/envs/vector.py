"""The simulator of one `VectorEnv`, in whichever autoreset mode it declares."""

import sys
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from repertory.actors.envs import calls
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.encoding import as_array
from repertory.actors.envs.observer import Observer, item_of
from repertory.actors.envs.simulator import EXECUTED_ACTION, EpisodeStep, SimulatorStep, overlay
from repertory.protos.data import Arrays
from repertory.protos.support.errors import InputError

_FINAL_KEYS = ("final_obs", "final_observation")


class _KeepFinalObservation(gym.Wrapper):
    """Copies the final observation, which `SyncVectorEnv` does not, so that a reset cannot
    overwrite it."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs = deepcopy(obs)
        return obs, reward, terminated, truncated, info


class VectorSimulator:
    """Steps a Gymnasium `VectorEnv`. `assumed_mode` is for an environment that declares none.
    Without it, that is refused."""

    streams_each = 1

    def __init__(
        self, env: VectorEnv, observer: Observer, assumed_mode: AutoresetMode | None
    ) -> None:
        self.copies = env.num_envs
        self._env = env
        self._observer = observer
        self._codec = ActionCodec(observer.spec.actions)
        try:
            self._mode = AutoresetMode(env.metadata.get("autoreset_mode", assumed_mode))
        except ValueError:
            raise InputError(
                'the VectorEnv must say when it resets. Set its metadata["autoreset_mode"] to '
                "gymnasium.vector.AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED, or set "
                "env.autoreset_mode"
            ) from None
        if self._mode == AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs[:] = map(_KeepFinalObservation, env.unwrapped.envs)
        self._resetting = np.zeros(self.copies, bool)
        self._frames: Arrays = {}
        self._info: Mapping[str, Any] = {}
        self._obs: Any = None
        # Where `_obs` and `_info` are of the next episode already.
        self._has_restarted = np.zeros(self.copies, bool)
        self._has_stepped = False
        # Of the observations, if they are torch tensors, and of the actions, if they must be.
        self._obs_device = self._action_device = None

    def reset(self, seeds: list[int]) -> Arrays:
        # Every VectorEnv takes one integer, and not all take a list.
        return self._reset_all(seeds[0])

    def suspend(self, copy: int) -> None:
        """A `VectorEnv` steps all of its environments or none."""

    def step(self, actions: np.ndarray) -> SimulatorStep:
        obs, reward, terminated, truncated, info = self._step(self._codec.decode_batch(actions))
        self._obs, self._info, acted = obs, info, ~self._resetting
        terminated = self._column(terminated, "terminated") != 0
        done = (terminated | (self._column(truncated, "truncated") != 0)) & acted
        has_reset = self._mode == AutoresetMode.SAME_STEP
        is_final = np.zeros_like(done) if has_reset else done
        frames = self._frames = self._observer.read_batch(obs, info, self._env, is_final)
        self._has_restarted = done & has_reset
        if self._has_restarted.any():
            frames = self._with_final_frames(frames, done, terminated)
        reward = np.where(acted, self._column(reward, "the reward"), 0.0)
        episodes = EpisodeStep(reward, acted, done)
        executed = self._executed(acted)
        return SimulatorStep(frames, reward, 1.0 - terminated, done, acted, episodes, executed)

    def last_infos(self, copy: int) -> list[Mapping[str, Any]]:
        info = item_of(self._info, copy, self.copies)
        return [info.get("final_info") or info]

    def returned(self, stream: int) -> tuple[Any, Mapping[str, Any]]:
        obs = self._final_observations() if self._has_restarted[stream] else self._obs
        if obs is None:
            raise InputError(
                "replay.hindsight: a VectorEnv that resets in the same step must give "
                'info["final_obs"]'
            )
        return item_of(obs, stream, self.copies), self.last_infos(stream)[0]

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """One abandoned episode restarts them all: a simulator with many agents need not be able
        to reset one."""
        done = result.done
        if abandon.any():
            return self._reset_all(None), np.ones(self.copies, bool)
        if self._mode == AutoresetMode.NEXT_STEP:
            first, self._resetting = self._resetting, done
            return self._frames, first
        if self._mode == AutoresetMode.DISABLED and done.any():
            obs, info = calls.reset(self._env, options={"reset_mask": done.copy()})
            fresh = self._observer.read_batch(obs, info, self._env, ~done)
            return overlay(self._frames, done, {k: part[done] for k, part in fresh.items()}), done
        return self._frames, done

    def _step(self, actions: Any) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        """A simulator that gives tensors may take arrays, or only tensors. Its first step tells."""
        is_first, self._has_stepped = not self._has_stepped, True
        if self._action_device is None:
            try:
                return calls.step(self._env, actions)
            except (TypeError, AttributeError):
                if not is_first or self._obs_device is None:
                    raise
                self._action_device = self._obs_device
        return calls.step(self._env, _as_tensors(actions, self._action_device))

    def _executed(self, acted: np.ndarray) -> dict[int, Any]:
        if EXECUTED_ACTION not in self._info and "final_info" not in self._info:
            return {}
        streams = acted if EXECUTED_ACTION in self._info else self._has_restarted
        infos = {stream: self.last_infos(stream)[0] for stream in np.flatnonzero(streams).tolist()}
        return {at: info[EXECUTED_ACTION] for at, info in infos.items() if EXECUTED_ACTION in info}

    def _final_observations(self) -> Any:
        return next((self._info[key] for key in _FINAL_KEYS if key in self._info), None)

    def _column(self, values: Any, name: str) -> np.ndarray:
        column = as_array(values, np.dtype(np.float64), name).ravel()
        if len(column) != self.copies:
            raise InputError(
                f"the VectorEnv's step must give {self.copies} values for {name}, not {len(column)}"
            )
        return column

    def _with_final_frames(
        self, frames: Arrays, done: np.ndarray, terminated: np.ndarray
    ) -> Arrays:
        if (final := self._final_observations()) is None:
            if (done & ~terminated).any():
                raise InputError(
                    'a VectorEnv that resets in the same step must give info["final_obs"] when it '
                    "truncates an episode"
                )
            return frames  # Nothing is bootstrapped from a terminal observation.
        infos, observed = self._info.get("final_info", {}), []
        for index in np.flatnonzero(done).tolist():
            obs, info = (item_of(batch, index, self.copies) for batch in (final, infos))
            observed.append(self._observer.read(obs, info or {}, None, is_final=True))
        return overlay(frames, done, self._observer.encode(observed))

    def _reset_all(self, seed: int | None) -> Arrays:
        self._resetting = np.zeros(self.copies, bool)
        obs, info = calls.reset(self._env, seed=seed)
        self._obs_device = _device_of(obs)
        return self._observer.read_batch(obs, info, self._env, self._resetting)


def _device_of(obs: Any) -> Any:
    while isinstance(obs, Mapping | tuple):
        obs = next(iter(obs.values() if isinstance(obs, Mapping) else obs), None)
    return obs.device if hasattr(obs, "detach") else None


def _as_tensors(actions: Any, device: Any) -> Any:
    if isinstance(actions, dict):
        return {key: _as_tensors(value, device) for key, value in actions.items()}
    if isinstance(actions, tuple):
        return tuple(_as_tensors(value, device) for value in actions)
    return sys.modules["torch"].as_tensor(actions, device=device)
