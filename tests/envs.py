"""Small environments whose right answers are known. Runs reach them as `tests.envs:NAME`."""

import ctypes
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

UNIT = spaces.Box(-1, 1, (1,))


class Counter(gym.Env):
    """Shows [episode, step, identity] and pays 1 a step. It reuses one observation array.

    With `ledger`, each step appends one byte to a file in that folder, named by the identity.
    """

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = UNIT

    def __init__(self, length=5, ending="truncated", sleep_s=0, ledger=None, evaluation=False):
        self.length, self.ending = length, ending
        self.sleep_s = 0 if evaluation else sleep_s
        self.ledger = None if evaluation else ledger
        self.obs = np.array([-1, 0, -1], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.obs[2] < 0:
            self.obs[2] = self.np_random.integers(2**24)
        self.obs[:2] = self.obs[0] + 1, 0
        return self.obs, {}

    def step(self, action):
        if self.sleep_s:
            time.sleep(self.sleep_s)
        if self.ledger:
            with Path(self.ledger, str(int(self.obs[2]))).open("ab") as file:
                file.write(b".")
        self.obs[1] += 1
        over = self.obs[1] == self.length
        terminated = over and self.ending in ("terminated", "both")
        return self.obs, 1.0, terminated, over and self.ending in ("truncated", "both"), {}


def counter_vector(mode, lengths=(3, 5)):
    makers = [lambda length=length: Counter(length) for length in lengths]
    return gym.vector.SyncVectorEnv(
        makers, copy=False, autoreset_mode=gym.vector.AutoresetMode(mode)
    )


class Constant(Counter):
    def reset(self, **kwargs):
        super().reset(**kwargs)
        return np.ones(3, np.float32), {}

    def step(self, action):
        return np.ones(3, np.float32), *super().step(action)[1:]


def _misbehave(fault):
    if fault == "raise":
        raise ZeroDivisionError("the simulator broke")
    if fault == "exit":
        os._exit(3)
    if fault == "block":
        time.sleep(3600)
    if fault == "deadlock":  # No handler of a signal runs until this returns.
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)


class Faulty(Counter):
    """Misbehaves at step `at`. With `once`, only the first to create that file does."""

    def __init__(self, fault, at=50, once=None, length=100, evaluation=False):
        super().__init__(length)
        self.fault, self.at, self.once = None if evaluation else fault, at, once

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if obs[1] != self.at or self.fault is None:
            return obs, reward, *rest
        if self.once:
            try:
                Path(self.once).touch(exist_ok=False)
            except FileExistsError:
                return obs, reward, *rest
        _misbehave(self.fault)
        if self.fault == "reward":
            return obs, np.inf, *rest
        return obs * np.nan, reward, *rest


class Target(gym.Env):
    """One step, paid by how close the action comes to `best`. It checks what it is given."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, low=(0, -10), high=(1, -2), best=(0.1, -9), dtype="float32", pay=1.0):
        self.action_space = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        self.best, self.pay = np.array(best), pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        space = self.action_space
        assert action in space and action.dtype == space.dtype, action
        error = (action - self.best) / np.maximum(space.high - space.low, 1e-9)
        return np.zeros(1, np.float32), -self.pay * float(np.abs(error).sum()), True, False, {}


def _picture(shape, dtype, bright):
    def show(cue):
        image = np.zeros(shape, dtype)
        image.reshape(-1)[: image.size * (cue + 1) // 3] = bright
        return image

    return spaces.Box(0, bright, shape, dtype), show


def _nested(cue):
    parts = {"z": (cue - 1, np.array([cue == 0, 1], np.int8)), "a": {"m": np.array([1, cue + 5])}}
    return dict(reversed(parts.items())) if cue % 2 else parts


OBSERVATIONS = {
    "box": (spaces.Box(0, 2, (1,)), lambda cue: np.array([cue], np.float32)),
    "discrete": (spaces.Discrete(3, start=-1), lambda cue: cue - 1),
    "nested": (
        spaces.Dict(
            z=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
            a=spaces.Dict(m=spaces.MultiDiscrete([2, 3], start=[0, 5])),
        ),
        _nested,
    ),
    "rgb": _picture((84, 84, 3), np.uint8, 255),
    "stacked": _picture((4, 84, 84), np.uint8, 255),
    "tiny": _picture((8, 8, 3), np.uint8, 255),
    "bool": _picture((10, 10, 4), np.bool_, 1),
    "float": _picture((12, 12, 1), np.float32, 1),
    "mixed": (
        spaces.Dict(camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), speed=spaces.Box(0, 2, ())),
        lambda cue: {"camera": np.full((8, 8, 3), 100 * cue, np.uint8), "speed": np.float32(cue)},
    ),
}


class Match(gym.Env):
    """One step: shows a cue of 0, 1 or 2, and pays up to 1 for the action that goes with it."""

    def __init__(self, observation="box", discrete=True):
        self.observation_space, self.show = OBSERVATIONS[observation]
        self.action_space = spaces.Discrete(3, start=-1) if discrete else UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(3))
        return self.show(self.cue), {}

    def step(self, action):
        assert action in self.action_space, action
        if self.action_space is UNIT:
            reward = 1 - abs(float(action[0]) - 0.6 * (self.cue - 1))
        else:
            reward = float(action == self.cue - 1)
        return self.show(self.cue), reward, True, False, {}


class Corridor(gym.Env):
    """Three right choices in a row earn 1, and a wrong one ends it: that takes bootstrapping."""

    observation_space = spaces.Discrete(4)

    def __init__(self, discrete=True):
        self.action_space = spaces.Discrete(2) if discrete else UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        right = (np.sum(action) > 0) == (self.position % 2 == 0)
        self.position += int(right)
        return self.position, float(self.position == 3), self.position == 3 or not right, False, {}


class Film(gym.Env):
    """Every frame is new noise, with its step number in the first pixel."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=84, length=200):
        self.observation_space = spaces.Box(0, 255, (side, side), np.uint8)
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._frame(), {}

    def step(self, action):
        self.t += 1
        return self._frame(), 0.0, False, self.t == self.length, {}

    def _frame(self):
        frame = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        frame[0, 0] = self.t
        return frame


