"""How far ahead episodes make it worth looking."""

from dataclasses import dataclass

import numpy as np
import pytest

from repertory.driver.reach import Reach


@dataclass
class Ended:
    lengths: np.ndarray
    terminated: np.ndarray

    def __len__(self):
        return len(self.lengths)


@pytest.mark.parametrize(
    ("terminated", "is_game", "steps"), [(False, False, 20), (True, False, 80), (True, True, 20)]
)
def test_only_a_terminated_episode_outside_a_game_reaches_past_its_length(
    terminated, is_game, steps
):
    reach = Reach(is_game)
    reach.add(Ended(np.array([10, 30]), np.full(2, terminated)))
    assert reach.steps == steps
