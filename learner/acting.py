"""A policy as actors, the evaluator and users run it: NumPy in and out, on the CPU."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from repertory.learner.algorithms import find_entry
from repertory.learner.networks.memory import Memory, RecurrentPolicy
from repertory.learner.networks.pixels import EncodedPolicy, SharedEncoder
from repertory.learner.networks.users import import_networks
from repertory.learner.recording.python_values import users_modules
from repertory.learner.recording.tape import Replay, find_target, record
from repertory.learner.scaling import ObservationScaler
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.sizes import encoded, sequence_layout
from repertory.learner.torch_state import seeded_initializers, torch_defaults
from repertory.protos.data import Arrays
from repertory.protos.spec import MASK, NOISE, STATE, EnvSpec
from repertory.protos.support.errors import InputError


def load_tensors(tensors: dict[str, Tensor], arrays: Arrays) -> None:
    """Copies in place. If anything does not fit, nothing is copied."""
    for name in sorted(tensors.keys() | arrays.keys()):
        needed = list(tensors[name].shape) if name in tensors else "absent"
        stored = list(arrays[name].shape) if name in arrays else "absent"
        if needed != stored:
            raise InputError(
                f"the stored networks do not fit these settings: {name} is {stored} there and "
                f"{needed} here"
            )
    for name, tensor in tensors.items():
        tensor.copy_(torch.from_numpy(np.require(arrays[name], requirements=("C", "W"))))


def prefixed(**parts: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}.{name}": t for part, tensors in parts.items() for name, t in tensors.items()}


class ActingPolicy:
    """It reads only the parts that a policy may see, and an action mask if it is given one."""

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings, seed: int = 0) -> None:
        import_networks(settings)
        with torch_defaults(), seeded_initializers(seed):
            inner = encoded(spec, settings)
            self.network = find_entry(settings.name).algorithm.Policy(inner, settings)
            if settings.has_memory:
                self.network = RecurrentPolicy(Memory(spec, settings), self.network)
            elif inner is not spec:
                self.network = EncodedPolicy(SharedEncoder(spec, settings), self.network)
            self.scaler = ObservationScaler.for_settings(spec.seen, settings)
        self.network.requires_grad_(False).eval()
        layout = sequence_layout(spec, settings)
        self.state_size = layout.state_size if layout else 0
        self._parts = (*spec.shapes, MASK, NOISE, STATE)
        self._generator = torch.Generator().manual_seed(seed)
        self._tensors = prefixed(policy=self.network.state_dict(), scaler=self.scaler.tensors())

    def load(self, arrays: Arrays) -> None:
        load_tensors(self._tensors, arrays)

    def act(self, obs: Arrays, noise_scale: float = 0.0) -> np.ndarray:
        return self._run(obs, noise_scale)[0]

    def act_with_state(
        self, obs: Arrays, state: np.ndarray, noise_scale: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """For a policy with memory: the actions, and the next state [N, state_size]."""
        actions, next_state = self._run(obs | {STATE: state}, noise_scale)
        return actions, next_state

    def outputs(self, obs: dict[str, Tensor], noise_scale: float) -> tuple[Tensor, ...]:
        """The actions, and with memory the next state."""
        if isinstance(self.network, RecurrentPolicy):
            return self.network.act_with_state(self.scaler(obs), noise_scale, self._generator)
        return (self.network.act(self.scaler(obs), noise_scale, self._generator),)

    def _run(self, obs: Arrays, noise_scale: float) -> list[np.ndarray]:
        return [output.numpy() for output in self._forward(self._tensors_of(obs), noise_scale)]

    def _tensors_of(self, obs: Arrays) -> dict[str, Tensor]:
        return {name: torch.from_numpy(obs[name]) for name in self._parts if name in obs}

    def _forward(self, obs: dict[str, Tensor], noise_scale: float) -> tuple[Tensor, ...]:
        with torch_defaults(), torch.no_grad():
            return self.outputs(obs, noise_scale)


class RolloutPolicy(ActingPolicy):
    """For one thread, and batches of one size. The built-in networks then run from a tape.

    Users' own do not, since a tape would freeze the Python values that they read.
    """

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings, seed: int = 0) -> None:
        super().__init__(spec, settings, seed)
        self._is_built_in = settings.policy is None and not users_modules(self.network)
        self._taped_scale: float | None = None
        self._inputs: Arrays = {}

    def _run(self, obs: Arrays, noise_scale: float) -> list[np.ndarray]:
        if not self._is_built_in:
            return super()._run(obs, noise_scale)
        if noise_scale == self._taped_scale:
            for name, part in self._inputs.items():
                part[...] = obs[name]
            self._replay()
        else:
            self._record(obs, noise_scale)
        return [output.copy() for output in self._outputs]

    def _record(self, obs: Arrays, noise_scale: float) -> None:
        self._inputs = {name: obs[name].copy() for name in self._parts if name in obs}
        forward = partial(self._forward, self._tensors_of(self._inputs), noise_scale)
        with torch_defaults():
            self._replay: Replay[tuple[Tensor, ...]] = record(forward, find_target()[0])
        self._outputs = [output.numpy() for output in self._replay.result]
        self._taped_scale = noise_scale
