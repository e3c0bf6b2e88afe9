"""Environments as users write them: with masks, nested actions, many agents, and mistakes."""

import random
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from pettingzoo import ParallelEnv

UNIT = spaces.Box(-1, 1, (1,))
ACTIONS = {
    "discrete": spaces.Discrete(5, start=-2),
    "multi": spaces.MultiDiscrete([[2, 3], [3, 4]], start=[[0, -1], [5, 0]]),
    "bits": spaces.MultiBinary(3),
    "integers": spaces.Box(np.int16([-2, 0]), np.int16([2, 3]), dtype=np.int16),
    "rounded": spaces.Box(-100, 1000, (2,), np.int32),
    "boxes": spaces.Dict(arm=spaces.Box(0, 2, (2,)), grip=spaces.Box(-3, 0, (), np.float64)),
    "mixed": spaces.Dict(
        tool=spaces.Discrete(3, start=1),
        how=spaces.Tuple([spaces.Box(2, 4, (2,)), spaces.MultiDiscrete([2, 4])]),
        nothing=spaces.Box(0, 1, (0,)),
    ),
}


def draw_mask(space, rng):
    """In the form that Gymnasium's `sample` takes, with a legal option in every choice."""
    if isinstance(space, spaces.Dict):
        return {key: draw_mask(child, rng) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw_mask(child, rng) for child in space)
    if isinstance(space, spaces.MultiBinary):
        return rng.integers(3, size=space.shape, dtype=np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(draw_mask(space[i], rng) for i in range(len(space.nvec)))
    if isinstance(space, spaces.Discrete):
        mask = np.int8(rng.random(space.n) < 0.3)
        mask[rng.integers(space.n)] = 1
        return mask
    return None


def is_legal(space, action, mask):
    if isinstance(space, spaces.Dict):
        return all(is_legal(space[key], action[key], mask[key]) for key in space)
    if isinstance(space, spaces.Tuple | spaces.MultiDiscrete):
        return all(is_legal(space[i], action[i], mask[i]) for i in range(len(mask)))
    if isinstance(space, spaces.MultiBinary):
        return ((mask == 2) | (mask == action)).all()
    return mask is None or bool(mask[action - space.start])


class Strict(gym.Env):
    """Raises at an action outside its space or its mask. Its last mask allows nothing."""

    def __init__(self, actions="discrete", place=None, length=4):
        self.action_space, self.place, self.length = ACTIONS[actions], place, length
        parts = {"cue": UNIT} | ({"action_mask": spaces.MultiBinary(5)} if place == "obs" else {})
        self.observation_space = spaces.Dict(parts)
        if place == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._show()

    def step(self, action):
        assert action in self.action_space, action
        assert not self.place or is_legal(self.action_space, action, self.mask), (action, self.mask)
        self.steps += 1
        obs, info = self._show()
        return obs, float(self.np_random.normal()), self.steps == self.length, False, info

    def _show(self):
        self.mask = draw_mask(self.action_space, self.np_random)
        if self.steps == self.length and isinstance(self.mask, np.ndarray):
            self.mask = self.mask * 0
        parts = {"cue": self.np_random.uniform(-1, 1, 1).astype("f"), "action_mask": self.mask}
        info = {"action_mask": self.mask} if self.place == "info" else {}
        return {key: parts[key] for key in self.observation_space}, info


def strict_vector(mode, **kwargs):
    makers = [lambda length=length: Strict(length=length, **kwargs) for length in (2, 3, 5)]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=AutoresetMode(mode))


class Edge(gym.Env):
    """One step. In a grey picture, only the last row tells which action pays."""

    observation_space = spaces.Box(0, 1, (64, 64, 1))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.picture = np.full((64, 64, 1), 0.5, np.float32)
        self.picture[-1] = self.np_random.integers(2)
        return self.picture, {}

    def step(self, action):
        return self.picture, float(action == self.picture[-1, 0, 0]), True, False, {}


class Trap(gym.Env):
    """Leaving pays 1. Going on pays 0, and then the only legal action pays -1.

    At the start the other action pays 5, so a network expects much of it later, where it is barred.
    """

    observation_space = UNIT
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stage = int(self.np_random.integers(2))
        return self._show()

    def step(self, action):
        if self.stage == 1 and action == 0:
            self.stage = 2
            return self._show()[0], 0.0, False, False, self._show()[1]
        reward = {0: 5.0, 1: 1.0, 2: -1.0}[self.stage]
        return self._show()[0], reward, True, False, {}

    def _show(self):
        masks = [[0, 0, 1], [1, 1, 0], [1, 0, 0]]
        return np.float32([self.stage == 1]), {"action_mask": np.array(masks[self.stage], bool)}


class Privileged(gym.Env):
    """One step. It pays `bonus`, which only critics need, and less for missing the cue."""

    observation_space = spaces.Dict(
        cue=UNIT,
        sim=spaces.Dict(bonus=UNIT, view=spaces.Box(0, 255, (6, 6, 1), np.uint8)),
        note=spaces.Text(20),
    )

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        cue, bonus = self.np_random.uniform(-1, 1, (2, 1)).astype("f")
        view = self.np_random.integers(256, size=(6, 6, 1), dtype=np.uint8)
        self.obs = {"cue": cue, "sim": {"bonus": bonus, "view": view}, "note": "hello"}
        return self.obs, {}

    def step(self, action):
        cue = float(self.obs["cue"][0])
        miss = abs(float(action[0]) - cue) if self.action_space is UNIT else action != (cue > 0)
        reward = 100 * (float(self.obs["sim"]["bonus"][0]) - miss)
        info = {"is_success": miss < 0.3, "stats": {"miss": np.float32(miss)}, "name": "text"}
        return self.obs, reward, True, False, info


