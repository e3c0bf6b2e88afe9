"""Goal environments: their `compute_reward`, and whether their wrappers let it be trusted."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from repertory.actors.envs import calls
from repertory.actors.envs.multi_agent import is_multi_agent, known_agents
from repertory.actors.envs.observer import item_of
from repertory.actors.envs.wrappers import layers
from repertory.protos.spec import ACHIEVED_GOAL, DESIRED_GOAL, EnvSpec, Goals
from repertory.protos.support.errors import warn_once

# Steps at random in which a wrapper may show that it changes rewards or goals.
TRIAL_STEPS = 32
_PASSIVE_LAYERS = (
    SyncVectorEnv,
    gym.wrappers.TimeLimit,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
)


class GoalStep(NamedTuple):
    """The goals and the `info` that one step returned, in the environment's own form."""

    achieved: Any
    desired: Any
    info: Mapping[str, Any]

    @classmethod
    def copied_from(cls, obs: Mapping[str, Any], info: Mapping[str, Any]) -> "GoalStep":
        """Copies, because environments may write their next step into the same objects."""
        own = {key: v.copy() if isinstance(v, np.ndarray) else v for key, v in info.items()}
        return cls(deepcopy(obs[ACHIEVED_GOAL]), deepcopy(obs[DESIRED_GOAL]), own)


