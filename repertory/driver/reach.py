"""How far ahead a task's episodes make it worth looking, which limits a growing discount."""

import numpy as np

from repertory.actors.envs.episodes import Episodes

# A terminated episode may pay at its very end, which must then still count at its start. Values run
# on past a truncation, so there the episode's own length is enough.
TERMINATED_LENGTHS = 4
RECENT_EPISODES = 200


class Reach:
    """A running mean over training episodes. `steps` is None until one has ended."""

    def __init__(self, is_game: bool = False) -> None:
        # Against a changing rival, distant values are mostly noise.
        self._terminated_lengths = 1 if is_game else TERMINATED_LENGTHS
        self.steps: float | None = None
        self._count = 0

    def add(self, episodes: Episodes) -> None:
        if not episodes:
            return
        self._count = min(self._count + len(episodes), max(RECENT_EPISODES, len(episodes)))
        factors = np.where(episodes.terminated, self._terminated_lengths, 1.0)
        mean = np.mean(episodes.lengths * factors)
        before = self.steps or 0.0
        self.steps = before + (float(mean) - before) * len(episodes) / self._count
