"""The rollout worker."""

from typing import Protocol

import numpy as np

from repertory.actors.adders import Adder
from repertory.actors.envs.environments import Environments
from repertory.actors.envs.faults import StillnessWatch
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.policy_state import Policy, PolicyState
from repertory.protos.data import Rows, count_bytes, count_rows
from repertory.protos.spec import MASK

# A call costs the same up to a few hundred transitions, and those with images are large.
ROWS_PER_SEND = 512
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
        # How many it has written, until the caller takes the count.
        self.rows = 0
        self._state = PolicyState(envs.size)
        self._adder = adder
        self._writer = writer
        self._unsent = 0
        envs.reset()
        self._stillness = StillnessWatch(envs.spec, envs.obs)
        row_bytes = 2 * count_bytes(envs.obs) // envs.size
        self._rows_per_send = max(1, min(ROWS_PER_SEND, BYTES_PER_SEND // row_bytes))

    def step(self, env_steps: int, noise_scale: float = 1.0) -> int | None:
        """Steps every environment once, at `env_steps` of the whole run.

        Returns how many steps counted, or None if replay cannot take more yet.
        """
        if not self._writer.has_room():
            return None
        mask = self.envs.obs.get(MASK)
        if self.policy is None:
            actions = self.explorer.random_actions(mask)
        else:
            chosen = self._state.act(
                self.policy, self.explorer.for_policy(self.envs.obs), noise_scale
            )
            actions = self.explorer.perturb(chosen, env_steps, noise_scale, mask)
        step = self._state.follow(self.envs.step(actions))
        self._adder.add(step)
        self._stillness.observe(step.next_obs)
        if step.last.any():
            self.explorer.begin_episodes(step.last)
        self._unsent += self.envs.size
        if self._unsent >= self._rows_per_send:
            self.flush()
        return int(np.count_nonzero(step.valid))

    def flush(self, drain: bool = False) -> None:
        """Sends the finished transitions. With `drain`, the unfinished go too, shortened."""
        self._unsent = 0
        rows = self._adder.take(drain)
        self.rows += count_rows(rows)
        fitting = BYTES_PER_SEND * count_rows(rows) // max(1, count_bytes(rows))
        limit = 2 * max(1, min(ROWS_PER_SEND, fitting))
        for start in range(0, count_rows(rows), limit):
            self._writer.write({name: part[start : start + limit] for name, part in rows.items()})