class GoalFunction:
    """An environment's `compute_reward` or `compute_terminated`, for one step at a time.

    Gymnasium-Robotics asks that they take single goals, and Stable-Baselines3 that they take
    batches. One that fails on the first gets batches of one.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._needs_batches = False

    def __call__(self, step: GoalStep, goal: Any) -> float:
        if not self._needs_batches:
            try:
                return self._as_number(self._function(step.achieved, goal, step.info))
            except (IndexError, KeyError, TypeError, ValueError):
                self._needs_batches = True
                return self(step, goal)
        return self._as_number(self._function(*(np.array([x]) for x in (step[0], goal, step[2]))))

    def reads_goal(self, step: GoalStep) -> bool:
        achieved, info = (np.array([x]) if self._needs_batches else x for x in step[::2])
        try:
            self._function(achieved, goal := _WatchedGoal(), info)
        except Exception:
            return True
        return goal.is_read

    def _as_number(self, value: Any) -> float:
        return calls.as_number(value, getattr(self._function, "__name__", "a goal"))


def find_goal_function(env: Any, name: str) -> GoalFunction | None:
    """That of the outermost layer that has one."""
    owner = _owner(env, name)
    return None if owner is None else GoalFunction(getattr(owner, name))


def assess_goals(env: Any, spec: EnvSpec) -> Goals:
    """Whether hindsight replay can be used. It may step the environment."""
    owner = _owner(env, "compute_reward")
    if not _has_goals(env):
        if owner is None or not _has_goals(owner):
            return Goals(
                False, f"the observation is not a Dict with {ACHIEVED_GOAL} and {DESIRED_GOAL}"
            )
        hider = [layer for layer in _outside(env, owner) if not _has_goals(layer)][-1]
        return Goals(True, f"{type(hider).__name__} hides the goals")
    if spec.is_multi_agent:
        return Goals(True, "it cannot go with many agents")
    if not any(leaf.path[0] == DESIRED_GOAL for leaf in spec.leaves):
        return Goals(True, f"env.ignore hides {DESIRED_GOAL}")
    if owner is None:
        return Goals(True, "the environment has no compute_reward(achieved, desired, info)")
    if change := _first_change(env, owner):
        return Goals(True, f"{change}, and has no compute_reward of its own to match")
    if _ignores_goals(owner):
        return Goals(
            True,
            "compute_reward ignores the goals that it is given, and so would give every new "
            "goal the old reward",
        )
    return Goals(True)


class _WatchedGoal:
    """Stands for a goal, and notes whether it is read."""

    is_read = False

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        self.is_read = True
        raise TypeError


def _ignores_goals(owner: Any) -> bool:
    """Whether `compute_reward` pays the same for reaching a goal as for missing it, and does not
    even read it. One that reads it may only want more than the goal, such as a low speed."""
    reward = GoalFunction(owner.compute_reward)
    calls.reset(owner, seed=0)
    owner.action_space.seed(0)
    for _ in range(TRIAL_STEPS):
        obs, _, terminated, truncated, info = calls.step(owner, owner.action_space.sample())
        if isinstance(owner, VectorEnv):
            obs, info = (item_of(each, 0, owner.num_envs) for each in (obs, info))
        step = GoalStep.copied_from(obs, info)
        if reward(step, step.achieved) != reward(step, step.desired):
            return False
        if np.any(terminated) or np.any(truncated):
            calls.reset(owner)
    if reward.reads_goal(step):
        warn_once(
            f"In {TRIAL_STEPS} random steps, compute_reward has paid the same for the achieved "
            "goal as for the desired one. Hindsight replay needs it to go by the goal that it is "
            "given"
        )
        return False
    return True


def _owner(env: Any, name: str) -> Any:
    # Not `hasattr`, which some wrappers pass on to what they wrap.
    for layer in layers(env):
        if name in vars(layer) or hasattr(type(layer), name):
            return layer if callable(getattr(layer, name)) else None
    return None


def _outside(env: Any, owner: Any) -> list[Any]:
    """The layers around `owner`, from the outermost in."""
    each = list(layers(env))
    return each[: [layer is owner for layer in each].index(True)]


def _has_goals(env: Any) -> bool:
    if is_multi_agent(env):
        space = env.observation_space(known_agents(env)[0])
    else:
        space = getattr(env, "single_" * isinstance(env, VectorEnv) + "observation_space")
    return isinstance(space, gym.spaces.Dict) and {ACHIEVED_GOAL, DESIRED_GOAL} <= set(space)


def _first_change(env: Any, owner: Any) -> str | None:
    """Which wrapper returns other rewards or goals than the layer inside it."""
    wrappers = [layer for layer in _outside(env, owner) if type(layer) not in _PASSIVE_LAYERS]
    if not wrappers:
        return None
    returned: dict[int, dict[str, np.ndarray]] = {}
    for layer in (*wrappers, owner):
        layer.step = _noting(layer, returned)
    calls.reset(env, seed=0)
    env.action_space.seed(0)
    for _ in range(TRIAL_STEPS):
        returned.clear()
        *_, terminated, truncated, _ = calls.step(env, env.action_space.sample())
        inner = returned.get(id(owner), {})
        for layer in wrappers[::-1] if inner else ():
            for name, values in returned[id(layer)].items():
                # Of a batch, the first copy's come first.
                if not _begins_with(values, inner.get(name, values)):
                    return f"{type(layer).__name__} changes the {name}"
        if np.any(terminated) or np.any(truncated):
            calls.reset(env)
    return None


def _noting(layer: Any, returned: dict[int, dict[str, np.ndarray]]) -> Callable[[Any], Any]:
    step = layer.step
    is_batch = isinstance(layer, VectorEnv)
    space = layer.observation_space

    def noting_step(action: Any) -> Any:
        obs, reward, terminated, truncated, _ = result = step(action)
        returned[id(layer)] = {"rewards": np.array(reward, np.float64).ravel()}
        # A batch may show the next episode's first observation already.
        if _has_goals(layer) and not (is_batch and np.any(terminated | truncated)):
            for key in ACHIEVED_GOAL, DESIRED_GOAL:
                flat = gym.spaces.flatten(space[key], obs[key])
                returned[id(layer)][key] = np.array(flat, np.float64)
        return result

    return noting_step


def _begins_with(values: np.ndarray, first: np.ndarray) -> bool:
    # Close is enough, since a wrapper may only have changed the dtype.
    return len(values) >= len(first) and np.allclose(values[: len(first)], first, 1e-5, 1e-6)
