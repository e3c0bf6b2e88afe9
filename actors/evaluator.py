"""Scores a policy without noise."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from repertory.actors.envs.copies import Purpose
from repertory.actors.envs.environments import Environments, Expected
from repertory.actors.envs.episodes import (
    NO_EPISODES,
    PAST_UPDATES,
    UNNAMED_TASK,
    Episodes,
    TaskReport,
    mean_return,
    task_scores,
)
from repertory.actors.envs.factory import context_names
from repertory.actors.envs.players import Lineup
from repertory.actors.on_device import DeviceRollout
from repertory.actors.policy_state import Policy, PolicyState
from repertory.actors.settings import EnvSettings, EvalSettings, Training
from repertory.protos.spec import MAX_TASKS, TASK
from repertory.protos.support.errors import warn_once

AT_A_BOUND = 0.99
# How often a task that is still owed episodes is drawn for: by resets, and by whole episodes.
MAX_RESETS, MAX_ROUNDS = 200, 16

# One opponent, and the share of `eval.episodes` that is played against it.
Match = tuple[Lineup, float]


@dataclass(frozen=True)
class Evaluation:
    """The episodes of one evaluation."""

    returns: tuple[float, ...]
    env_steps: int
    capped_episodes: int
    # One more episode, as an MP4 file.
    video: bytes | None = field(default=None, repr=False)
    # None if no episode's last `info` speaks of success.
    success_rate: float | None = None
    # The mean of each of `env.info_keys` and `env.info_sums`. In a game, also the share of `wins/`,
    # `draws/` and `losses/` against each opponent.
    info: dict[str, float] = field(default_factory=dict, hash=False)
    # The share of the policy's continuous actions that were at a bound.
    saturation: float = 0.0
    episodes: Episodes = field(default=NO_EPISODES, repr=False, compare=False)

    @classmethod
    def of(cls, episodes: Episodes, capped_episodes: int, saturation: float) -> "Evaluation":
        scored, info = _scored(episodes), TaskReport.of(episodes).info
        info.pop(PAST_UPDATES, None)
        totals = tuple(scored.returns.tolist()), int(episodes.lengths.sum()), capped_episodes
        return cls(*totals, None, TaskReport.of(scored).success_rate, info, saturation, episodes)

    @property
    def mean_return(self) -> float:
        """With `env.task_key`, the mean of the tasks' means."""
        return (
            mean_return(_scored(self.episodes)) if self.episodes else float(np.mean(self.returns))
        )

    @property
    def tasks(self) -> dict[str, dict[str, float]]:
        """With `env.task_key`: each task's `return`, `episodes` and any `success_rate`."""
        return task_scores(self.episodes.by_task())

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))


def _scored(episodes: Episodes) -> Episodes:
    """Games against past policies grow harder as it learns, so they count only if all are such."""
    is_fixed = np.isnan(episodes.info.get(PAST_UPDATES, np.nan))
    return episodes[is_fixed] if np.ndim(is_fixed) and is_fixed.any() else episodes


