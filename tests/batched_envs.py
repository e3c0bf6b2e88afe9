"""Stand-ins in the shapes of Isaac Lab, mjlab and ManiSkill."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

LIMIT = 7


def unbounded(size):
    return gym.spaces.Box(-np.inf, np.inf, (size,))


class Counters:
    """Each copy shows its number, its episode, its step and its last action, always in the same
    tensors. Every third copy terminates with a success on its fourth step. A step pays its number.
    """

    max_episode_length = LIMIT

    def __init__(self, num_envs=6, device="cpu", poisoned_step=None):
        self.num_envs, self.device, self.poisoned_step = num_envs, device, poisoned_step
        self.single_observation_space = gym.spaces.Dict(policy=unbounded(4), critic=unbounded(1))
        self.single_action_space = unbounded(1)
        self.shown = torch.zeros(num_envs, 4, device=device)
        self.shown[:, 0] = torch.arange(num_envs, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.obs, self.extras = {"policy": self.shown, "critic": self.shown[:, 2:3]}, {}
        self.steps = 0

    def restart(self, which):
        self.shown[:, 1] += which
        self.shown[:, 2:] = self.shown[:, 2:].masked_fill(which[:, None], 0)
        self.episode_length_buf *= ~which

    def reset(self, *, seed=None, options=None, env_ids=None):
        which = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        env_ids = (options or {}).get("env_idx", env_ids)
        which[slice(None) if env_ids is None else env_ids] = True
        self.restart(which)
        return self.obs, self.extras

    def advance(self, action):
        action = action.to(self.device)
        self.steps += 1
        self.episode_length_buf += 1
        self.shown[:, 2], self.shown[:, 3] = self.episode_length_buf, action[:, 0]
        if self.steps == self.poisoned_step:
            self.shown[1, 3:].fill_(math.nan)
        terminated = (self.shown[:, 0] % 3 == 0) & (self.episode_length_buf >= 4)
        self.extras["success"] = terminated
        return self.shown[:, 2].clone(), terminated, self.episode_length_buf >= LIMIT

    def step(self, action):
        reward, terminated, truncated = self.advance(action)
        if getattr(self.cfg, "compute_final_obs", False):
            self.extras["final_obs"] = {key: value.clone() for key, value in self.obs.items()}
        if getattr(self.cfg, "auto_reset", True):
            self.restart(terminated | truncated)
        return self.obs, reward, terminated, truncated, self.extras


class IsaacLab(Counters, gym.Env):
    is_vector_env = True

    def __init__(self, can_keep_final=False, **kwargs):
        super().__init__(**kwargs)
        self.cfg = SimpleNamespace(**{"compute_final_obs": False} if can_keep_final else {})
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)


def made_isaac_lab(**kwargs):
    return gym.wrappers.OrderEnforcing(IsaacLab(**kwargs))


@dataclass
class Box:
    shape: tuple
    dtype: str = "float32"
    low: float = -math.inf
    high: float = math.inf


@dataclass
class Dict:
    spaces: dict = field(default_factory=dict)


class MjLab(Counters):
    """No class of Gymnasium's, and nor are its spaces."""

    is_vector_env = True

    def __init__(self, auto_reset=True, **kwargs):
        super().__init__(**kwargs)
        self.cfg = SimpleNamespace(auto_reset=auto_reset)
        self.single_observation_space = Dict({"policy": Box((4,)), "critic": Box((1,))})
        self.single_action_space = Box((1,))


class ManiSkill(IsaacLab):
    is_vector_env = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.cfg = SimpleNamespace(auto_reset=False)


class ManiSkillVector(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, **kwargs):
        self._env = env = ManiSkill(**kwargs)
        env._max_episode_steps, self.num_envs, self.reset = LIMIT, env.num_envs, env.reset
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space

    @property
    def unwrapped(self):
        return self._env

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action)
        final = {key: value.clone() for key, value in obs.items()}
        self._env.restart(done := terminated | truncated)
        info = {"final_observation": final, "final_info": dict(info), "_final_info": done}
        return obs, reward, terminated, truncated, info | {"success": torch.zeros_like(done)}


class Reach(gym.Env):
    """Points that must go to the origin and stay there. Only the critic sees them without noise."""

    is_vector_env = True
    max_episode_length = 30

    def __init__(self, evaluation=False, num_envs=256, device="cpu"):
        self.num_envs, self.device = 16 if evaluation else num_envs, device
        self.single_observation_space = gym.spaces.Dict(policy=unbounded(2), critic=unbounded(2))
        self.single_action_space = unbounded(2)
        self.place = torch.zeros(self.num_envs, 2, device=device)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=device)

    def reset(self, *, seed=None, options=None):
        self.place.uniform_(-1, 1)
        self.episode_length_buf.zero_()
        return self._observe(), {}

    def step(self, action):
        self.place += 0.2 * action.to(self.device)
        self.episode_length_buf += 1
        reward, timed_out = -self.place.norm(dim=1), self.episode_length_buf >= 30
        self.place.copy_(
            torch.where(timed_out[:, None], 2 * torch.rand_like(self.place) - 1, self.place)
        )
        self.episode_length_buf *= ~timed_out
        return self._observe(), reward, torch.zeros_like(timed_out), timed_out, {}

    def _observe(self):
        return {"policy": self.place + 0.01 * torch.randn_like(self.place), "critic": self.place}
