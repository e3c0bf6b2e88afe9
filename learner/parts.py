"""An algorithm with its scalers and its published average: all that a checkpoint holds."""

from collections.abc import Iterator
from functools import partial, reduce
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repertory.learner.acting import load_tensors, prefixed
from repertory.learner.algorithm import Batch, Context
from repertory.learner.algorithms import ALGORITHMS, find_entry
from repertory.learner.attributes import (
    LOOSE,
    FirstValues,
    Owners,
    fit_buffers,
    is_attribute,
    modules_of,
    set_attributes,
)
from repertory.learner.horizon import Horizon
from repertory.learner.networks.layers import Observation
from repertory.learner.networks.memory import Memory
from repertory.learner.networks.pixels import SharedEncoder, randomly_shifted
from repertory.learner.pessimism import Pessimism
from repertory.learner.rates import Rates
from repertory.learner.rewards import RewardScaler
from repertory.learner.scaling import ObservationScaler
from repertory.learner.sequences import Sequences
from repertory.learner.settings import AlgorithmSettings, CriticSettings
from repertory.learner.sizes import encoded, sequence_layout
from repertory.learner.torch_state import seeded_initializers
from repertory.learner.trainable import Follower, Trainable
from repertory.protos.data import Arrays
from repertory.protos.spec import TASK, EnvSpec
from repertory.protos.support.errors import InputError