class Evaluator:
    """Scores policies on newly seeded episodes of every environment that training has.

    A `VectorEnv`'s copies may differ, and so may those of a factory that names `worker_index` or
    `env_index`. Each of them then plays as many episodes as the others, and at least one. They
    take turns in groups, with no more than `settings.envs` of them open.
    """

    def __init__(
        self,
        env: EnvSettings,
        settings: EvalSettings,
        training: Training,
        rng: np.random.Generator,
        expected: Expected | None,
    ) -> None:
        self._env, self._settings, self._rng, self._expected = env, settings, rng, expected
        named = context_names(env)
        self._by_actor, self._by_env = "worker_index" in named, "env_index" in named
        self._envs_each = training.envs_each
        most = 1 if env.one_per_process else settings.envs
        if self._by_env:
            self._size = max(size for size in range(1, most + 1) if not self._envs_each % size)
        else:
            sharers = training.actors if self._by_actor else 1
            self._size = max(1, min(most, settings.episodes) // sharers)
        self._places = most // self._size
        self._open: dict[int, tuple[Purpose, Environments]] = {}
        self.faults: list[str] = []
        self._tasks: set[str] = set()
        self._absent_tasks: set[str] = set()
        if self._group(0, 0, 0).batch:
            self._by_env = False  # An actor builds only one, whatever its `actors.envs`.

    def follow(self, env: EnvSettings, settings: EvalSettings) -> None:
        """Takes settings that have changed, between two evaluations."""
        if env.attributes != self._env.attributes:
            self._tasks, self._absent_tasks = set(), set()
        self._env, self._settings = env, settings
        for _, envs in self._open.values():
            envs.set_attributes(env.attributes)

    def evaluation(
        self, policy: Policy, training: Training, matches: Iterable[Match] | None = None
    ) -> Iterator[Evaluation | None]:
        """Yields None after each step of the environments, and at last the result. A game needs
        `matches`."""
        tally = _Tally()
        alone: list[tuple[Lineup | None, float]] = [(None, 1)]
        for lineup, share in matches or alone:
            episodes = math.ceil(share * self._settings.episodes)
            yield from self._play_groups(policy, training, lineup, episodes, tally)
        yield tally.result()

    def _play_groups(
        self, policy: Policy, training: Training, lineup: Lineup | None, total: int, tally: "_Tally"
    ) -> Iterator[None]:
        firsts = range(0, self._envs_each, self._size) if self._by_env else range(1)
        groups = list(itertools.product(range(training.actors if self._by_actor else 1), firsts))
        for number, (actor, first) in enumerate(groups):
            envs, episodes = self._group(number, actor, first), total
            if lineup:
                envs.play_against(lineup)
            if self._by_actor or self._by_env or envs.has_own_count:
                episodes = math.ceil(episodes / len(groups) / envs.copies) * envs.copies
            envs.reset()
            owed = (episodes + np.arange(envs.copies)[::-1]) // envs.copies
            yield from _play(envs, policy, owed, tally, self.faults)
        if self._env.task_key:
            yield from self._play_missing_tasks(envs, policy, training, tally)

    def _play_missing_tasks(
        self, envs: Environments, policy: Policy, training: Training, tally: "_Tally"
    ) -> Iterator[None]:
        """Where a reset draws the task, it draws again until every task has had its share."""
        self._tasks |= {*training.tasks, *tally.tasks()} - {UNNAMED_TASK}
        tasks, rounds = sorted(self._tasks - self._absent_tasks)[:MAX_TASKS], 0
        share = max(1, self._settings.episodes // max(1, len(tasks)))
        for _ in range(MAX_RESETS):
            played = tally.tasks()
            missing = {task for task in tasks if played[task] < share}
            if not missing or rounds == MAX_ROUNDS * share:
                break
            envs.reset()
            owed = np.array([task is None or task in missing for task in envs.notes.tasks], int)
            rounds += None in envs.notes.tasks.tolist()
            yield from _play(envs, policy, owed, tally, self.faults)
            yield None
        for task in set(tasks) - tally.tasks().keys():
            self._absent_tasks.add(task)
            warn_once(f"Evaluation does not meet the task {task!r}, and leaves it out")

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()

    def _group(self, number: int, actor: int, first_env: int) -> Environments:
        place = number % self._places
        purpose = Purpose(actor, True, place * self._size, first_env_index=first_env)
        if place in self._open and self._open[place][0] != purpose:
            self._open.pop(place)[1].close()
        if place not in self._open:
            cap = self._settings.max_episode_steps
            envs = Environments(self._env, self._size, self._rng, purpose, self._expected, cap)
            self._open[place] = purpose, envs
        return self._open[place][1]


@dataclass
class _Tally:
    episodes: list[Episodes] = field(default_factory=list)
    # Elements of continuous actions, and those of them at a bound.
    elements: int = 0
    saturated: int = 0

    def tasks(self) -> Counter[str]:
        return Counter(task for part in self.episodes for task in part.texts[TASK] if task)

    def result(self) -> Evaluation:
        episodes = Episodes.join(self.episodes)
        saturation = self.saturated / max(self.elements, 1)
        return Evaluation.of(episodes, int(episodes.capped.sum()), saturation)


def _play(
    envs: Environments, policy: Policy, owed: np.ndarray, tally: _Tally, faults: list[str]
) -> Iterator[None]:
    """Each copy is `owed` a fixed number of episodes. The first to finish would be short ones."""
    state = PolicyState(envs.size)
    envs.suspend(owed == 0)
    on_device = DeviceRollout.if_possible(envs, policy)
    while np.count_nonzero(owed):
        for actions in on_device.play(policy) if on_device else [state.act(policy, envs.obs)]:
            step = state.follow(envs.step(actions))
            if envs.spec.actions.kind == "continuous":
                taken = step.action[step.valid]
                tally.elements += taken.size
                tally.saturated += int((np.abs(taken) > AT_A_BOUND).sum())
            if finished := envs.take_episodes():
                tally.episodes.append(counted := finished[owed[finished.copies] > 0])
                owed[counted.copies] -= 1
                envs.suspend(owed == 0)
        faults += envs.faults
        envs.faults.clear()
        yield
