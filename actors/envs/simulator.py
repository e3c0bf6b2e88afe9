"""The interface behind which separate, vector and multi-agent environments are all stepped."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from repertory.actors.envs.infos import Info, Reported
from repertory.protos.data import Arrays

# The key of `info` with the action that was really taken, where something overrode the policy.
EXECUTED_ACTION = "executed_action"


class EpisodeStep(NamedTuple):
    """What one step did to the episodes of E environments. Every array is [E]."""

    reward: np.ndarray  # of all its agents together, and 0 where it has not acted
    acted: np.ndarray
    done: np.ndarray
    terminated: np.ndarray


class SimulatorStep(NamedTuple):
    """What one step did to N streams. Every array is [N, ...]."""

    frames: Arrays  # at a stream's end, its true final observation
    reward: np.ndarray
    continuation: np.ndarray  # 0 on termination, else 1 or the environment's own discount
    done: np.ndarray
    acted: np.ndarray  # false where the step only reset the environment, or left it out
    episodes: EpisodeStep
    executed: dict[int, Any]  # by stream, in the environment's own form
    # Where a truncated episode's final observation is lost, if anywhere.
    lost: np.ndarray | None = None


class Simulator(Protocol):
    """Steps `copies` environments. Each has `streams_each` streams of experience, side by side:
    one, or one for each agent."""

    copies: int
    streams_each: int

    def reset(self, seeds: list[int]) -> Arrays: ...

    def suspend(self, copies: np.ndarray) -> None:
        """Leaves these environments [E] out of every step until `reset`, if that can be done."""

    def step(self, actions: np.ndarray) -> SimulatorStep:
        """Takes internal actions."""

    def agents(self, copies: np.ndarray) -> np.ndarray | int:
        """How many have taken part in the episodes of these environments, given by index."""

    def reported(self, copies: np.ndarray, keys: Sequence[str]) -> Reported:
        """What the latest `info` of these environments says."""

    def infos(self, copy: int) -> list[Info]:
        """That of each of its agents, from its latest step, or after `carry_on`, its reset."""

    def returned(self, stream: int) -> tuple[Any, Mapping[str, Any]]:
        """The observation and `info` of a stream that has just acted, until `carry_on`."""

    def carry_on(self, result: SimulatorStep, abandon: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """Starts the episodes that are due, and new ones in place of those to `abandon` [E].

        Returns the frames to act on next, and which streams [N] begin with them.
        """


def overlay(frames: Arrays, where: np.ndarray, replacements: Arrays) -> Arrays:
    frames = {name: part.copy() for name, part in frames.items()}
    for name, part in frames.items():
        part[where] = replacements[name]
    return frames
