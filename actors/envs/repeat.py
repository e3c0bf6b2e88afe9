"""Action repeat: the policy decides once for several of the simulator's steps."""

from copy import deepcopy
from typing import Any

import gymnasium as gym

from repertory.actors.envs.dm_adapter import DISCOUNT
from repertory.actors.envs.infos import look_up
from repertory.actors.envs.simulator import EXECUTED_ACTION


class ActionRepeat(gym.Wrapper):
    """Sums the rewards of `times` steps, or of fewer if the episode ends, and `summed` in `info`.

    If any of them is overridden, the last override stands for all.
    """

    def __init__(self, env: gym.Env, times: int, summed: tuple[str, ...] = ()) -> None:
        super().__init__(env)
        self.times, self._summed = times, summed
        if fps := env.metadata.get("render_fps"):
            self.metadata = env.metadata | {"render_fps": fps / times}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        total: Any = 0.0
        discount, override = 1.0, {}
        sums: dict[str, Any] = {}
        for _ in range(self.times):
            # An environment may change its action in place.
            obs, reward, terminated, truncated, info = self.env.step(deepcopy(action))
            total = total + reward
            discount *= info.get(DISCOUNT, 1.0)
            if info.get(EXECUTED_ACTION) is not None:
                override = {EXECUTED_ACTION: deepcopy(info[EXECUTED_ACTION])}
            for key in self._summed:
                if (value := look_up(info, key)) is not None:
                    sums[key] = sums.get(key, 0) + value
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info | sums | override | {DISCOUNT: discount}