def discounting():
    """A dm_env of three steps, with discounts 0.5, 1 and 0."""
    import dm_env

    class Discounting(dm_env.Environment):
        def reset(self):
            self.t = 0
            return dm_env.restart({"t": np.float64(0)})

        def step(self, action):
            self.t += 1
            obs = {"t": np.float64(self.t)}
            if self.t == 3:
                return dm_env.termination(1.0, obs)
            return dm_env.transition(1.0, obs, 0.5 if self.t == 1 else 1.0)

        def observation_spec(self):
            return {"t": dm_env.specs.Array((), np.float64)}

        def action_spec(self):
            return dm_env.specs.DiscreteArray(2)

    return Discounting()


def witness(folder, worker_index, evaluation):
    """Leaves a file that says who built it, where, and with how many threads."""
    import torch
    from threadpoolctl import threadpool_info

    threads = max(torch.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info()))
    Path(folder, f"{os.getpid()} {worker_index} {evaluation} {threads}").touch()
    return Counter()


def nothing():
    return 42


class Commanded(Counter):
    """Misbehaves in its next step as the file `orders` says, which it then removes.

    `slow N` makes each of its process's next N steps take two seconds.
    """

    slow_steps = 0

    def __init__(self, orders, sleep_s=0.002, evaluation=False):
        super().__init__(sleep_s=sleep_s, evaluation=evaluation)
        self.orders = None if evaluation else Path(orders)
        if not evaluation:  # A run before this one in the same process may have left some.
            Commanded.slow_steps = 0

    def step(self, action):
        if self.orders and self.orders.exists():
            fault, *count = self.orders.read_text().split()
            self.orders.unlink()
            Commanded.slow_steps = int(count[0]) if count else 0
            _misbehave(fault)
        if self.orders and Commanded.slow_steps:
            Commanded.slow_steps -= 1
            time.sleep(2)
        return super().step(action)


def commanded_witness(orders, folder, worker_index, evaluation):
    witness(folder, worker_index, evaluation)
    return Commanded(orders, evaluation=evaluation)


class BrokenSecondReset(Counter):
    def reset(self, **kwargs):
        if self.obs[0] >= 0:
            raise ZeroDivisionError("the simulator broke")
        return super().reset(**kwargs)


def broken_second_reset_vector(mode):
    mode = gym.vector.AutoresetMode(mode)
    return gym.vector.SyncVectorEnv([BrokenSecondReset] * 2, autoreset_mode=mode)


class Reporting(gym.Wrapper):
    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"is_success": True, "height": 2}


class Spotlight(gym.Env):
    """One step. Only its picture says which half is lit, and the action must say the same."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (1,))
    action_space = UNIT

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.side * action.mean()), True, False, {}

    def render(self):
        picture = np.zeros((40, 60, 3), np.uint8)
        picture[:, 30:, 0] = 255
        return picture[:, :: self.side]


class NotesItsCard(Counter):
    """Leaves a file in `folder`, named by the card and the share of it that its process has."""

    def __init__(self, folder):
        super().__init__()
        card = map(os.environ.get, ["CUDA_VISIBLE_DEVICES", "REPERTORY_GPU_SHARE"])
        Path(folder, "{}-{}.card".format(*card)).touch()
