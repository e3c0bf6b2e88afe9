"""An algorithm with its scalers and its published average: all that a checkpoint holds."""

from typing import Any

import torch
from torch import Tensor

from learner.acting import load_tensors, prefixed
from learner.algorithm import Context
from learner.algorithms import ALGORITHMS
from learner.networks.layers import Observation
from learner.scaling import ObservationScaler, RewardScaler
from learner.settings import AlgorithmSettings
from learner.torch_state import seeded_initializers
from learner.trainable import Follower, Trainable
from protos.data import Arrays
from protos.spec import EnvSpec


class Parts:
    """`tensors` has every one of their tensors, under the name that it is stored by."""

    def __init__(
        self,
        spec: EnvSpec,
        settings: AlgorithmSettings,
        device: torch.device,
        generator: torch.Generator,
        seed: int,
    ) -> None:
        layouts = {"scaler": spec.seen, "critic_scaler": spec.critic_only}
        self.scalers = {
            name: ObservationScaler(layout, settings.normalize_obs).to(device)
            for name, layout in layouts.items()
            if layout.leaves
        }
        self.rewards = RewardScaler(settings.scale_rewards, settings.n_step, device)
        context = Context(spec, device, generator, self.rewards.scale)
        with seeded_initializers(seed):
            self.algorithm = ALGORITHMS[settings.name].algorithm(settings, context)
        self.average = Follower(self.algorithm.policy, settings.average_rate)
        own = {name: p for name, p in vars(self.algorithm).items() if hasattr(p, "tensors")}
        shared = {"average": self.average, **self.scalers, "rewards": self.rewards}
        self._parts: dict[str, Any] = own | shared
        self.tensors = prefixed(**{name: part.tensors() for name, part in self._parts.items()})

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [p.module for p in self._parts.values() if isinstance(p, Trainable | Follower)]

    @property
    def published(self) -> dict[str, Tensor]:
        """What an `ActingPolicy` loads."""
        return prefixed(policy=self.average.tensors(), scaler=self.scalers["scaler"].tensors())

    def scale(self, obs: Observation) -> Observation:
        for scaler in self.scalers.values():
            obs = scaler(obs)
        return obs

    def load(self, state: Arrays, with_moments: bool) -> None:
        """From a learner's state. New `optimizer_kwargs` may add a moment, which then stays at
        zero, or drop one."""
        shared = self.tensors.keys() & state.keys() if with_moments else ()

        def is_wanted(name: str) -> bool:
            return name in shared or not (".optimizer." in name or name.startswith(_COUNTERS))

        arrays = {name: array for name, array in state.items() if is_wanted(name)}
        for name in arrays:
            owner, is_moment, _ = name.partition(".optimizer.")
            if is_moment:
                arrays[name] = self._parts[owner].without_frozen(arrays[name])
        load_tensors({name: t for name, t in self.tensors.items() if is_wanted(name)}, arrays)
        self.algorithm.reapply_settings()


_COUNTERS = ("rng.", "updates")
