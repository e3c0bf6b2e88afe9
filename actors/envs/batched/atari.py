"""Atari games with the usual preprocessing (Mnih et al., 2015; Machado et al., 2018)."""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from repertory.actors.envs.batched.base import LEARNED_DISCOUNT, LEARNED_REWARD, Batch
from repertory.protos.support.errors import InputError

SIDE, FRAME_SKIP, FIRE = 84, 4, 1
# Sticky actions swallow one step in 256.
SERVING_STEPS = 3
# What ale-py's batched emulator can be told. Anything else needs its single environments.
_BATCHED_OPTIONS = {"game", "repeat_action_probability", "full_action_space"}


class Atari(Batch):
    """An observation is one grey frame, and a reward is the game's own. The learner gets only its
    sign, and takes a lost life for an end.

    FIRE is pressed at the start of each life, or a policy that never serves would wait for ever.
    """

    def __init__(
        self, env_id: str, num_envs: int, max_episode_steps: int | None = None, **kwargs: Any
    ) -> None:
        options: dict[str, Any] = {**gym.spec(env_id).kwargs, "frameskip": FRAME_SKIP, **kwargs}
        skip, most_frames = (
            options.pop("frameskip"),
            options.pop("max_num_frames_per_episode", None),
        )
        if (
            not isinstance(skip, int)
            or options.pop("obs_type", "rgb") != "rgb"
            or "continuous" in options
        ):
            raise InputError(
                "env.atari needs the screen, discrete actions and one number for frameskip"
            )
        self._env = _emulators(env_id, num_envs, skip, most_frames, options)
        screen = gym.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
        limit = max_episode_steps or (most_frames and most_frames // skip)
        actions = self._env.single_action_space
        super().__init__(num_envs, screen, actions, AutoresetMode.DISABLED, limit)
        self.metadata["render_fps"], self.render_mode = 60 / skip, options.get("render_mode")
        self._can_fire = _action_names(self._env)[FIRE] == "FIRE"
        self._lives, self._steps, self._life_steps = np.zeros((3, num_envs), np.int64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        frames, info = self._env.reset(seed=seed, options=options and dict(options))
        fresh = (options or {}).get("reset_mask", slice(None))
        self._lives[fresh] = info["lives"][fresh]
        self._steps[fresh] = self._life_steps[fresh] = 0
        return frames.reshape(-1, SIDE, SIDE), info

    def step(self, actions: Any) -> Any:
        actions = np.where((self._life_steps < SERVING_STEPS) & self._can_fire, FIRE, actions)
        frames, reward, terminated, truncated, info = self._env.step(actions)
        has_survived, self._lives[:] = info["lives"] >= self._lives, info["lives"]
        self._life_steps = (self._life_steps + 1) * has_survived
        self._steps += 1
        truncated = truncated | (self._steps >= (self.max_episode_steps or np.inf))
        info |= {LEARNED_REWARD: np.sign(reward), LEARNED_DISCOUNT: has_survived}
        return frames.reshape(-1, SIDE, SIDE), reward, terminated, truncated, info

    def render(self) -> Any:
        return self._env.render()

    def close_extras(self, **kwargs: Any) -> None:
        self._env.close()


def _emulators(
    env_id: str, count: int, skip: int, most_frames: int | None, options: dict[str, Any]
) -> Any:
    def single() -> gym.Env:
        env = gym.make(env_id, frameskip=1, max_num_frames_per_episode=most_frames, **options)
        return gym.wrappers.AtariPreprocessing(env, frame_skip=skip, screen_size=SIDE)

    if options.keys() - _BATCHED_OPTIONS or not most_frames:
        return SyncVectorEnv([single] * count, autoreset_mode=AutoresetMode.DISABLED)
    return AtariVectorEnv(
        num_envs=count,
        num_threads=1,
        frameskip=skip,
        max_num_frames_per_episode=most_frames,
        stack_num=1,
        reward_clipping=False,
        use_fire_reset=False,
        **options,
    )


def _action_names(env: Any) -> list[str]:
    if isinstance(env, SyncVectorEnv):
        return list(env.call("get_action_meanings")[0])
    return [action.name for action in env.ale.get_action_set()]
