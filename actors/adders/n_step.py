"""Turns steps into n-step transitions, many at a time."""

from typing import Any

import numpy as np

from repertory.actors.envs.environments import Step
from repertory.protos.data import Arrays, Rows, to_rows
from repertory.protos.stacks import FrameSharer, Stacks
from repertory.protos.support.settings import ReturnSettings


class RewardStandardizer:
    """Standardises by the mean and deviation of all rewards so far, these included."""

    def __init__(self) -> None:
        self._count = 0
        self._mean = 0.0
        self._squares = 0.0

    def __call__(self, rewards: np.ndarray, valid: np.ndarray) -> np.ndarray:
        if valid.any():
            before = rewards[valid] - self._mean
            self._count += len(before)
            self._mean += before.sum() / self._count
            self._squares += before @ (rewards[valid] - self._mean)
        deviation = np.sqrt(max(self._squares, 0) / max(self._count, 1))
        return (rewards - self._mean) / max(deviation, 1e-8)


class NStepAdder:
    """An `Adder` of n-step transitions.

    Each valid step starts one window, which closes after n steps or at a cut.

    A cut is the end of an episode or of a segment. `add` only buffers: `take` does the
    arithmetic for all buffered steps at once. With `shares_frames`, byte images come as `Stacks`.
    """

    def __init__(self, settings: ReturnSettings, envs: int, shares_frames: bool = False) -> None:
        self._settings = settings
        self._sharer = FrameSharer() if shares_frames else None
        self._standardize = RewardStandardizer() if settings.standardize_rewards else None
        self._segment_steps = np.zeros(envs, np.int64)
        self._steps: list[Step] = []
        self._cuts: list[np.ndarray] = []
        self._open: list[np.ndarray] = []  # windows that have not been sent or dropped

    def add(self, step: Step) -> None:
        if self._standardize:
            step = step._replace(reward=self._standardize(step.reward, step.valid))
        if sharer := self._sharer:
            sharer.begin_step()
            obs, next_obs = (
                {name: sharer.share(part) for name, part in each.items()}
                for each in (step.obs, step.next_obs)
            )
            step = step._replace(obs=obs, next_obs=next_obs)
        if np.count_nonzero(step.dropped):
            self._drop_episodes(step.dropped)
        cut = step.last
        if self._cuts and np.count_nonzero(cut):
            # A stream that ends with no transition, as when its final observation is lost, ends
            # with the step before.
            self._cuts[-1] = self._cuts[-1] | (cut & ~step.valid)
        if self._settings.segments:
            self._segment_steps += step.valid
            cut = cut | (self._segment_steps % self._settings.n_step == 0)
        self._steps.append(step)
        self._cuts.append(cut)
        self._open.append(step.valid.copy())

    def take(self, drain: bool = False) -> Rows:
        """The transitions whose windows have closed. `drain` closes the others early."""
        if not self._steps:
            return {}
        steps, n = self._steps, self._settings.n_step
        cuts, is_open = np.array(self._cuts), np.array(self._open)  # [T, N]
        cuts[-1] |= drain
        rewards = np.array([step.reward for step in steps])
        factors = self._settings.stored_gamma * np.array([step.continuation for step in steps])

        times = np.arange(len(steps))[:, None]
        next_cut = np.minimum.accumulate(np.where(cuts, times, len(steps))[::-1])[::-1]
        ends = np.minimum(times + n - 1, next_cut)
        ready = is_open & (ends < len(steps))
        start, env = np.nonzero(ready)
        end = ends[ready]

        reward, discount = np.zeros(len(start)), np.ones(len(start))
        for offset in range(min(n, len(steps))):
            inside = np.flatnonzero(start + offset <= end)
            at = start[inside] + offset, env[inside]
            reward[inside] += discount[inside] * rewards[at]
            discount[inside] *= factors[at]

        is_open &= ~ready
        keep = int(is_open.any(axis=1).argmax()) if is_open.any() else len(steps)
        self._steps, self._cuts, self._open = steps[keep:], self._cuts[keep:], list(is_open[keep:])
        if not len(start):
            return {}
        return to_rows(
            obs=_gather([step.obs for step in steps], start, env),
            action=np.array([step.action for step in steps])[start, env],
            reward=reward.astype(np.float32),
            discount=discount.astype(np.float32),
            next_obs=_gather([step.next_obs for step in steps], end, env),
        )

    def _drop_episodes(self, envs: np.ndarray) -> None:
        for step, is_open in zip(self._steps[::-1], self._open[::-1], strict=True):
            envs = envs & ~step.last
            is_open &= ~envs


def _gather(observations: list[Arrays], times: np.ndarray, envs: np.ndarray) -> Arrays:
    def gather(parts: list[Any]) -> Any:
        if isinstance(parts[0], Stacks):
            return Stacks(gather([part.frames for part in parts]), parts[0].sides)
        return np.array(parts)[times, envs]

    return {name: gather([obs[name] for obs in observations]) for name in observations[0]}
