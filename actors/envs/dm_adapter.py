"""Presents a `dm_env.Environment` as a Gymnasium one."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from repertory.protos.support.errors import InputError

# The key in `info` of a step's own discount, which multiplies γ.
DISCOUNT = "repertory.discount"


def is_dm_env(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("observation_spec", "action_spec", "step", "reset"))


class DmEnvAdapter(gym.Env):
    """A dm_env environment as a Gymnasium one. dm_env has no way to seed an environment, so its
    factory must."""

    def __init__(self, env: Any) -> None:
        self._env, self._has_drawn = env, False
        self.step_limit = getattr(env, "_step_limit", None)  # dm_control's
        self.observation_space = _space(env.observation_spec())
        self.action_space = _space(env.action_spec(), is_action=True)
        if hasattr(env, "physics"):  # dm_control's
            self._camera = 0 if env.physics.model.ncam else -1
            self.render_mode = "rgb_array"
            self.metadata = {"render_fps": 1 / env.control_timestep()}

    def render(self) -> Any:
        return self._draw()

    def sketch(self, side: int) -> np.ndarray:
        """A small picture without shadows or reflections, which take most of a CPU's time."""
        plain = {"shadow": False, "reflection": False}
        return self._draw(height=side, width=side, render_flag_overrides=plain)

    def _draw(self, **options: Any) -> np.ndarray:
        self._has_drawn = True
        return self._env.physics.render(camera_id=self._camera, **options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._env.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._env.step(action)
        discount = 1.0 if step.discount is None else float(step.discount)
        terminated = step.last() and discount == 0
        truncated = step.last() and not terminated
        return step.observation, step.reward or 0.0, terminated, truncated, {DISCOUNT: discount}

    def close(self) -> None:
        self._env.close()
        # dm_control would free its OpenGL context at Python's exit, and fail there.
        if self._has_drawn:
            self._env.physics.free()


def _space(spec: Any, is_action: bool = False) -> gym.Space:
    if isinstance(spec, Mapping):
        return gym.spaces.Dict([(key, _space(child, is_action)) for key, child in spec.items()])
    if isinstance(spec, tuple | list):
        return gym.spaces.Tuple([_space(child, is_action) for child in spec])
    if hasattr(spec, "num_values"):
        return gym.spaces.Discrete(int(spec.num_values))
    dtype = np.dtype(spec.dtype)
    if dtype.kind not in "biuf":
        raise InputError(f"the dm_env spec {spec} is not numeric")
    if hasattr(spec, "minimum"):
        if is_action and dtype.kind in "iu" and spec.shape == ():
            return gym.spaces.Discrete(
                int(spec.maximum - spec.minimum) + 1, start=int(spec.minimum)
            )
        low, high = (np.full(spec.shape, bound, dtype) for bound in (spec.minimum, spec.maximum))
        return gym.spaces.Box(low, high, dtype=dtype.type)
    if dtype.kind == "b" or dtype == np.uint8:
        return gym.spaces.Box(0, 1 if dtype.kind == "b" else 255, spec.shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, spec.shape, np.float64)
