"""An algorithm with its scalers and its published average: all that a checkpoint holds."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repertory.learner.acting import load_tensors, prefixed
from repertory.learner.algorithm import Batch, Context
from repertory.learner.algorithms import ALGORITHMS, find_entry
from repertory.learner.networks.layers import Observation
from repertory.learner.networks.memory import Memory
from repertory.learner.networks.pixels import SharedEncoder, randomly_shifted
from repertory.learner.scaling import ObservationScaler, RewardScaler
from repertory.learner.sequences import Sequences
from repertory.learner.settings import AlgorithmSettings, CriticSettings
from repertory.learner.sizes import encoded, sequence_layout
from repertory.learner.torch_state import seeded_initializers
from repertory.learner.trainable import Follower, Trainable
from repertory.protos.data import Arrays
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError

# Ends the stored name of a bare tensor, which may be infinite on purpose.
LOOSE = "loose"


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
            name: ObservationScaler.for_settings(layout, settings).to(device)
            for name, layout in layouts.items()
            if layout.leaves
        }
        layout = sequence_layout(spec, settings)
        rows_per_reward = -(-layout.observations // layout.stride) if layout else settings.n_step
        self.rewards = RewardScaler(settings.scale_rewards, rows_per_reward, device)
        self._spec, self._shift, self._generator = spec, settings.random_shift, generator
        self.encoder: Trainable | None = None
        self.sequences: Sequences | None = None
        lr = getattr(settings, "critic_lr", None) or settings.lr
        with seeded_initializers(seed):
            if layout:
                memory = Memory(spec, settings)
                self.encoder = Trainable(memory, settings, lr, device)
                self.sequences = Sequences(layout, memory, device)
            elif isinstance(settings, CriticSettings) and settings.shared_encoder:
                self.encoder = Trainable(SharedEncoder(spec, settings), settings, lr, device)
            inner = encoded(spec, settings)
            context = Context(inner, device, generator, self.rewards.scale, self.encoder)
            self.algorithm = find_entry(settings.name).algorithm(settings, context)
        if not isinstance(getattr(self.algorithm, "policy", None), Trainable):
            raise InputError(f"{settings.name} must keep its policy in self.policy, as a Trainable")
        self.average = Follower(self.algorithm.policy, settings.average_rate)
        # What is published of each network, by its place in an `ActingPolicy`.
        self.averages = {"policy": self.average}
        own = dict(_stored_parts(vars(self.algorithm)))
        if settings.name in ALGORITHMS:  # They keep only constants and aliases loose.
            own = {name: part for name, part in own.items() if not isinstance(part, _Loose)}
        shared = {"average": self.average, **self.scalers, "rewards": self.rewards}
        self._parts: dict[str, Any] = {**own, **shared}
        if self.encoder:
            average = Follower(self.encoder, settings.average_rate)
            self.averages = {"policy.head": self.average, "policy.encoder": average}
            self._parts |= {"encoder": self.encoder, "average_encoder": average}
        self.tensors = prefixed(**{name: part.tensors() for name, part in self._parts.items()})
        # On every learning rate, if they fall. A tensor, so that a recorded update follows it.
        self.lr_factor = None if settings.final_lr is None else torch.ones((), device=device)
        for trainable in self._parts.values():
            if isinstance(trainable, Trainable):
                trainable.lr_factor = self.lr_factor

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [p.module for p in self._parts.values() if isinstance(p, Trainable | Follower)]

    @property
    def published(self) -> dict[str, Tensor]:
        """What an `ActingPolicy` loads."""
        networks = {place: average.tensors() for place, average in self.averages.items()}
        return prefixed(**networks, scaler=self.scalers["scaler"].tensors())

    def batch(self, fields: dict[str, Any], weight: Tensor) -> Batch:
        """From rows as they are stored, by role, to what the algorithm takes."""
        fields = fields | {"reward": self.rewards(fields["reward"])}
        if self.sequences:
            return self.sequences.transitions(
                fields, weight, lambda obs: self._scale(self.augment(obs))
            )
        fields["obs"] = self.prepare(self.augment(fields["obs"]))
        with torch.no_grad():
            fields["next_obs"] = self.prepare(self.augment(fields["next_obs"]))
        return Batch(**fields, weight=weight)

    def augment(self, obs: Observation) -> Observation:
        images = self._spec.images if self._shift else ()
        shift = partial(randomly_shifted, reach=self._shift, generator=self._generator)
        return obs | {name: shift(obs[name]) for name in images}

    def prepare(self, obs: Observation) -> Observation:
        """From how it is stored to how the algorithm takes it."""
        return self.encoder(self._scale(obs)) if self.encoder else self._scale(obs)

    def _scale(self, obs: Observation) -> Observation:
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


class _Loose(NamedTuple):
    """A tensor or a plain module that an algorithm holds, as a part."""

    held: Tensor | torch.nn.Module

    def tensors(self) -> dict[str, Tensor]:
        held = self.held
        return {LOOSE: held.detach()} if isinstance(held, Tensor) else held.state_dict()


def _stored_parts(held: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Of an algorithm's attributes, also inside their lists and dicts."""
    for name, part in held.items():
        if hasattr(part, "tensors"):
            yield f"{prefix}{name}", part
        elif isinstance(part, Tensor | torch.nn.Module):
            yield f"{prefix}{name}", _Loose(part)
        elif isinstance(part, dict):
            yield from _stored_parts(part, f"{prefix}{name}.")
        elif isinstance(part, list | tuple):
            yield from _stored_parts({str(i): p for i, p in enumerate(part)}, f"{prefix}{name}.")


_COUNTERS = ("rng.", "updates")
