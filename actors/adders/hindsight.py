"""Hindsight experience replay (Andrychowicz et al., 2017), with goals from the episode's future."""

import math
from typing import Any, NamedTuple

import numpy as np

from repertory.actors.adders import Adder
from repertory.actors.envs.encoding import ObservationEncoder
from repertory.actors.envs.environments import Environments, Step
from repertory.actors.envs.goals import GoalStep, find_goal_function
from repertory.actors.envs.infos import read_success
from repertory.protos.data import Arrays, Rows, concatenate, count_bytes, to_rows
from repertory.protos.spec import DESIRED_GOAL, EnvSpec
from repertory.protos.support.errors import InputError, warn_once

# A longer episode is relabelled in pieces, so that what waits for its end is bounded.
MAX_WAITING_STEPS, MAX_WAITING_BYTES = 1000, 256 * 2**20


class _Waiting(NamedTuple):
    step: Step  # of all streams
    goals: GoalStep  # of one


class HindsightAdder:
    """An `Adder` for hindsight experience replay. It gives the transitions of `real`, and each step
    `goals` more times, as if the aim had been a goal that was achieved then or later in its
    episode.

    Relabelled transitions span one step, since the actions that followed were chosen for another
    goal.
    """

    def __init__(
        self, real: Adder, envs: Environments, goals: int, gamma: float, rng: np.random.Generator
    ) -> None:
        self._real, self._goals, self._gamma, self._rng = real, goals, gamma, rng
        successes = _Successes()
        self._judges = [_Judge(env, successes) for env in envs.of_each_stream()]
        self._writer = _GoalWriter(envs.spec)
        self._waiting: list[list[_Waiting]] = [[] for _ in range(envs.size)]
        self._relabelled: list[Rows] = []
        envs.keeps_goals = True

    def add(self, step: Step) -> None:
        self._real.add(step)
        most = min(MAX_WAITING_STEPS, MAX_WAITING_BYTES / count_bytes(step.obs) / 2)
        for stream, waiting in enumerate(self._waiting):
            if step.dropped[stream]:
                waiting.clear()
            if step.valid[stream]:
                waiting.append(_Waiting(step, step.goals[stream]))
            if step.last[stream] or len(waiting) >= most:
                self._relabel(stream)

    def take(self, drain: bool = False) -> Rows:
        for stream in range(len(self._waiting)) if drain else ():
            self._relabel(stream)
        parts, self._relabelled = [self._real.take(drain), *self._relabelled], []
        return concatenate([part for part in parts if part] or [{}])

    def _relabel(self, stream: int) -> None:
        if not self._waiting[stream]:
            return
        steps, goal_steps = zip(*self._waiting[stream], strict=True)
        self._waiting[stream] = []
        times = np.arange(len(steps)).repeat(self._goals)
        futures = self._rng.integers(times, len(steps))
        judged = [
            self._judges[stream](
                goal_steps[time],
                step.reward[stream],
                step.continuation[stream],
                [goal_steps[future].achieved for future in own],
            )
            for time, (step, own) in enumerate(
                zip(steps, futures.reshape(len(steps), -1).tolist(), strict=True)
            )
        ]
        reward, continuation = np.array(judged, np.float64).reshape(-1, 2).T
        if not np.isfinite(reward).all():
            raise InputError(f"compute_reward gave {reward[~np.isfinite(reward)][0]}")
        goals = self._writer.encode([each.achieved for each in goal_steps])

        def aimed(observations: list[Arrays]) -> Arrays:
            parts = {
                name: np.array([obs[name][stream] for obs in observations])[times]
                for name in observations[0]
            }
            return self._writer.write(parts, [values[futures] for values in goals])

        self._relabelled.append(
            to_rows(
                obs=aimed([step.obs for step in steps]),
                action=np.array([step.action[stream] for step in steps])[times],
                reward=reward.astype(np.float32),
                discount=(self._gamma * continuation).astype(np.float32),
                next_obs=aimed([step.next_obs for step in steps]),
            )
        )


class _Successes:
    """Learns from real steps whether success ends an episode, and which rewards mean success."""

    def __init__(self) -> None:
        self._lowest_ending, self._highest_going_on = math.inf, -math.inf

    def observe(self, step: GoalStep, reward: float, continuation: float) -> None:
        if continuation:
            self._highest_going_on = max(self._highest_going_on, reward)
        elif read_success([step.info]):
            self._lowest_ending = min(self._lowest_ending, reward)

    def would_end(self, reward: float) -> bool:
        return reward >= self._lowest_ending > self._highest_going_on


class _Judge:
    """Says what a step would have earned for other goals, and whether it would have been the last.

    What the real goal does not explain, such as a crash and its penalty, holds for any goal.
    """

    def __init__(self, env: Any, successes: _Successes) -> None:
        if (reward := find_goal_function(env, "compute_reward")) is None:
            raise InputError("replay.hindsight: this copy of the environment has no compute_reward")
        self._reward, self._successes = reward, successes
        self._terminated = find_goal_function(env, "compute_terminated")

    def __call__(
        self, step: GoalStep, reward: float, continuation: float, goals: list[Any]
    ) -> list[tuple[float, float]]:
        """A reward and a continuation for each goal."""
        explained = self._reward(step, step.desired)
        is_explained = math.isclose(reward, explained, rel_tol=1e-4, abs_tol=1e-6)
        if not is_explained:
            warn_once(
                f"A step's reward was {reward:g} where compute_reward gives {explained:g}. "
                "Relabelled transitions keep the difference, which is right for a crash or a cost "
                "of acting. If it depends on the goal, move it into compute_reward",
                topic="goal reward",
            )
        rest = 0.0 if is_explained else reward - explained
        self._successes.observe(step, explained, continuation)
        if not continuation and self._ends(step, step.desired, explained):
            continuation = 1.0
        rewards = [self._reward(step, goal) for goal in goals]
        return [
            (own + rest, 0.0 if self._ends(step, goal, own) else continuation)
            for goal, own in zip(goals, rewards, strict=True)
        ]

    def _ends(self, step: GoalStep, goal: Any, reward: float) -> bool:
        if self._terminated:
            try:
                return bool(self._terminated(step, goal))
            except NotImplementedError:  # Gymnasium-Robotics' base class has one that only raises.
                self._terminated = None
        return self._successes.would_end(reward)


class _GoalWriter:
    """Puts goals in place of `desired_goal` in encoded observations, in every stacked frame."""

    def __init__(self, spec: EnvSpec) -> None:
        self._frames = spec.frame_stack
        leaves = [leaf for leaf in spec.leaves if leaf.path[0] == DESIRED_GOAL]
        self._places = [spec.place_of(leaf) for leaf in leaves]
        self._encoders = [
            ObservationEncoder(spec.model_copy(update={"leaves": (leaf,)})) for leaf in leaves
        ]

    def encode(self, goals: list[Any]) -> list[np.ndarray]:
        """N goals in the environment's form → [N, ...] for each of their arrays."""
        return [
            encoder.encode_each(
                [encoder.copy_leaves({DESIRED_GOAL: goal}) for goal in goals]
            ).popitem()[1]
            for encoder in self._encoders
        ]

    def write(self, obs: Arrays, goals: list[np.ndarray]) -> Arrays:
        """Changes `obs` in place."""
        for (name, columns), values in zip(self._places, goals, strict=True):
            count, _, *sides = obs[name].shape
            obs[name].reshape(count, self._frames, -1, *sides)[:, :, columns] = values[:, None]
        return obs
