"""Gathers a run's episodes into blocks for `episodes.jsonl`, sampling them if they are too many."""

from collections.abc import Callable

import numpy as np

from repertory.actors.envs.episodes import Episodes
from repertory.driver.state import RunState
from repertory.store.episode_log import Block

BLOCK_S, MAX_EPISODES_PER_S = 2.0, 10_000


class EpisodeRecorder:
    """Of a sample, each episode's `weight` is the number that it stands for."""

    def __init__(self, state: RunState, save: Callable[[Block], None]) -> None:
        self._state, self._save = state, save
        self._training: list[tuple[Episodes, int, float]] = []
        self._flushed_at_s = state.wall_s

    def add_training(self, episodes: Episodes) -> None:
        if episodes:
            self._training.append((episodes, self._state.env_steps, self._state.wall_s))
        if self._training and self._state.wall_s - self._flushed_at_s >= BLOCK_S:
            self.flush()

    def add_evaluation(self, episodes: Episodes, env_steps: int) -> None:
        self._emit("evaluation", [(episodes, env_steps, self._state.wall_s)], len(episodes))

    def flush(self) -> None:
        """Before each checkpoint, so that no block lies on both sides of it."""
        span_s = max(BLOCK_S, self._state.wall_s - self._flushed_at_s)
        parts, self._training, self._flushed_at_s = self._training, [], self._state.wall_s
        self._emit("training", parts, round(MAX_EPISODES_PER_S * span_s))

    def _emit(self, phase: str, parts: list[tuple[Episodes, int, float]], most: int) -> None:
        sequence, sizes = self._state.next_episode_block(), [len(part[0]) for part in parts]
        total, kept = sum(sizes), np.arange(sum(sizes))
        if total > most:
            kept = np.sort(np.random.default_rng(sequence).choice(total, most, replace=False))
        episodes = Episodes.join(part[0] for part in parts)[kept]
        count = len(episodes)
        columns = {
            "env_steps": np.repeat([part[1] for part in parts], sizes)[kept],
            "wall_s": np.repeat([part[2] for part in parts], sizes)[kept],
            "phase": np.array([phase] * count, object),
            "return": episodes.returns,
            "length": episodes.lengths,
            "terminated": episodes.terminated,
            "success": episodes.success,
            "weight": np.full(count, total / max(count, 1)),
        }
        columns |= {f"info/{key}": values for key, values in episodes.info.items()}
        columns |= {f"text/{key}": values for key, values in episodes.texts.items()}
        self._save(Block(sequence, count, columns if count else {}))
