"""What an algorithm is given, and what it must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from repertory.learner.networks import PolicyNetwork
from repertory.learner.networks.layers import Observation
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.trainable import Trainable
from repertory.protos.actions import ActionKind
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError

Metrics = dict[str, Tensor]


class Batch(NamedTuple):
    """A batch of transitions, with a field for each role in their `Schema`. Observations and
    rewards are already scaled."""

    obs: Observation
    action: Tensor  # internal, as protos/actions.py has it
    reward: Tensor  # [B]
    discount: Tensor  # [B]
    next_obs: Observation
    weight: Tensor  # [B] importance weights

    def with_bonus(self, next_bonus: Tensor) -> "Batch":
        """Also pays `next_bonus` [B] in the next state, as for its entropy."""
        return self._replace(reward=torch.addcmul(self.reward, self.discount, next_bonus))


class Due(NamedTuple):
    """The parts of an update that do not run every time."""

    policy: bool
    targets: bool


class Outcome(NamedTuple):
    priorities: Tensor  # [B] the critic's loss before weighting
    metrics: Metrics  # scalars; `q` is in scaled rewards


@dataclass(frozen=True)
class Context:
    spec: EnvSpec
    device: torch.device
    generator: torch.Generator
    reward_scale: Tensor
    # With `algo.shared_encoder` or `algo.memory`: what has made the batch's features. It must be
    # `upstream` of the network that learns values.
    encoder: Trainable | None = None
    # How much to distrust actions that the data lack: 1 offline, and towards 0 as live data come.
    caution: Tensor = field(default_factory=lambda: torch.ones(()))
    # How far the lower of two critics counts, from 1 down to 0 for their mean.
    pessimism: Tensor = field(default_factory=lambda: torch.ones(()))

    def noise_like(self, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor).normal_(generator=self.generator)


class Algorithm(ABC):
    """Attributes that are tensors or modules, or have a `tensors()` method, are saved in
    checkpoints under their names."""

    Settings: ClassVar[type[AlgorithmSettings]]
    Policy: ClassVar[type[PolicyNetwork]]  # built from the spec and the settings
    actions: ClassVar[ActionKind | Literal["any"]]  # one for mixed actions takes discrete ones too

    policy: Trainable
    policy_period = 1

    @abstractmethod
    def __init__(self, settings: Any, context: Context) -> None: ...

    @abstractmethod
    def update(self, batch: Batch, due: Due) -> Outcome:
        """One update. It is replayed from a recording, which is faster, if it changes only tensors,
        in place, and never reads a tensor's value in Python."""

    def q(self, obs: Observation, action: Tensor) -> Tensor:
        """The learned value [B] of each action, in scaled rewards."""
        raise InputError(f"{type(self).__name__} has no method `q` to give values")

    def follow_settings(self, settings: Any) -> None:  # noqa: B027
        """Takes settings that have changed in a live run, by changing tensors in place."""

    def reapply_settings(self) -> None:  # noqa: B027
        """Once stored tensors are loaded, resets those that a setting decides, in place."""

    def calibrate(self, reward: Tensor, discount: Tensor) -> None:  # noqa: B027
        """Sees unscaled warm-up data [N] once, before the first update. A built-in update has
        been recorded by then, so there this changes only tensors, in place."""
