"""Turns steps into overlapping sequences with the policy's state, as in R2D2."""

import numpy as np

from repertory.actors.envs.environments import Step
from repertory.protos.data import Rows, concatenate
from repertory.protos.rows import SequenceLayout


class SequenceAdder:
    """An `Adder` of sequences, whose columns protos/rows.py describes.

    One starts with each episode, and then every half length, for as long as it adds a step that the
    one before did not reach. Each step keeps its n-step return.
    """

    def __init__(self, layout: SequenceLayout, gamma: float, streams: int) -> None:
        self._layout, self._gamma = layout, gamma
        # Of each stream: the steps that later sequences need, and where among them the next starts.
        self._steps: list[list[Step]] = [[] for _ in range(streams)]
        self._starts = [0] * streams
        self._finished: list[Rows] = []

    def add(self, step: Step) -> None:
        reach = self._layout.length + self._layout.n_step - 1
        flags = zip(step.valid.tolist(), step.last.tolist(), step.dropped.tolist(), strict=True)
        for stream, (is_valid, is_last, is_dropped) in enumerate(flags):
            steps = self._steps[stream]
            if is_dropped:
                steps.clear()
            if is_valid:
                steps.append(step)
            if is_last or is_dropped:
                self._finish(stream)
            elif len(steps) - self._starts[stream] >= reach:
                self._cut(stream)

    def take(self, drain: bool = False) -> Rows:
        for stream in range(len(self._steps)) if drain else ():
            self._finish(stream)
        rows, self._finished = self._finished, []
        return concatenate(rows or [{}])

    def _finish(self, stream: int) -> None:
        layout, steps = self._layout, self._steps[stream]
        # A later sequence's first steps are the last of the one before.
        while len(steps) - self._starts[stream] > layout.overlap * bool(self._starts[stream]):
            self._cut(stream)
        steps.clear()
        self._starts[stream] = 0

    def _cut(self, stream: int) -> None:
        """Makes the next sequence, and moves on by a stride."""
        layout, steps, start = self._layout, self._steps[stream], self._starts[stream]
        own = steps[start : start + layout.length + layout.n_step - 1]
        before = steps[start - layout.burn_in : start] if start else own[:1] * layout.burn_in
        padding = layout.observations - len(before) - len(own)
        observations = [step.obs for step in before + own] + [own[-1].next_obs] * padding
        actions = [step.action[stream] for step in before + own + own[-1:] * padding]
        state = (before + own)[0].state
        row = {
            f"obs.{name}": _along_time([obs[name][stream] for obs in observations])
            for name in observations[0]
        }
        row["action"] = np.array(actions)
        row["reward"], row["discount"] = self._returns(own, stream)
        row["state"] = np.zeros(layout.state_size, np.float32) if state is None else state[stream]
        row["has_past"] = np.array(bool(start), np.float32)
        row["steps"] = np.array(len(own), np.int64)
        self._finished.append({name: values[None] for name, values in row.items()})
        # At least one step stays before the start, so that 0 means the start of an episode.
        kept = max(layout.burn_in, 1)
        del steps[: start + layout.stride - kept]
        self._starts[stream] = kept

    def _returns(self, steps: list[Step], stream: int) -> np.ndarray:
        """[2, length]: each step's n-step reward, and its bootstrap factor."""
        length, n_step = self._layout.length, self._layout.n_step
        rewards, factors = np.zeros(length + n_step - 1), np.ones(length + n_step - 1)
        rewards[: len(steps)] = [step.reward[stream] for step in steps]
        factors[: len(steps)] = [self._gamma * step.continuation[stream] for step in steps]
        reward, discount = np.zeros(length), np.ones(length)
        for offset in range(n_step):
            reward += discount * rewards[offset : offset + length]
            discount *= factors[offset : offset + length]
        return np.array([reward, discount], np.float32)


def _along_time(parts: list[np.ndarray]) -> np.ndarray:
    """Images are joined by their channels, so that the buffer still holds each frame once."""
    return np.concatenate(parts) if parts[0].ndim == 3 else np.array(parts)
