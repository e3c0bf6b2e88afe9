"""A case: all that is known of a run, with the comparisons that several checks make."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from repertory.diagnosis.history import History, Record

# Two means differ if they are this many standard errors apart.
STANDARD_ERRORS = 4
EPISODES_IN_A_SAMPLE = 20


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run. `name` is for programs."""

    name: str
    title: str
    evidence: str
    cause: str
    # The setting to try.
    remedy: str

    def __str__(self) -> str:
        return f"{self.title}: {self.evidence}. Likely cause: {self.cause}. Try {self.remedy}"


class Sample(NamedTuple):
    """Some episodes."""

    episodes: float
    mean: float
    std: float
    length: float = 0.0
    # The shares that terminated and that succeeded.
    terminated: float = 0.0
    success: float | None = None

    @classmethod
    def of_evaluation(cls, record: Record) -> "Sample":
        spread = record.get("eval_std_return", 0)
        return cls(record.get("eval_episodes", 10), record["eval_return"], spread)

    @classmethod
    def of_training(cls, records: Iterable[Record]) -> "Sample | None":
        """Pools records until they hold enough episodes. None if there are too few."""
        taken, counts = [], []
        for record in records:
            taken.append(record)
            counts.append(record.get("episode_count", 1))
            if sum(counts) >= EPISODES_IN_A_SAMPLE:
                break
        if sum(counts) < EPISODES_IN_A_SAMPLE / 4:
            return None

        def mean(key: str) -> float:
            return fmean([each.get(f"episode_{key}", 0) for each in taken], counts)

        center = mean("return")
        apart = [(r["episode_return"] - center, r.get("episode_std_return", 0)) for r in taken]
        std = math.sqrt(fmean([offset * offset + own * own for offset, own in apart], counts))
        success = mean("success_rate") if any("episode_success_rate" in r for r in taken) else None
        return cls(sum(counts), center, std, mean("length"), mean("terminated"), success)

    def is_clearly_above(self, other: "Sample", errors: float = STANDARD_ERRORS) -> bool:
        error = math.hypot(*(each.std / math.sqrt(each.episodes) for each in (self, other)))
        return self.mean - other.mean > errors * error + 1e-6 * abs(other.mean)


@dataclass(frozen=True)
class Case:
    """`settings` go by whole names, such as `algo.lr`. `status` and `reason` are the summary's."""

    history: History
    settings: Mapping[str, Any]
    status: str
    reason: str | None = None

    def __getitem__(self, setting: str) -> Any:
        """None for one that the run's algorithm, or its version, does not have."""
        return self.settings.get(setting)

    @property
    def now(self) -> Record:
        return self.history.progress[-1]

    @property
    def updates(self) -> float:
        return self.now["updates"]

    @property
    def has_spent_budget(self) -> bool:
        return self.status == "finished" and str(self.reason).startswith("reached")

    @property
    def has_reached_mark(self) -> bool:
        return self.status == "finished" and not self.has_spent_budget

    def has_had(self, updates: int) -> bool:
        """A live run gets time to get going. One that has spent its budget is judged as it is."""
        return self.updates >= (updates / 10 if self.has_spent_budget else updates)

    def lately(self, key: str) -> float:
        """The mean of a figure over the second half of the run."""
        records = self.history.progress
        return fmean(each.get(key, 0) for each in records[len(records) // 2 :])

    @cached_property
    def first(self) -> Sample | None:
        """The first training episodes, which are of random play, or nearly so. Those of self-play
        tell nothing."""
        return None if self.history.is_a_game else Sample.of_training(self.history.episodes)

    @cached_property
    def recent(self) -> Sample | None:
        records = [] if self.history.is_a_game else self.history.episodes
        return Sample.of_training(reversed(records[len(records) // 2 :]))

    @cached_property
    def scores(self) -> list[Sample]:
        """One or two episodes say nothing of their spread, so there it is that of training."""
        scores, spread = (
            map(Sample.of_evaluation, self.history.evaluations),
            self.recent.std if self.recent else 0,
        )
        return [s._replace(std=max(s.std, spread)) if s.episodes < 3 else s for s in scores]

    @cached_property
    def has_learned(self) -> bool:
        """Whether training or evaluation has clearly risen. Acting without noise often beats
        random play by itself, so evaluations are also compared with their own lowest."""
        if self["offline.datasets"]:  # No episode was of random play.
            return True
        first, recent, scores = self.first, self.recent, self.scores
        if first and recent and recent.is_clearly_above(first):
            return True
        starts = [*sorted(scores, key=lambda each: each.mean)[:1], *filter(None, [first])]
        has_risen = scores and all(map(_pooled(scores[-3:]).is_clearly_above, starts))
        return bool(has_risen or self.has_reached_mark)


def _pooled(scores: list[Sample]) -> Sample:
    means, stds = [each.mean for each in scores], [each.std for each in scores]
    return Sample(sum(each.episodes for each in scores), fmean(means), fmean(stds))