class Parts:
    """Users' code may replace any attribute, so each is looked up by name when it is wanted."""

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
        self.horizon = Horizon(settings, device)
        self.rewards = RewardScaler(settings, self.horizon, rows_per_reward, device, spec.has_tasks)
        self._spec, self._shift, self._generator = spec, settings.random_shift, generator
        self.caution = torch.ones((), device=device)
        self.pessimism = Pessimism(settings, device)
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
            shares = self.caution, self.pessimism.share
            context = Context(inner, device, generator, self.rewards.scale, self.encoder, *shares)
            self.algorithm = find_entry(settings.name).algorithm(settings, context)
        if not isinstance(getattr(self.algorithm, "policy", None), Trainable):
            raise InputError(f"{settings.name} must keep its policy in self.policy, as a Trainable")
        self.rates = Rates(settings, device)
        self.average = Follower(self.algorithm.policy, self.rates.average)
        # What is published of each network, by its place in an `ActingPolicy`.
        self.averages = {"policy": self.average}
        self._shared: dict[str, Any] = {"average": self.average, **self.scalers}
        self._shared |= {"rewards": self.rewards, "horizon": self.horizon}
        self._shared |= {"pessimism": self.pessimism} if self.pessimism.adapts else {}
        if self.encoder:
            average = Follower(self.encoder, self.rates.average)
            self.averages = {"policy.head": self.average, "policy.encoder": average}
            self._shared |= {"encoder": self.encoder, "average_encoder": average}
        is_built_in = settings.name in ALGORITHMS  # They keep only constants and aliases loose.
        self._built = {
            path: part
            for path, part in _stored_parts(vars(self.algorithm))
            if not (is_built_in and isinstance(part, _Loose))
        }
        networks = settings.policy, getattr(settings, "critic", None)
        self.has_users_code = not is_built_in or any(networks)
        self._device = device
        self._first = FirstValues(self._owners)
        self._first_published = FirstValues(self._published_owners)
        self._adopt()

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Under the names that they are stored by."""
        return prefixed(**{name: part.tensors() for name, part in self._parts.items()})

    @property
    def networks(self) -> list[torch.nn.Module]:
        return [p.module for p in self._parts.values() if isinstance(p, Trainable | Follower)]

    @property
    def attributes(self) -> Arrays:
        """What else a checkpoint holds."""
        changed, parts = self._first.changed(self._owners), self._parts
        return {k: v for k, v in changed.items() if k.removesuffix(f".tensor.{LOOSE}") not in parts}

    @property
    def published(self) -> dict[str, Tensor]:
        """What an `ActingPolicy` loads, with `published_attributes`."""
        networks = {place: average.tensors() for place, average in self.averages.items()}
        return prefixed(**networks, scaler=self.scalers["scaler"].tensors())

    @property
    def published_attributes(self) -> Arrays:
        return self._first_published.changed(self._published_owners)

    @property
    def _parts(self) -> dict[str, Any]:
        own = {}
        for path, built in self._built.items():
            present = _part_at(vars(self.algorithm), path)
            own[".".join(map(str, path))] = built if present is None else present
        return own | self._shared

    @property
    def _owners(self) -> Owners:
        if not self.has_users_code:
            return {}
        owners = {"": self.algorithm}
        for name, part in self._parts.items():
            if isinstance(module := getattr(part, "module", None), torch.nn.Module):
                owners |= modules_of(name, module)
        return owners

    @property
    def _published_owners(self) -> Owners:
        averages = self.averages.items() if self.has_users_code else ()
        networks = (modules_of(place, average.leader.module) for place, average in averages)
        return {name: module for network in networks for name, module in network.items()}

    def finish_update(self, has_moved_policy: bool) -> None:
        if self.has_users_code:
            self._adopt()
        for average in self.averages.values() if has_moved_policy else ():
            average.follow()

    def _adopt(self) -> None:
        """Of networks that have been built, or built again, and weights that have been moved."""
        self.average.leader = self.algorithm.policy
        for name, part in self._parts.items():
            if isinstance(part, Trainable | Follower):
                part.weights.gather()
                self.rates.govern(name, part)

    def batch(self, fields: dict[str, Any], weight: Tensor) -> Batch:
        """From transitions as they are stored, by role, to what the algorithm takes."""
        discount = self.horizon(fields["discount"])
        if (tasks := fields["obs"].pop(TASK, None)) is not None:
            fields.get("next_obs", {}).pop(TASK, None)
            tasks = tasks[:, -1]  # [B], or [B, 1] for sequences, each of which is of one episode.
        reward = self.rewards(fields["reward"], discount, tasks)
        fields = fields | {"reward": reward, "discount": discount}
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
        owners = self._owners
        fit_buffers(owners, state, self._device)
        self._fit_loose_tensors(state)
        tensors = self.tensors
        shared = {
            name
            for name in tensors.keys() & state.keys()
            if with_moments or (name.startswith(_OPTIONAL) and ".optimizer." not in name)
        }

        def is_wanted(name: str) -> bool:
            is_apart = ".optimizer." in name or name.startswith(_COUNTERS + _OPTIONAL)
            return name in shared or not (is_apart or is_attribute(name))

        arrays = {name: array for name, array in state.items() if is_wanted(name)}
        load_tensors({name: t for name, t in tensors.items() if is_wanted(name)}, arrays)
        set_attributes(owners, state, self._device)
        self.algorithm.reapply_settings()

    def trained_elements(self) -> Arrays:
        parts = self._parts.items()
        return {
            name: each.trained_elements() for name, each in parts if isinstance(each, Trainable)
        }

    def _fit_loose_tensors(self, state: Arrays) -> None:
        """The algorithm may have replaced one by one of another shape."""
        held = vars(self.algorithm)
        for name in (path[0] for path in self._built if isinstance(held.get(path[0]), Tensor)):
            array = state.get(f"{name}.{LOOSE}")
            if array is not None and array.shape != held[name].shape:
                held[name] = torch.tensor(array, device=self._device)


class _Loose(NamedTuple):
    """A tensor or a plain module that an algorithm holds, as a part."""

    held: Tensor | torch.nn.Module

    @property
    def module(self) -> torch.nn.Module | None:
        return None if isinstance(self.held, Tensor) else self.held

    def tensors(self) -> dict[str, Tensor]:
        held = self.held
        return {LOOSE: held.detach()} if isinstance(held, Tensor) else held.state_dict()


def _as_part(value: Any) -> Any:
    if hasattr(value, "tensors"):
        return value
    return _Loose(value) if isinstance(value, Tensor | torch.nn.Module) else None


def _stored_parts(held: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Of an algorithm's attributes, also inside their lists and dicts, each with its keys."""
    for key, value in held.items() if isinstance(held, dict) else enumerate(held):
        if (part := _as_part(value)) is not None:
            yield (*path, key), part
        elif isinstance(value, dict | list | tuple):
            yield from _stored_parts(value, (*path, key))


def _part_at(held: Any, path: tuple[Any, ...]) -> Any:
    try:
        return _as_part(reduce(getitem, path, held))
    except (LookupError, TypeError):
        return None


_COUNTERS = ("rng.", "updates")
# Parts that the stored run may have had or not, whatever this one has.
_OPTIONAL = ("horizon.", "behavior.", "pessimism.")
