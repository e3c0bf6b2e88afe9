"""A point maze whose one reward is too far off to find by chance, and demonstrations of it."""

import shutil
from typing import Any

import gymnasium as gym
import numpy as np

from repertory.actors.datasets.recording import play_episode, write_dataset
from repertory.actors.envs.spaces import describe
from repertory.actors.settings import EnvSettings

MAP = ["#######", "#r....#", "#####.#", "#.....#", "#.#####", "#....g#", "#######"]
# The corners of the way, by row and column.
CORNERS = [(1, 5), (3, 5), (3, 1), (5, 1)]
DATASET, EPISODES, FAILURES = "repertory-bench/maze-v0", 20, 3


def make() -> gym.Env:
    cells = [[{"#": 1, ".": 0}.get(cell, cell) for cell in row] for row in MAP]
    settings = {"maze_map": cells, "continuing_task": False, "max_episode_steps": 600}
    return gym.make("gymnasium_robotics:PointMaze_UMaze-v3", **settings)


class Driver:
    """Steers unsteadily from corner to corner. In its first episodes it gives up halfway."""

    def __init__(self, env: Any) -> None:
        self._corners = [env.unwrapped.maze.cell_rowcol_to_xy(np.array(c)) for c in CORNERS]
        self._rng, self._episodes = np.random.default_rng(0), 0

    def reset(self) -> None:
        self._passed, self._episodes = 0, self._episodes + 1

    def act(self, obs: Any, mask: Any = None) -> np.ndarray:
        place, speed = obs["observation"].reshape(2, 2)
        aim = [*self._corners, obs["desired_goal"]][self._passed]
        last = 2 if self._episodes <= FAILURES else len(CORNERS)
        self._passed = min(self._passed + (np.linalg.norm(aim - place) < 0.4), last)
        return (3 * (aim - place) - speed + self._rng.normal(0, 0.3, 2)).clip(-1, 1).astype("f")


def demonstrate() -> None:
    from minari.storage import get_dataset_path

    shutil.rmtree(get_dataset_path(DATASET), ignore_errors=True)
    env = make()
    spec, driver = (
        describe(env.observation_space, env.action_space, EnvSettings(id="maze")),
        Driver(env),
    )
    episodes = [play_episode(env, spec, driver, seed, 600) for seed in range(EPISODES)]
    write_dataset(DATASET, env, episodes, "a scripted driver")
    print("Demonstrations that succeed:", sum(each.terminations[-1] for each in episodes))
