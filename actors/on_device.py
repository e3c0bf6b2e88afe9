"""Acts on the GPU, for a simulator whose observations are tensors there."""

import math
import sys
from collections.abc import Iterator
from typing import Any, Protocol, Self, cast

import numpy as np

from repertory.actors.envs import calls
from repertory.actors.envs.action_codec import middle_and_radius
from repertory.actors.envs.encoding import ObservationEncoder, each_leaf, reach
from repertory.actors.envs.environments import Environments
from repertory.actors.envs.infos import SUCCESS_KEYS
from repertory.actors.envs.simulator import EXECUTED_ACTION
from repertory.actors.envs.vector import FINAL_INFO, FINAL_KEYS, VectorSimulator
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.policy_state import Policy
from repertory.protos.actions import BoxActions
from repertory.protos.data import count_bytes
from repertory.protos.support.errors import warn_once

CHUNK_STEPS, CHUNK_BYTES = 16, 256 * 2**20
# The key under which exploration noise travels to the card, beside the policy's own.
_ADDED = "added"


class MovablePolicy(Protocol):
    def on(self, device: Any) -> "MovablePolicy": ...

    def act_on_tensors(self, obs: dict[str, Any], noise_scale: float) -> Any: ...


class DeviceRollout:
    """Makes a chunk of steps on the card, and waits for it once.

    `Environments` then goes through those steps as it does through any others, so episodes, faults
    and transitions need no second implementation. Noise that lasts over steps starts afresh only
    with the chunk after an episode's end.
    """

    def __init__(
        self, envs: Environments, batch: VectorSimulator, explorer: Explorer | None
    ) -> None:
        self._batch, self._explorer, self._spec = batch, explorer, envs.spec
        self._torch = sys.modules["torch"]
        self._encoder = ObservationEncoder(envs.spec)
        self._box = box = cast(BoxActions, envs.spec.actions)
        self._middle, self._radius, self._low, self._high = self._upload(
            np.array([*middle_and_radius(box), box.low, box.high])
        )
        wanted = *FINAL_KEYS, FINAL_INFO, EXECUTED_ACTION, *SUCCESS_KEYS, *envs.info_keys
        self._info_keys = {*wanted, *(key.partition(".")[0] for key in wanted)}
        self._steps = max(1, min(CHUNK_STEPS, CHUNK_BYTES // count_bytes(envs.obs)))

    @classmethod
    def if_possible(
        cls, envs: Environments, policy: Policy, explorer: Explorer | None = None
    ) -> Self | None:
        if not (envs.batch and envs.batch.is_on_gpu()):
            return None
        spec, actions = envs.spec, envs.spec.actions
        obstacles = {
            "resets outside the step": not envs.batch.resets_within_the_step,
            "actions other than one Box of floats": (
                not isinstance(actions, BoxActions) or actions.is_rounded
            ),
            "categorical observations": any(leaf.sizes for leaf in spec.leaves),
            "env.frame_stack": spec.frame_stack > 1,
            "algo.memory": getattr(policy, "state_size", 0),
            "ε-greedy exploration": explorer and explorer.swaps_actions,
        }
        for cause in filter(obstacles.get, obstacles):
            warn_once(
                f"With {cause}, the policy acts on the CPU, and waits for each of the GPU's steps"
            )
            return None
        return cls(envs, envs.batch, explorer)

    def play(
        self, policy: Policy, env_steps: int = 0, noise_scale: float = 0.0, most: float = math.inf
    ) -> Iterator[np.ndarray]:
        """Yields each step's actions, with which the caller must then step its `Environments`."""
        batch, torch = self._batch, self._torch
        steps = math.ceil(min(self._steps, most / batch.copies))
        acting = cast(MovablePolicy, policy).on(batch.device)
        policy_share, noises = self._noises(steps, env_steps, noise_scale)
        results = []
        for step in range(steps):
            noise = {name: values[step] for name, values in noises.items()}
            actions = acting.act_on_tensors(self._frames() | noise, noise_scale)
            if _ADDED in noise:
                actions = (policy_share * actions + noise[_ADDED]).clamp(-1, 1)
            *returned, info = calls.step(batch.env, self._decoded(actions))
            batch.newest = returned[0]
            kept = {key: info[key] for key in info if str(key).lstrip("_") in self._info_keys}
            # The simulator writes its next step into the same tensors, so these queue before it.
            results.append(each_leaf(_to_host_later, (actions, (*returned, kept))))
        torch.cuda.current_stream(batch.device).synchronize()
        batch.ahead += (returned for _, returned in results)
        for actions, _ in results:
            if batch.ahead:  # A fault restarts the simulator, and the later steps are then void.
                yield actions.numpy().copy()

    def _noises(self, steps: int, env_steps: int, scale: float) -> tuple[float, dict[str, Any]]:
        """The factor on the policy's actions, and each kind of noise [steps, N, A]."""
        if (explorer := self._explorer) is None:
            return 1, {}
        policy_share, draws = 1.0, [explorer.for_policy({}) for _ in range(steps)]
        for draw in draws if explorer.adds_noise else ():
            policy_share, draw[_ADDED] = explorer.additive(env_steps, scale)
        return policy_share, {
            name: self._upload(np.array([draw[name] for draw in draws])) for name in draws[0]
        }

    def _frames(self) -> dict[str, Any]:
        """A NaN is found on the host. Until then it must not reach the simulator as an action."""
        torch, obs = self._torch, self._batch.newest
        leaves = [
            reach(obs, leaf.path, "obs").to(getattr(torch, leaf.dtype))
            for leaf in self._spec.leaves
        ]
        frames = self._encoder.encode(leaves, torch)
        return {name: part.nan_to_num(0, 0, 0) for name, part in frames.items()}

    def _decoded(self, actions: Any) -> Any:
        scaled = self._middle.addcmul(self._radius, actions).clamp(self._low, self._high)
        return scaled.to(getattr(self._torch, self._box.dtype)).reshape(-1, *self._box.shape)

    def _upload(self, array: np.ndarray) -> Any:
        pinned = self._torch.from_numpy(array.astype(np.float32)).pin_memory()
        return pinned.to(self._batch.device, non_blocking=True)


def _to_host_later(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    return value.detach().to("cpu", non_blocking=True, copy=True)
