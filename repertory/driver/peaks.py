"""Finds a peak of the policy between two evaluations, from the returns of training episodes."""

import math
from typing import NamedTuple

import numpy as np

from repertory.driver.weights import Version

WINDOW_EPISODES = 30
# Training must fall by this many standard errors, and by this share of all that it had gained.
STANDARD_ERRORS, LOST_SHARE = 4, 0.25


class _Score(NamedTuple):
    mean: float
    error: float


class PeakWatch:
    """Holds on to the weights with which training set its record. If returns fall from there before
    the next evaluation, `missed` has them."""

    def __init__(self) -> None:
        self.missed: Version | None = None
        self._returns = np.zeros(0)
        self._holder: Version | None = None
        self._record: _Score | None = None
        self._lowest = math.inf

    def add(self, returns: np.ndarray, acting: Version | None) -> None:
        self._returns = np.append(self._returns, returns)[-max(WINDOW_EPISODES, len(returns)) :]
        if len(self._returns) < WINDOW_EPISODES or not len(returns):
            return
        now = _Score(self._returns.mean(), self._returns.std() / math.sqrt(len(self._returns)))
        self._lowest, record = min(self._lowest, now.mean), self._record
        if record is None or now.mean >= record.mean:
            self._record, self._holder = now, acting
            return
        noise = STANDARD_ERRORS * math.hypot(now.error, record.error)
        if record.mean - now.mean > max(noise, LOST_SHARE * (record.mean - self._lowest)):
            self.missed = self.missed or self._holder

    def note_evaluation(self, version: Version) -> None:
        """Scores stay in the order of their weights, so no earlier ones are of use any more."""
        if self._holder and self._holder.weights.version <= version.weights.version:
            self._holder = None
        if self.missed and self.missed.weights.version <= version.weights.version:
            self.missed = None
