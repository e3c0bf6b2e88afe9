"""EnvPool's tasks, by name."""

import ctypes
import warnings
from copy import deepcopy
from ctypes.util import find_library
from typing import Any

import envpool
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from repertory.actors.envs.batched.base import Batch
from repertory.protos.support.errors import InputError, nearest

# A task without a limit has the largest 32-bit integer for one.
_NO_LIMIT = 2**31 - 1


class Pool(Batch):
    """It steps on one thread, since each actor has one core."""

    takes_reset_mask = True

    def __init__(self, name: str, num_envs: int, seed: int, **kwargs: Any) -> None:
        name = _find(name)
        known = envpool.make_spec(name).config._fields
        for key in kwargs.keys() - set(known):
            if not key.startswith(("render_", "from_pixels")):
                raise InputError(f"env.kwargs: {name} takes no {key!r}. It has: {', '.join(known)}")
        if kwargs.get("render_mode") or kwargs.get("from_pixels"):
            _load_opengl(name)
        options = {"num_threads": 1} | kwargs
        self._pool = pool = envpool.make_gymnasium(name, num_envs=num_envs, seed=seed, **options)
        if pool.is_async:
            raise InputError("env.kwargs: EnvPool's batch_size is not supported. Use more actors")
        if pool.config["max_num_players"] > 1:
            raise InputError(f"env.id: {name} has several players, which EnvPool tasks may not")
        with warnings.catch_warnings(action="ignore"):  # Of bounds that are cast to float32.
            own = _mended(pool.single_observation_space), pool.single_action_space
        limit = pool.config["max_episode_steps"]
        super().__init__(
            num_envs, *own, AutoresetMode.NEXT_STEP, limit if limit < _NO_LIMIT else None
        )
        self.render_mode = pool.render_mode
        self.episode_length_buf = np.zeros(num_envs, np.int64)
        # The copies whose clocks may be ahead of EnvPool's, and those that ours has just truncated.
        self._is_first = np.zeros(num_envs, bool)
        self._cut = np.empty(0, np.int32)
        self._newest: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The seed was fixed when the pool was made."""
        if (mask := (options or {}).get("reset_mask")) is None:
            self.episode_length_buf[:], self._is_first[:], self._cut = 0, True, self._cut[:0]
            obs, info = self._pool.reset()
        else:
            copies = mask.nonzero()[0].astype(np.int32)
            self._is_first[copies], self._cut = False, self._cut[~mask[self._cut]]
            obs, info = deepcopy(self._newest)
            for batch, values in zip((obs, info), self._pool.reset(copies), strict=True):
                _put(batch, copies, values)
        self._newest = obs, info
        return obs, info

    def step(self, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = self._pool.step(actions)
        if len(cut := self._cut):
            _put(obs, cut, self._pool.reset(cut)[0])
            reward[cut] = terminated[cut] = truncated[cut] = 0
            self._cut = cut[:0]
        if self.max_episode_steps and self._is_first.any():
            self.episode_length_buf += 1
            self._is_first &= ~(terminated | truncated)
            is_due = self._is_first & (self.episode_length_buf >= self.max_episode_steps)
            self._is_first &= ~is_due
            self._cut, truncated = is_due.nonzero()[0].astype(np.int32), truncated | is_due
        self._newest = obs, info
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return tuple(self._pool.render())

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()


def _find(name: str) -> str:
    known = envpool.list_all_envs()
    if name in known:
        return name
    if versions := [each for each in known if each.rpartition("-v")[0] == name]:
        return str(max(versions))
    hint = f" Did you mean: `{near}`?" if (near := nearest(name, known)) else ""
    raise InputError(f"env.id: EnvPool has no {name!r}.{hint}")


def _load_opengl(name: str) -> None:
    """EnvPool's MuJoCo draws with a library that is loaded already, or else ends the process."""
    if library := find_library("OSMesa") or find_library("EGL"):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    elif "mujoco" in envpool.registration.registry.specs[name][0]:
        raise InputError(f"to draw, {name} needs the system package libosmesa6 or libegl1")


def _mended(space: Any) -> Any:
    """Where EnvPool means no lower bound, it may give the smallest positive number."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _mended(child) for key, child in space.items()})
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        low = np.where(space.low == np.finfo(space.low.dtype).tiny, -np.inf, space.low)
        return spaces.Box(low.astype(space.low.dtype), space.high, dtype=space.low.dtype.type)
    return space


def _put(batch: Any, copies: np.ndarray, values: Any) -> None:
    if isinstance(batch, dict):
        for key, part in batch.items():
            _put(part, copies, values[key])
    else:
        batch[copies] = values
