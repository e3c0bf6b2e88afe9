"""Runs a policy on several streams, and keeps the state that it has for each."""

from typing import Protocol, cast

import numpy as np

from repertory.actors.envs.environments import Step
from repertory.protos.data import Arrays


class Policy(Protocol):
    """One with memory also has `state_size`, and is run through `act_with_state`."""

    def act(self, obs: Arrays, noise_scale: float = 0.0) -> np.ndarray:
        """`noise_scale` multiplies the policy's own randomness, if it has any."""
        ...


class StatefulPolicy(Policy, Protocol):
    """Its state [N, state_size] is all 0 at an episode's start, and ends with the last action."""

    state_size: int

    def act_with_state(
        self, obs: Arrays, state: np.ndarray, noise_scale: float = 0.0
    ) -> tuple[np.ndarray, np.ndarray]: ...


class PolicyState:
    """The recurrent state of a policy as it acts.

    For each step: `step = state.follow(envs.step(state.act(policy, envs.obs)))`.
    """

    def __init__(self, streams: int) -> None:
        self._streams = streams
        # Before the step and after it. None without memory.
        self._state: np.ndarray | None = None
        self._next: np.ndarray | None = None

    def act(self, policy: Policy, obs: Arrays, noise_scale: float = 0.0) -> np.ndarray:
        if not getattr(policy, "state_size", 0):
            return policy.act(obs, noise_scale)
        recurrent = cast(StatefulPolicy, policy)
        if self._state is None:
            self._state = np.zeros((self._streams, recurrent.state_size), np.float32)
        actions, self._next = recurrent.act_with_state(obs, self._state, noise_scale)
        return actions

    def follow(self, step: Step) -> Step:
        """Returns the step with the state that it began in."""
        if (state := self._next) is None:
            return step
        # Noise or an override may have changed the policy's own action.
        executed = step.action.reshape(self._streams, -1)
        state[:, -executed.shape[1] :] = executed
        state[step.last] = 0
        step, self._state = step._replace(state=self._state), state
        return step
