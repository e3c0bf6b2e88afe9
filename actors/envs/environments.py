"""A batch of environments in Repertory's own terms, with its episodes accounted for."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from actors import heartbeat
from actors.envs.encoding import ActionDecoder, FrameStack, ObservationEncoder
from actors.envs.factory import make_env
from actors.envs.simulators import EnvList, SimulatorStep, VectorSimulator
from actors.envs.spaces import describe
from actors.settings import EnvSettings
from protos.data import Arrays
from protos.spec import EnvSpec

MAX_DROPS_IN_A_ROW = 5
# An episode that lasted this long shows that the environment mostly works.
HEALTHY_EPISODE_STEPS = 10_000
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class NonFiniteError(RuntimeError):
    """An environment keeps producing NaN or infinity."""


class Episode(NamedTuple):
    env: int
    total_reward: float
    length: int
    capped: bool


class Step(NamedTuple):
    """One step of N environments. Every array is [N, ...]."""

    obs: Arrays
    action: np.ndarray
    reward: np.ndarray
    continuation: np.ndarray  # 0 on termination, else 1 or the environment's own discount
    next_obs: Arrays
    valid: np.ndarray  # false for reset steps and faulty ones
    last: np.ndarray  # the episode went no further, for whatever reason
    dropped: np.ndarray  # the episode produced a value that is not finite


class Environments:
    """`count` environments, or the one `VectorEnv` that their factory returns.

    Finished episodes gather in `episodes`, and a line for each dropped one in `faults`, until
    the caller takes them. An episode is cut at `max_episode_steps`.
    """

    def __init__(
        self,
        settings: EnvSettings,
        count: int,
        rng: np.random.Generator,
        worker_index: int = 0,
        evaluation: bool = False,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        context: dict[str, Any] = {"worker_index": worker_index, "evaluation": evaluation}
        if render_mode:
            context["render_mode"] = render_mode
        envs: list = []
        while len(envs) < count and not (envs and isinstance(envs[0], VectorEnv)):
            heartbeat.beat()
            envs.append(make_env(settings, env_index=len(envs), seed=_seed(rng), **context))
        env = self._first = envs[0]
        self.fps: float | None = env.metadata.get("render_fps")
        self._simulator: EnvList | VectorSimulator
        if isinstance(env, VectorEnv):
            spaces = env.single_observation_space, env.single_action_space
            self.spec = describe(*spaces, settings.frame_stack)
            self._simulator = VectorSimulator(env, ObservationEncoder(self.spec))
        else:
            self.spec = describe(env.observation_space, env.action_space, settings.frame_stack)
            self._simulator = EnvList(envs, ObservationEncoder(self.spec))
        self.size = self._simulator.size
        self.obs: Arrays = {}
        self.episodes: list[Episode] = []
        self.faults: list[str] = []
        self._rng = rng
        self._decode = ActionDecoder(self.spec.actions)
        self._stack = FrameStack(settings.frame_stack)
        self._cap = max_episode_steps or np.inf
        self._returns = np.zeros(self.size)
        self._lengths = np.zeros(self.size, np.int64)
        self._drops = np.zeros(self.size, np.int64)

    def reset(self) -> None:
        frames = self._simulator.reset([_seed(self._rng) for _ in range(self.size)])
        self._returns[:] = self._lengths[:] = 0
        self.episodes.clear()
        self._observe(frames, np.ones(self.size, bool))

    def suspend(self, index: int) -> None:
        """Leaves one environment out of every step until `reset`, if the simulator can."""
        self._simulator.suspend(index)

    def step(self, actions: np.ndarray) -> Step:
        obs = self.obs
        result = self._simulator.step(self._decode(actions))
        next_obs = self._stack.peek(result.frames)
        self._lengths += result.acted
        dropped = self._find_faults(result)
        valid = result.acted & ~dropped
        self._returns += np.where(valid, result.reward, 0)
        ended = valid & (result.done | (self._lengths >= self._cap))
        for env in ended.nonzero()[0].tolist():
            total, length = float(self._returns[env]), int(self._lengths[env])
            self.episodes.append(Episode(env, total, length, not result.done[env]))
            self._drops[env] = 0
        frames, first = self._simulator.carry_on(result, dropped | (ended & ~result.done))
        last = result.done | first
        self._returns[last] = self._lengths[last] = 0
        self._observe(frames, first)
        reward, continuation = result.reward, result.continuation
        return Step(obs, actions, reward, continuation, next_obs, valid, last, dropped)

    def render(self) -> Any:
        """The first environment's picture, if it draws arrays."""
        if self._first.render_mode != "rgb_array":
            return None
        picture = self._first.render()
        return picture[0] if isinstance(picture, tuple | list) else picture

    def close(self) -> None:
        self._simulator.close()

    def _observe(self, frames: Arrays, first: np.ndarray) -> None:
        self._bad_start = np.zeros(self.size, bool)
        if np.count_nonzero(first) and (bad := _non_finite(frames, self.size)).any():
            # The next step drops these episodes. Until then the policy must not see NaN.
            self._bad_start = bad
            frames = {
                name: np.nan_to_num(part, posinf=0, neginf=0) for name, part in frames.items()
            }
        self.obs = self._stack.push(frames, first)

    def _find_faults(self, result: SimulatorStep) -> np.ndarray:
        # Nearly always all is well, so that is checked in bulk, by NumPy's cheapest calls.
        total = sum(map(abs, result.reward.tolist() + result.continuation.tolist()))
        floats = (part for part in result.frames.values() if part.dtype.kind == "f")
        is_finite = total <= _FLOAT32_MAX and all(
            np.count_nonzero(np.isfinite(part)) == part.size for part in floats
        )
        if is_finite and not np.count_nonzero(self._bad_start):
            return self._bad_start
        fields = {
            "first observation": self._bad_start,
            "observation": _non_finite(result.frames, self.size),
            "reward": ~(np.abs(result.reward) <= _FLOAT32_MAX),
            "discount": ~np.isfinite(result.continuation),
        }
        dropped: np.ndarray = np.logical_or.reduce(list(fields.values()))
        for env in np.flatnonzero(dropped):
            field = next(name for name, bad in fields.items() if bad[env])
            fault = f"env {env}, step {self._lengths[env]}: the {field} is NaN or infinite"
            self.faults.append(fault)
            healthy = self._lengths[env] >= HEALTHY_EPISODE_STEPS
            self._drops[env] = 0 if healthy else self._drops[env] + 1
            if self._drops[env] >= MAX_DROPS_IN_A_ROW:
                raise NonFiniteError(f"{fault}, in {MAX_DROPS_IN_A_ROW} episodes in a row")
        return dropped


def read_spec(settings: EnvSettings) -> EnvSpec:
    """Builds one environment, only to read its spaces."""
    with closing(Environments(settings, 1, np.random.default_rng(0))) as envs:
        return envs.spec


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31 - 2**16))  # Some simulators take only 32-bit seeds.


def _non_finite(frames: Arrays, size: int) -> np.ndarray:
    bad = np.zeros(size, bool)
    for part in frames.values():
        if part.dtype.kind == "f":
            bad |= ~np.isfinite(part).reshape(size, -1).all(axis=1)
    return bad
