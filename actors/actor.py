"""The rollout worker."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Protocol

import numpy as np

from repertory.actors.adders import Adder
from repertory.actors.envs.environments import Environments
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.on_device import DeviceRollout
from repertory.actors.policy_state import Policy, PolicyState
from repertory.actors.realized import RealizedValue
from repertory.actors.restarts import Restarts
from repertory.protos.data import Rows, count_bytes, count_rows
from repertory.protos.spec import MASK

# A call to a shard costs as much as some thousand small transitions, and forming them is cheapest
# over many steps at once. Those with images are large.
MIN_ROWS_PER_SEND, MAX_ROWS_PER_SEND, STEPS_PER_SEND = 8192, 2**15, 32
BYTES_PER_SEND = 8 * 2**20


class Writer(Protocol):
    def write(self, rows: Rows) -> None: ...

    def has_room(self) -> bool: ...


class Actor:
    """Acts at random until it is given a `policy`."""

    def __init__(
        self, envs: Environments, explorer: Explorer, adder: Adder, writer: Writer
    ) -> None:
        self.envs = envs
        self.explorer = explorer
        self.policy: Policy | None = None
        self.restarts: Restarts | None = None
        # How many it has written, until the caller takes the count.
        self.rows = 0
        self._state = PolicyState(envs.size)
        self._adder = adder
        self._writer = writer
        self._unsent = 0
        envs.reset()
        self.realized = RealizedValue(envs.size)
        row_bytes = 2 * count_bytes(envs.obs) // envs.size
        wanted = min(max(MIN_ROWS_PER_SEND, STEPS_PER_SEND * envs.size), MAX_ROWS_PER_SEND)
        # A stack's frames travel once.
        self._bytes_per_send = BYTES_PER_SEND * min(envs.spec.frame_stack, 4)
        self._rows_per_send = max(1, min(wanted, self._bytes_per_send // row_bytes))

    def explore_with(self, explorer: Explorer) -> None:
        self.explorer = explorer
        vars(self).pop("_on_device", None)

    def step(self, env_steps: int, noise_scale: float = 1.0, most: float = math.inf) -> int | None:
        """Steps every environment once, at `env_steps` of the whole run. A simulator on a GPU makes
        several steps, as far as `most` env steps allow.

        Returns how many steps counted, or None if replay cannot take more yet.
        """
        if not self._writer.has_room():
            return None
        before = self.envs.env_steps
        for actions in self._actions(env_steps, noise_scale, most):
            step = self._state.follow((self.restarts or self.envs).step(actions))
            self._adder.add(step)
            self.realized.add(step)
            if np.count_nonzero(step.last):
                self.explorer.begin_episodes(step.last)
            self._unsent += self.envs.size
        if self._unsent >= self._rows_per_send:
            self.flush()
        return self.envs.env_steps - before

    def _actions(self, env_steps: int, noise_scale: float, most: float) -> Iterable[np.ndarray]:
        obs, explorer = self.envs.obs, self.explorer
        if self.policy is None:
            return [explorer.random_actions(obs.get(MASK))]
        if self._on_device:
            return self._on_device.play(self.policy, env_steps, noise_scale, most)
        chosen = self._state.act(self.policy, explorer.for_policy(obs), noise_scale)
        return [explorer.perturb(chosen, env_steps, noise_scale, obs.get(MASK))]

    @cached_property
    def _on_device(self) -> DeviceRollout | None:
        assert self.policy
        return DeviceRollout.if_possible(self.envs, self.policy, self.explorer)

    def flush(self, drain: bool = False) -> None:
        """Sends the finished transitions. With `drain`, the unfinished go too, shortened."""
        self._unsent = 0
        rows = self._adder.take(drain)
        self.rows += count_rows(rows)
        fitting = self._bytes_per_send * count_rows(rows) // max(1, count_bytes(rows))
        limit = 2 * max(1, min(self._rows_per_send, fitting))
        for start in range(0, count_rows(rows), limit):
            self._writer.write({name: part[start : start + limit] for name, part in rows.items()})
