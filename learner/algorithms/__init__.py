"""The registry: each name is an algorithm and the defaults that it changes."""

import pkgutil
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from repertory.learner.settings import (
    AlgorithmSettings,
    CloningSettings,
    CriticSettings,
    DDPGSettings,
    DQNSettings,
    HybridSACSettings,
    SACSettings,
    TD3Settings,
)
from repertory.protos.actions import ActionKind
from repertory.protos.spec import EnvSpec

if TYPE_CHECKING:
    from repertory.learner.algorithm import Algorithm


class Lazy(NamedTuple):
    """Stands for an algorithm's class, which imports torch, with what a config must know of it."""

    reference: str
    Settings: type[AlgorithmSettings]
    actions: ActionKind | Literal["any"]


class Entry:
    """An algorithm and its defaults, by section.

    A user's may extend the built-in one named `family`, and has `declared` some settings itself.
    """

    def __init__(
        self,
        algorithm: "type[Algorithm] | Lazy",
        defaults: dict[str, dict[str, Any]],
        family: str = "",
        declared: frozenset[str] = frozenset(),
    ) -> None:
        self.family, self.declared = family, declared
        self._source = algorithm
        self.Settings, self.actions = algorithm.Settings, algorithm.actions
        self.defaults = defaults

    @property
    def algorithm(self) -> "type[Algorithm]":
        source = self._source
        return pkgutil.resolve_name(source.reference) if isinstance(source, Lazy) else source

    def fits(self, spec: EnvSpec) -> bool:
        kind = spec.actions.kind
        takes_actions = self.actions in (kind, "any") or (kind, self.actions) == (
            "discrete",
            "mixed",
        )
        has_critic = issubclass(self.Settings, CriticSettings)
        return takes_actions and (has_critic or not spec.critic_only.leaves)


TD3 = Lazy("repertory.learner.algorithms.td3:TD3", TD3Settings, "continuous")
SAC = Lazy("repertory.learner.algorithms.sac:SAC", SACSettings, "continuous")
DDPG = Lazy("repertory.learner.algorithms.ddpg:DDPG", DDPGSettings, "continuous")
HYBRID_SAC = Lazy("repertory.learner.algorithms.hybrid_sac:HybridSAC", HybridSACSettings, "mixed")
DQN = Lazy("repertory.learner.algorithms.dqn:DQN", DQNSettings, "discrete")
CLONING = Lazy("repertory.learner.algorithms.cloning:Cloning", CloningSettings, "any")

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
# With several discrete actions, each one's exploration is noise in the others' returns. One-step
# returns keep that small, and a long average takes it out of the published policy.
_DECQN = _DQN | {"double": True, "dueling": True, "layer_norm": True, "average_rate": 0.002}
_DECQN |= {"tau": 0.02, "target_period": 1}
_RAINBOW = _DQN | {"double": True, "dueling": True, "noisy": True, "atoms": 51, "n_step": 3}

ALGORITHMS = {
    "td3": Entry(TD3, {"algo": {"tau": 0.03}}),
    "sac": Entry(SAC, {}),
    "ddpg": Entry(DDPG, {"algo": _DDPG}),
    "d3pg": Entry(DDPG, {"algo": _D3PG}),
    "d4pg": Entry(DDPG, {"algo": _D3PG | {"atoms": 51}}),
    "dqn": Entry(DQN, {"algo": _DQN}),
    "rainbow": Entry(DQN, {"algo": _RAINBOW, "replay": {"prioritized": True}}),
    "decqn": Entry(DQN, {"algo": _DECQN}),
    "hybrid-sac": Entry(HYBRID_SAC, {}),
    "bc": Entry(CLONING, {}),
}
# Each is the default for some environments.
DEFAULTS = ("sac", "dqn", "rainbow", "decqn", "hybrid-sac")
# Beyond this many, DecQN's one-step returns and long average take over.
MAX_DQN_OPTIONS = 64


def find_entry(name: str) -> Entry:
    """By a name in the registry, or by the `module:Class` of a user's own."""
    if name in ALGORITHMS:
        return ALGORITHMS[name]
    from repertory.learner.algorithms.users import (
        users_entry,  # It imports torch, as the user's class does.
    )

    return users_entry(name)


def default_algorithm(spec: EnvSpec, is_for_speed: bool) -> str:
    """The first algorithm that suits the action space. With fitted hyperparameters, DQN learns
    from a transition as much as Rainbow does, in little over half the time."""
    choices = spec.actions.choices
    suits_dqn = len(choices) == 1 and choices[0] <= MAX_DQN_OPTIONS
    names = (name for name in DEFAULTS if name not in ("dqn", "rainbow") or suits_dqn)
    name = next(name for name in names if ALGORITHMS[name].fits(spec))
    return "rainbow" if name == "dqn" and not is_for_speed else name
