"""Ten products to keep in stock, with an integer order of 0 to 20 for each.

repertory train --env inventory:Inventory --time-limit 300
python inventory.py    # prints the return of the best base-stock policy
"""

from typing import Any

import gymnasium as gym
import numpy as np

MEAN_DEMAND = np.linspace(3, 12, 10)
HOLDING_COST, SHORTAGE_COST = 1.0, 5.0
MAX_ORDER, MAX_STOCK, DAYS = 20, 40, 50


class Inventory(gym.Env):
    """Orders arrive before the day's Poisson demand. Demand that is not met is lost."""

    observation_space = gym.spaces.Box(0, MAX_STOCK, MEAN_DEMAND.shape)

    def __init__(self, as_box: bool = False) -> None:
        box = gym.spaces.Box(0, MAX_ORDER, MEAN_DEMAND.shape, np.int64)
        self.action_space = box if as_box else gym.spaces.MultiDiscrete(box.high + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.stock, self.day = self.np_random.integers(10, size=len(MEAN_DEMAND)), 0
        self.sold = self.demanded = 0
        return self.stock.astype(np.float32), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        available = np.minimum(self.stock + action, MAX_STOCK)
        demand = self.np_random.poisson(MEAN_DEMAND)
        sold = np.minimum(available, demand)
        self.stock, self.day = available - sold, self.day + 1
        self.sold, self.demanded = self.sold + sold.sum(), self.demanded + demand.sum()
        cost = HOLDING_COST * self.stock.sum() + SHORTAGE_COST * (demand - sold).sum()
        info = {"fill_rate": self.sold / self.demanded}
        return self.stock.astype(np.float32), -cost, False, self.day == DAYS, info


def base_stock_return(episodes: int = 1000) -> float:
    """Ordering up to the newsvendor quantile of each product's demand is optimal here."""
    samples = np.random.default_rng(0).poisson(MEAN_DEMAND, (100_000, len(MEAN_DEMAND)))
    share = SHORTAGE_COST / (SHORTAGE_COST + HOLDING_COST)
    levels = np.quantile(samples, share, axis=0, method="inverted_cdf")
    env, total = Inventory(), 0.0
    for seed in range(episodes):
        env.reset(seed=seed)
        for _ in range(DAYS):
            total += env.step((levels - env.stock).clip(0, MAX_ORDER).astype(int))[1]
    return total / episodes


if __name__ == "__main__":
    print(f"{base_stock_return():.1f}")
