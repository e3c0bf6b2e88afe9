"""A policy as actors, the evaluator and users run it: NumPy in and out, on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from learner.algorithms import ALGORITHMS
from learner.recording.tape import Replay, find_target, record
from learner.scaling import ObservationScaler
from learner.settings import AlgorithmSettings
from protos.data import Arrays
from protos.spec import EnvSpec
from protos.support.errors import InputError


@contextmanager
def seeded_initializers(seed: int) -> Iterator[None]:
    """Modules draw their first weights from torch's global generator. This only borrows it."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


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
    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings, seed: int = 0) -> None:
        with seeded_initializers(seed):
            self.network = ALGORITHMS[settings.name].algorithm.Policy(spec, settings)
        self.network.requires_grad_(False).eval()
        self.scaler = ObservationScaler(spec, settings.normalize_obs)
        self._generator = torch.Generator().manual_seed(seed)
        self._tensors = prefixed(policy=self.network.state_dict(), scaler=self.scaler.tensors())

    def load(self, arrays: Arrays) -> None:
        load_tensors(self._tensors, arrays)

    def act(self, obs: Arrays, noise_scale: float = 0.0) -> np.ndarray:
        tensors = {name: torch.from_numpy(part) for name, part in obs.items()}
        return self._forward(tensors, noise_scale).numpy()

    def _forward(self, obs: dict[str, Tensor], noise_scale: float) -> Tensor:
        with torch.no_grad():
            return self.network.act(self.scaler(obs), noise_scale, self._generator)


class RolloutPolicy(ActingPolicy):
    """For one thread, and batches of one size. The built-in networks then run from a tape."""

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings, seed: int = 0) -> None:
        super().__init__(spec, settings, seed)
        self._is_built_in = settings.policy is None
        self._taped_scale: float | None = None
        self._inputs: Arrays = {}

    def act(self, obs: Arrays, noise_scale: float = 0.0) -> np.ndarray:
        if not self._is_built_in:
            return super().act(obs, noise_scale)
        if noise_scale == self._taped_scale:
            for name, part in obs.items():
                self._inputs[name][...] = part
            self._replay()
        else:
            self._record(obs, noise_scale)
        return self._actions.copy()

    def _record(self, obs: Arrays, noise_scale: float) -> None:
        self._inputs = {name: part.copy() for name, part in obs.items()}
        tensors = {name: torch.from_numpy(part) for name, part in self._inputs.items()}
        forward = partial(self._forward, tensors, noise_scale)
        self._replay: Replay[Tensor] = record(forward, find_target()[0])
        self._actions, self._taped_scale = self._replay.result.numpy(), noise_scale