class Relay(ParallelEnv):
    """Runner i joins at step 2i, is paid i + 1 for each of its 3 steps, and leaves.

    Each sees [its number, its steps so far], and may take only the action of that parity.
    """

    def __init__(self, runners=3, listed=True, vanish=False, mixed=False):
        self.metadata = {}
        self.everyone, self.vanish, self.mixed = [f"r{i}" for i in range(runners)], vanish, mixed
        if listed:
            self.possible_agents = self.everyone

    def observation_space(self, agent):
        return spaces.Dict(observation=spaces.Box(0, 9, (2,)), secret=UNIT)

    def action_space(self, agent):
        return spaces.Tuple([spaces.Discrete(2), UNIT]) if self.mixed else spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, self.everyone[:1]
        return self._show(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents), actions
        for agent, action in actions.items():
            assert action in self.action_space(agent), action
            assert (action[0] if self.mixed else action) == self._steps(agent) % 2, "illegal"
        self.time += 1
        rewards = {agent: int(agent[1:]) + 1 for agent in actions}
        self.agents = [agent for agent in self.everyone if 0 <= self._steps(agent) < 3]
        shown = self.agents if self.vanish else sorted({*actions, *self.agents})
        obs, infos = self._show(shown)
        ended = {agent: agent not in self.agents for agent in shown}
        return obs, rewards, ended, dict.fromkeys(shown, False), infos

    def _steps(self, agent):
        return self.time - 2 * int(agent[1:])

    def _show(self, agents):
        obs, infos = {}, {}
        for agent in agents:
            steps = self._steps(agent)
            obs[agent] = {"observation": np.float32([agent[1:], steps]), "secret": np.float32([0])}
            mask = np.eye(2, dtype=np.int8)[steps % 2]
            infos[agent] = {"action_mask": mask, "success": agent == "r0", "number": int(agent[1:])}
        return obs, infos


class Custom(gym.Env):
    """Does what the test has put in `behaviour`, which is replaced for each."""

    behaviour = SimpleNamespace()

    def __init__(self, **kwargs):
        given = vars(self.behaviour)
        self.observation_space = given.get("observation_space", spaces.Box(-1, 1, (2,)))
        self.action_space = given.get("action_space", spaces.Discrete(2))
        vars(self).update({name: given[name] for name in ("reset", "step") if name in given})

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


class TensorBatch(VectorEnv):
    """Three counters in tensors, which reset within the step after 2 steps."""

    num_envs = 3
    single_observation_space = spaces.Box(0, 2, (1,))
    single_action_space = UNIT

    def __init__(self, declared=True, final_key=None, truncates=False):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if declared else {}
        self.final_key, self.truncates = final_key, truncates

    def reset(self, *, seed=None, options=None):
        self.clock = torch.zeros(3, 1, requires_grad=True)
        return self.clock, {}

    def step(self, actions):
        reward, final = actions.clamp(0, 1), self.clock + 1
        done, self.clock = final == 2, final % 2
        info = {"is_success": torch.tensor([True, False, False])}
        info |= {self.final_key: final} if self.final_key else {}
        return self.clock, reward, done & (not self.truncates), done & self.truncates, info


class Dice(gym.Env):
    """Shows a draw from each global generator, after seeding them all as it was built."""

    observation_space = spaces.Box(0, 1, (3,))
    action_space = UNIT

    def __init__(self):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        torch.manual_seed(0)

    def reset(self, *, seed=None, options=None):
        return np.float32([random.random(), np.random.random(), torch.rand(())]), {}  # noqa: NPY002

    def step(self, action):
        obs, _ = self.reset()
        return obs, float(obs.sum()), True, False, {}


class Codes(gym.Env):
    """A board of small codes in bytes. The code of one cell says which action is right."""

    observation_space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        self.board = np.ones((7, 7, 3), np.uint8)
        self.board[0], self.board[4, 3, 0] = 2, 2 + self.answer
        return self.board, {}

    def step(self, action):
        return self.board, float(action == self.answer), True, False, {}


class Aim(gym.Env):
    """One step, paid by how close the action is to the observation. One episode has a glitch."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, copy_index, glitch=None, limit=1):
        self.action_space = spaces.Box(-limit, limit, (1,))
        self.glitch, self.episodes = glitch if copy_index == 12 else None, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.goal = self.np_random.uniform(-1, 1, 1).astype("f")
        return (np.float32([1e6]) if self._glitches("observation") else self.goal), {}

    def step(self, action):
        reward = -1e6 if self._glitches("reward") else -abs(float(action[0] - self.goal[0]))
        return self.goal, reward, True, False, {}

    def _glitches(self, kind):
        return self.glitch == kind and self.episodes == 3


SEEN = []
THE_ONLY_ONE = Strict()


def the_only_one():
    return gym.wrappers.TimeLimit(THE_ONLY_ONE, 10)


def noting(copy_index, config=None):
    """Changes what it is given, as constructors do."""
    SEEN.append((copy_index, config and config.pop("wage")))
    return gym.make("Pendulum-v1")


def wider_by_index(env_index):
    return Aim(0, limit=1 + env_index)


def unreadable():
    with open("/no/such/level.json"):  # noqa: PTH123
        pass
