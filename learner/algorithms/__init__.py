"""The registry: each name is an algorithm and the defaults that it changes."""

import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from learner.settings import AlgorithmSettings, DDPGSettings, DQNSettings, SACSettings, TD3Settings

if TYPE_CHECKING:
    from learner.algorithm import Algorithm


class Lazy(NamedTuple):
    """Stands for an algorithm's class, which imports torch, with what a config must know of it."""

    reference: str
    Settings: type[AlgorithmSettings]
    actions: Literal["continuous", "discrete"]


class Entry:
    """An algorithm and its defaults, by section. It unpacks into those two."""

    def __init__(
        self, algorithm: "type[Algorithm] | Lazy", defaults: dict[str, dict[str, Any]]
    ) -> None:
        self._source = algorithm
        self.Settings, self.actions = algorithm.Settings, algorithm.actions
        self.defaults = defaults

    @property
    def algorithm(self) -> "type[Algorithm]":
        source = self._source
        return pkgutil.resolve_name(source.reference) if isinstance(source, Lazy) else source

    def __iter__(self) -> Iterator[Any]:
        return iter((self.algorithm, self.defaults))


TD3 = Lazy("learner.algorithms.td3:TD3", TD3Settings, "continuous")
SAC = Lazy("learner.algorithms.sac:SAC", SACSettings, "continuous")
DDPG = Lazy("learner.algorithms.ddpg:DDPG", DDPGSettings, "continuous")
DQN = Lazy("learner.algorithms.dqn:DQN", DQNSettings, "discrete")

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
    "td3": Entry(TD3, {"algo": {"tau": 0.03}}),
    "sac": Entry(SAC, {}),
    "ddpg": Entry(DDPG, {"algo": _DDPG}),
    "d3pg": Entry(DDPG, {"algo": _D3PG}),
    "d4pg": Entry(DDPG, {"algo": _D3PG | {"atoms": 51}}),
    "dqn": Entry(DQN, {"algo": _DQN}),
    "rainbow": Entry(DQN, {"algo": _RAINBOW, "replay": {"prioritized": True}}),
}
DEFAULT_FOR_ACTIONS = {"continuous": "sac", "discrete": "rainbow"}
