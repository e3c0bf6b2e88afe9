"""A checkpoint's critic, outside training."""

import numpy as np
import torch

from repertory.learner.networks.users import import_networks
from repertory.learner.parts import Parts
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.torch_state import torch_defaults
from repertory.protos.data import Arrays
from repertory.protos.spec import EnvSpec


class StoredCritic:
    """A checkpoint's critic. NumPy in and out, on the CPU. `state` is a learner's."""

    def __init__(self, spec: EnvSpec, settings: AlgorithmSettings, state: Arrays) -> None:
        import_networks(settings)
        with torch_defaults():
            self._parts = Parts(spec, settings, torch.device("cpu"), torch.Generator(), 0)
            self._parts.load(state, with_moments=False)
        for network in self._parts.networks:
            network.eval()

    def q(self, obs: Arrays, actions: np.ndarray) -> np.ndarray:
        """→ [N], in the environment's units."""
        parts = self._parts
        with torch_defaults(), torch.no_grad():
            scaled = parts.prepare({name: torch.from_numpy(part) for name, part in obs.items()})
            values = parts.algorithm.q(scaled, torch.from_numpy(actions))
            return parts.rewards.in_task_units(values).numpy()
