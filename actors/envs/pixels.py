"""Shows the policy an environment's picture, in place of its observations."""

from typing import Any

import gymnasium as gym
import numpy as np

from repertory.actors.envs import masks
from repertory.actors.envs.dm_adapter import DmEnvAdapter
from repertory.protos.support.errors import InputError


class Pixels(gym.ObservationWrapper):
    """Gives RGB bytes [side, side, 3]. An action mask in the observation stays beside them."""

    def __init__(self, env: gym.Env, side: int) -> None:
        super().__init__(env)
        if env.render_mode != "rgb_array":
            raise InputError(
                "env.pixels needs an environment that draws, with render_mode rgb_array. A factory "
                "is given that as its parameter render_mode"
            )
        self._side = side
        space, picture = env.observation_space, gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        parts = space.spaces if isinstance(space, gym.spaces.Dict) else {}
        self._masks = {key: parts[key] for key in masks.KEYS if key in parts}
        self.observation_space = (
            gym.spaces.Dict({"pixels": picture, **self._masks}) if self._masks else picture
        )

    def observation(self, observation: Any) -> Any:
        picture = self._draw()
        if not self._masks:
            return picture
        return {"pixels": picture} | {key: observation[key] for key in self._masks}

    def _draw(self) -> np.ndarray:
        if isinstance(simulator := self.env.unwrapped, DmEnvAdapter):
            return simulator.sketch(self._side)
        picture: Any = self.env.render()
        if np.shape(picture)[2:] != (3,):
            raise InputError(
                f"env.pixels needs render() to give [height, width, 3], not {np.shape(picture)}"
            )
        return _resized(np.asarray(picture, np.uint8), self._side)


def _resized(picture: np.ndarray, side: int) -> np.ndarray:
    import torch  # Here, so that a process that only reads spaces can do without it.

    planes = torch.from_numpy(picture.copy()).permute(2, 0, 1)[None]
    planes = torch.nn.functional.interpolate(planes, side, mode="bilinear", antialias=True)
    return planes[0].permute(1, 2, 0).numpy()
