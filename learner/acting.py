"""A policy as actors, the evaluator and users run it: NumPy in and out, on the CPU."""

import numpy as np
import torch
from torch import Tensor

from repertory.learner.algorithms import find_entry
from repertory.learner.attributes import fit_buffers, is_attribute, modules_of, set_attributes
from repertory.learner.networks.memory import Memory, RecurrentPolicy
from repertory.learner.networks.pixels import EncodedPolicy, SharedEncoder
from repertory.learner.networks.users import import_networks
from repertory.learner.recording.reach import is_users
from repertory.learner.recording.recorded import Recorded
from repertory.learner.recording.tape import CPU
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

    def __init__(
        self, spec: EnvSpec, settings: AlgorithmSettings, seed: int = 0, device: torch.device = CPU
    ) -> None:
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
        self._generator = torch.Generator(device).manual_seed(seed)
        self._origin, self._device = (spec, settings, seed), device
        self.network.to(device)
        self.scaler.to(device)
        self._loaded: Arrays = {}
        self._twin: ActingPolicy | None = None

    def seed(self, seed: int) -> None:
        """Of what it draws as it acts."""
        self._generator.manual_seed(seed)

    def on(self, device: torch.device) -> "ActingPolicy":
        """The same policy on a simulator's card, for `act_on_tensors`."""
        twin = self._twin = self._twin or ActingPolicy(*self._origin, device)
        if twin._loaded is not self._loaded:
            twin.load(self._loaded)
        return twin

    def act_on_tensors(self, obs: dict[str, Tensor], noise_scale: float) -> Tensor:
        return self._forward({name: obs[name] for name in self._parts if name in obs}, noise_scale)[
            0
        ]

    def load(self, arrays: Arrays) -> None:
        owners = modules_of("policy", self.network)
        fit_buffers(owners, arrays, self._device)
        tensors = prefixed(policy=self.network.state_dict(), scaler=self.scaler.tensors())
        load_tensors(tensors, {name: a for name, a in arrays.items() if not is_attribute(name)})
        set_attributes(owners, arrays, self._device)
        self._loaded = arrays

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
    """For one thread, and batches of one size. With `graphs`, built-in networks are compiled.

    Users' own act eagerly: to watch their Python state at every step would cost as much.
    """

    def __init__(
        self, spec: EnvSpec, settings: AlgorithmSettings, seed: int = 0, graphs: bool = True
    ) -> None:
        super().__init__(spec, settings, seed)
        is_theirs = settings.policy or any(is_users(type(m)) for m in self.network.modules())
        is_wanted = graphs and not is_theirs
        self.recorded = Recorded(self._on_inputs, self._generator, is_wanted, "Policies")
        self._noise_scale: float | None = None
        self._inputs: Arrays = {}
        self._outputs: tuple[Tensor, ...] = ()

    def load(self, arrays: Arrays) -> None:
        super().load(arrays)
        if any(map(is_attribute, arrays)):  # A recording has taken the old ones as constants.
            self._noise_scale = None

    def _run(self, obs: Arrays, noise_scale: float) -> list[np.ndarray]:
        if not self.recorded.enabled:
            return super()._run(obs, noise_scale)
        if noise_scale == self._noise_scale:
            for name, part in self._inputs.items():
                part[...] = obs[name]
            outputs = self.recorded(noise_scale)
        else:
            self._inputs = {name: obs[name].copy() for name in self._parts if name in obs}
            self._input_tensors, self._noise_scale = self._tensors_of(self._inputs), noise_scale
            outputs = self.recorded.start(noise_scale)
        if outputs is not self._outputs:  # A replay gives the same tensors each time.
            self._outputs, self._arrays = outputs, [output.numpy() for output in outputs]
        return [array.copy() for array in self._arrays]

    def _on_inputs(self, noise_scale: float) -> tuple[Tensor, ...]:
        return self._forward(self._input_tensors, noise_scale)
