"""The simulator of one `VectorEnv`, in whichever autoreset mode it declares."""

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from repertory.actors.envs import calls
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.batched.base import LEARNED_DISCOUNT, LEARNED_REWARD
from repertory.actors.envs.batched.shapes import ForeignBatch
from repertory.actors.envs.encoding import as_array, each_leaf, from_tensor
from repertory.actors.envs.infos import Info, Reported, read_columns, read_each
from repertory.actors.envs.observer import Observer, item_of
from repertory.actors.envs.simulator import EXECUTED_ACTION, EpisodeStep, SimulatorStep, overlay
from repertory.protos.data import Arrays
from repertory.protos.support.errors import InputError

FINAL_KEYS = ("final_obs", "final_observation")
FINAL_INFO = "final_info"

Returned = tuple[Any, Any, Any, Any, Mapping[str, Any]]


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
    Without it, that is refused.

    Steps that the environment has made already are taken from `ahead`, until that is empty.
    """

    streams_each = 1

    def __init__(
        self, env: VectorEnv, observer: Observer, assumed_mode: AutoresetMode | None
    ) -> None:
        self.copies = env.num_envs
        self.env = env
        self.ahead: deque[Returned] = deque()
        # The environment's newest observation, as it gave it.
        self.newest: Any = None
        self._observer = observer
        self._codec = ActionCodec(observer.spec.actions)
        if assumed_mode is None and getattr(env, "is_vector_env", False):
            assumed_mode = AutoresetMode.SAME_STEP  # As before Gymnasium 1.0, which had this flag.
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
        # As the last step returned them, and as the next is to act on them.
        self._frames: Arrays = {}
        self._acted_on: Arrays = {}
        self._info: Mapping[str, Any] = {}
        self._obs: Any = None
        # Where `_obs` and `_info` are of the next episode already.
        self._has_restarted = np.zeros(self.copies, bool)
        self._has_stepped = False
        # Of the observations, if they are torch tensors, and of the actions, if they must be.
        self.device: Any = None
        self._action_device: Any = None

    def reset(self, seeds: list[int]) -> Arrays:
        # Every VectorEnv takes one integer, and not all take a list.
        return self._reset_all(seeds[0])

    def suspend(self, copies: np.ndarray) -> None:
        """A `VectorEnv` steps all of its environments or none."""

    def step(self, actions: np.ndarray) -> SimulatorStep:
        if self.ahead:
            obs, reward, terminated, truncated, info = self.ahead.popleft()
        else:
            obs, reward, terminated, truncated, info = self._step(self._codec.decode_batch(actions))
            self.newest = obs
        self._obs, self._info, acted = obs, info, ~self._resetting
        terminated = self._column(terminated, "terminated") != 0
        done = (terminated | (self._column(truncated, "truncated") != 0)) & acted
        has_reset = self._mode == AutoresetMode.SAME_STEP
        is_final = np.zeros_like(done) if has_reset else done
        frames = self._frames = self._observer.read_batch(obs, info, self.env, is_final)
        self._has_restarted = done & has_reset
        lost = None
        if has_reset and done.any():
            if (final := self._final_observations()) is not None:
                frames = overlay(frames, done, self._read_final(final, done))
            else:
                # Nothing is bootstrapped from a terminal observation, so the one before will do.
                frames = overlay(frames, done, {k: v[done] for k, v in self._acted_on.items()})
                lost = done & ~terminated
        reward = np.where(acted, self._column(reward, "the reward"), 0.0)
        episodes = EpisodeStep(reward, acted, done, terminated)
        executed = self._executed(acted)
        continuation = 1.0 - terminated
        if LEARNED_REWARD in info:
            reward, continuation = (
                info[LEARNED_REWARD] * acted,
                info[LEARNED_DISCOUNT] * continuation,
            )
        return SimulatorStep(frames, reward, continuation, done, acted, episodes, executed, lost)

    def agents(self, copies: np.ndarray) -> int:
        return 1

    def reported(self, copies: np.ndarray, keys: Sequence[str]) -> Reported:
        final = self._info.get(FINAL_INFO, {})
        is_used = len(final) and self._has_restarted[copies].any()
        return read_columns(final if is_used else self._info, copies, self.copies, keys) or (
            read_each([[self._last_info(copy)] for copy in copies.tolist()], keys)
        )

    def infos(self, copy: int) -> list[Info]:
        return [self._last_info(copy)]

    def returned(self, stream: int) -> tuple[Any, Mapping[str, Any]]:
        obs = self._final_observations() if self._has_restarted[stream] else self._obs
        if obs is None:
            raise InputError(
                "replay.hindsight: a VectorEnv that resets in the same step must give "
                'info["final_obs"]'
            )
        return item_of(obs, stream, self.copies), self._last_info(stream)

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        self._acted_on, first = self._next_frames(result.done, abandon)
        self._has_restarted = np.zeros(self.copies, bool)
        return self._acted_on, first

    def is_on_gpu(self) -> bool:
        """Whether its observations are tensors on a card. It may reset the environment."""
        if self.newest is None:
            self._reset_all(0)
        return self.device is not None and self.device.type != "cpu"

    @property
    def restarts_singly(self) -> bool:
        """Whether it can reset some copies alone, which a simulator with many agents need not."""
        return self._mode == AutoresetMode.DISABLED or getattr(self.env, "takes_reset_mask", False)

    @property
    def resets_within_the_step(self) -> bool:
        return self._mode == AutoresetMode.SAME_STEP

    def _next_frames(self, done: np.ndarray, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """Unless it `restarts_singly`, one abandoned episode restarts them all."""
        frames, first = self._frames, done
        if (due := done | abandon if self._mode == AutoresetMode.DISABLED else abandon).any():
            if not self.restarts_singly:
                return self._reset_all(None), np.ones(self.copies, bool)
            obs, info = calls.reset(self.env, options={"reset_mask": due.copy()})
            self._info, fresh = info, self._observer.read_batch(obs, info, self.env, ~due)
            frames = overlay(frames, due, {k: part[due] for k, part in fresh.items()})
        if self._mode == AutoresetMode.NEXT_STEP:
            first, self._resetting = self._resetting, done & ~due
        return frames, first | due

    def _step(self, actions: Any) -> Returned:
        """A simulator that gives tensors may take arrays, or only tensors. Its first step tells."""
        is_first, self._has_stepped = not self._has_stepped, True
        if self._action_device is None:
            try:
                return calls.step(self.env, actions)
            except (TypeError, AttributeError):
                if not is_first or self.device is None:
                    raise
                self._action_device = self.device
        as_tensor = partial(sys.modules["torch"].as_tensor, device=self._action_device)
        return calls.step(self.env, each_leaf(as_tensor, actions))

    def _last_info(self, copy: int) -> Mapping[str, Any]:
        info: Mapping[str, Any] = item_of(self._info, copy, self.copies)
        return (self._has_restarted[copy] and info.get(FINAL_INFO)) or info

    def _executed(self, acted: np.ndarray) -> dict[int, Any]:
        final = self._info.get(FINAL_INFO, {})
        may_be_final = not isinstance(final, Mapping) or EXECUTED_ACTION in final
        if EXECUTED_ACTION not in self._info and not may_be_final:
            return {}
        streams = acted if EXECUTED_ACTION in self._info else self._has_restarted
        infos = {stream: self._last_info(stream) for stream in np.flatnonzero(streams).tolist()}
        return {at: info[EXECUTED_ACTION] for at, info in infos.items() if EXECUTED_ACTION in info}

    def _final_observations(self) -> Any:
        return next((self._info[key] for key in FINAL_KEYS if key in self._info), None)

    def _column(self, values: Any, name: str) -> np.ndarray:
        column = as_array(values, np.dtype(np.float64), name).ravel()
        if len(column) != self.copies:
            raise InputError(
                f"the VectorEnv's step must give {self.copies} values for {name}, not {len(column)}"
            )
        return column

    def _read_final(self, final: Any, done: np.ndarray) -> Arrays:
        """Those of the copies that are `done`, from a whole batch or from an object for each."""
        is_one_by_one = isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object)
        if not (is_one_by_one or self._observer.spec.mask):
            rows = each_leaf(partial(_rows_of, done), final)
            return self._observer.read_batch(rows, {}, None, done[done])
        infos, observed = self._info.get(FINAL_INFO, {}), []
        for index in np.flatnonzero(done).tolist():
            obs, info = (item_of(batch, index, self.copies) for batch in (final, infos))
            observed.append(self._observer.read(obs, info or {}, None, is_final=True))
        return self._observer.encode(observed)

    def _reset_all(self, seed: int | None) -> Arrays:
        self._resetting = np.zeros(self.copies, bool)
        self.ahead.clear()
        self.newest, info = calls.reset(self.env, seed=seed)
        self._info, self._has_restarted = info, np.zeros(self.copies, bool)
        self.device = _device_of(self.newest)
        if self.is_on_gpu() or isinstance(self.env, ForeignBatch):
            self._action_device = self.device
        self._acted_on = self._observer.read_batch(self.newest, info, self.env, self._resetting)
        return self._acted_on


def _rows_of(which: np.ndarray, leaf: Any) -> np.ndarray:
    values = np.asarray(from_tensor(leaf))
    return values[which] if values.shape[:1] == which.shape else values


def _device_of(obs: Any) -> Any:
    while isinstance(obs, Mapping | tuple):
        obs = next(iter(obs.values() if isinstance(obs, Mapping) else obs), None)
    return obs.device if hasattr(obs, "detach") else None
