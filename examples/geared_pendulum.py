"""Pendulum with its torque cut into a `MultiDiscrete`: a coarse part and a fine one, which add up.

repertory train --env geared_pendulum:make --stop-return -170
"""

import gymnasium as gym
import numpy as np

STEPS = np.array([0.8, 0.2])


def make() -> gym.Env:
    return gym.wrappers.TransformAction(
        gym.make("Pendulum-v1"),
        lambda action: np.float32([STEPS @ (action - 2)]),
        gym.spaces.MultiDiscrete([5, 5]),
    )
