"""The registry: each name is an algorithm and the defaults that it changes."""

from typing import Any, NamedTuple

from learner.algorithm import Algorithm
from learner.algorithms import ddpg, dqn, sac, td3


class Entry(NamedTuple):
    algorithm: type[Algorithm]
    defaults: dict[str, dict[str, Any]]


# With one critic and one-step returns, only LayerNorm keeps values from running away.
_DDPG = {"n_step": 1, "critic_layer_norm": True}
_D3PG = {"n_step": 5, "max_grad_norm": 40}
_DQN: dict[str, Any] = {
    "n_step": 1,
    "tau": 1,
    "target_period": 25,
    "max_grad_norm": 5,
    "batch_size": 128,
    # An argmax jumps with every wobble of the values, so these publish a longer average.
    "average_rate": 0.01,
}
_RAINBOW = _DQN | {"double": True, "dueling": True, "noisy": True, "atoms": 51, "n_step": 3}

ALGORITHMS = {
    "td3": Entry(td3.TD3, {"algo": {"tau": 0.03}}),
    "sac": Entry(sac.SAC, {}),
    "ddpg": Entry(ddpg.DDPG, {"algo": _DDPG}),
    "d3pg": Entry(ddpg.DDPG, {"algo": _D3PG}),
    "d4pg": Entry(ddpg.DDPG, {"algo": _D3PG | {"atoms": 51}}),
    "dqn": Entry(dqn.DQN, {"algo": _DQN}),
    "rainbow": Entry(dqn.DQN, {"algo": _RAINBOW, "replay": {"prioritized": True}}),
}
DEFAULT_FOR_ACTIONS = {"continuous": "sac", "discrete": "rainbow"}
