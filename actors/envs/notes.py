"""Follows what `info` says over an episode: its task, the sums of `env.info_sums`, and its end."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from repertory.actors.envs.encoding import from_tensor
from repertory.actors.envs.episodes import MAX_TEXT, task_code
from repertory.actors.envs.infos import Info, Reported, look_up
from repertory.actors.envs.simulator import EpisodeStep, Simulator
from repertory.actors.settings import EnvSettings
from repertory.protos.spec import TASK
from repertory.protos.support.errors import InputError, warn_once

# A key that counts rare events may be missing from this many episodes without a warning.
SILENT_EPISODES = 20


class EpisodeNotes:
    """An episode's task may be named by its reset, its first step or its last."""

    def __init__(self, settings: EnvSettings, simulator: Simulator) -> None:
        self._settings, self._simulator = settings, simulator
        self._sums = {key: np.zeros(simulator.copies) for key in settings.info_sums}
        self._unseen, self._episodes = set(settings.info_sums), 0
        self.tasks = np.full(simulator.copies, None, object)
        # Of each stream [N, 1]. It is replaced and never changed, since steps keep it.
        self.codes = np.zeros((simulator.copies * simulator.streams_each, 1), np.float32)
        self.is_needed = bool(settings.task_key or settings.info_sums)

    def begin(self, copies: np.ndarray) -> None:
        """Takes the indices of those that have just been reset."""
        for sums in self._sums.values():
            sums[copies] = 0
        self.tasks[copies] = None
        self._read_tasks(copies)

    def add(self, step: EpisodeStep, lengths: np.ndarray) -> None:
        # A simulator that resets within the step keeps the last `info` of those that ended apart.
        for which in (step.acted & step.done, step.acted & ~step.done) if self._sums else ():
            if len(copies := which.nonzero()[0]):
                for key, values in self._simulator.reported(copies, [*self._sums]).info.items():
                    self._sums[key][copies] += np.nan_to_num(values)
                    self._unseen -= set() if np.isnan(values).all() else {key}
        self._read_tasks((step.acted & (step.done | (lengths == 1))).nonzero()[0])

    def report(self, copies: np.ndarray) -> Reported:
        """Of episodes that have just ended."""
        settings = self._settings
        success, info, texts = self._simulator.reported(copies, settings.info_keys)
        for key, values in info.items():
            has_text = texts.get(f"info/{key}", np.zeros(len(values))).astype(bool)
            if (np.isnan(values) & ~has_text).any():
                self._warn(
                    f"env.info_keys: an episode ended with no finite number for {key!r}", copies
                )
        self._episodes += len(copies)
        for key in self._unseen if self._episodes >= SILENT_EPISODES else ():
            self._warn(f"env.info_sums: no step so far has had a number for {key!r}", copies)
        if settings.task_key:
            texts[TASK] = self.tasks[copies]
            if None in texts[TASK].tolist():
                self._warn(f"env.task_key: an episode had no {settings.task_key!r}", copies)
        return Reported(
            success, info | {key: each[copies] for key, each in self._sums.items()}, texts
        )

    def _read_tasks(self, copies: np.ndarray) -> None:
        if not (key := self._settings.task_key) or not len(copies):
            return
        codes = self.codes.reshape(len(self.tasks), -1).copy()
        for copy in copies.tolist():
            self.tasks[copy] = task_of(self._simulator.infos(copy), key) or self.tasks[copy]
            codes[copy] = task_code(self.tasks[copy])
        self.codes = codes.reshape(-1, 1)

    def _warn(self, problem: str, copies: np.ndarray) -> None:
        keys = [str(key) for info in self._simulator.infos(int(copies[0]))[:1] for key in info]
        warn_once(
            f"{problem}. Its last info has: {', '.join(keys[:20]) or 'nothing'}", topic=problem
        )


def task_of(infos: Iterable[Info], key: str) -> str | None:
    for info in infos:
        value: Any = from_tensor(look_up(info, key))
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, np.ndarray | list | dict):
            raise InputError(f"env.task_key: info[{key!r}] must be one name or number")
        if value is not None:
            return str(value)[:MAX_TEXT]
    return None
