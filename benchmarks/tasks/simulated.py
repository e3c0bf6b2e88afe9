"""Tasks that any revision can import, since this folder alone is put on its path."""

import time
from typing import Any

import gymnasium as gym

POOL_TASK, SLEEP_S = "Acrobot-v1", 0.02


def pool(seed: int, evaluation: bool, copies: int) -> Any:
    """For a revision that does not know EnvPool by name."""
    import envpool

    return envpool.make_gymnasium(
        POOL_TASK, num_envs=10 if evaluation else copies, num_threads=1, seed=seed
    )


class Sleepy(gym.Wrapper):
    """Pendulum, as if its simulator were on another machine."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(SLEEP_S)
        return super().step(action)
