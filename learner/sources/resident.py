"""The resident replay buffer: batches sampled on the learner's device, from its own copy."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.device_copy import DeviceCopy
from repertory.learner.sources.source import BatchSource, Draw, Survey
from repertory.protos.data import ReplayCopy

# A sample now and then stands for all the transitions drawn between. The statistics cover all draws
# so far, and so move ever more slowly: the gaps grow, in steps of the first, to an eighth of those.
MIN_SURVEY_GAP, MAX_SURVEY_GAP = 32, 256
SURVEY_ROWS, FIRST_SURVEY_ROWS = 1024, 4096
# Wide transitions are surveyed fewer at a time, but at least a batch of them.
SURVEY_BYTES = 32 * 2**20


class Tails(Protocol):
    """The shards' side, as replay_server/client/tails.py describes it."""

    @property
    def is_warm(self) -> bool: ...

    @property
    def is_behind(self) -> bool: ...

    @property
    def is_sending(self) -> bool: ...

    def poll(self, copy: ReplayCopy) -> None: ...

    def can_send(self, shard: int) -> bool: ...

    def send(
        self, shard: int, numbers: np.ndarray, priorities: np.ndarray, highest: float
    ) -> None: ...


class ResidentReplay(BatchSource):
    def __init__(self, tails: Tails, copy: DeviceCopy, batch_size: int) -> None:
        self.copy = copy
        self.device = copy.device
        self._tails = tails
        self._batch_size = batch_size
        self._batches = self._survey_gap = self._batches_to_survey = 0
        self._surveyed_peak: float | None = None
        self._is_survey_due = False

    @property
    def is_behind(self) -> bool:
        return self._tails.is_behind

    def poll(self) -> None:
        self._tails.poll(self.copy)
        self.layout = self.copy.growths

    def ready(self, wanted: int) -> int:
        self.poll()
        if not (self._tails.is_warm and len(self.copy)):
            return 0
        # A rare, large reward must change the scale before it is learned from.
        if not self._batches_to_survey or self.copy.largest_rewards.peak != self._surveyed_peak:
            gap = MIN_SURVEY_GAP * (1 + self._batches // (8 * MIN_SURVEY_GAP))
            self._batches_to_survey = self._survey_gap = min(gap, MAX_SURVEY_GAP)
            self._is_survey_due = True
        # Surveys fall on the same updates however a turn is cut into calls.
        granted = min(wanted, self._batches_to_survey)
        self._batches_to_survey -= granted
        self._batches += granted
        return granted

    def take_survey(self, generator: torch.Generator) -> Survey | None:
        if not self._is_survey_due:
            return None
        count = FIRST_SURVEY_ROWS if self._surveyed_peak is None else SURVEY_ROWS
        schema = self.copy.plan.schema
        row_bytes = schema.with_digests().row_bytes
        count //= schema.steps_per_row
        count = min(count, max(self._batch_size, SURVEY_BYTES // row_bytes))
        largest = self.copy.largest_rewards
        self._is_survey_due, self._surveyed_peak = False, largest.peak
        rows = self.copy.gather(self.copy.draw(count, generator), image_rows=self._batch_size)
        peaks = self.copy.observation_peaks.take()
        return Survey(rows, self._survey_gap * self._batch_size, largest.sizes, peaks)

    def draw(self, generator: torch.Generator) -> Draw:
        slots, tree = self.copy.draw(self._batch_size, generator), self.copy.tree
        return Draw(self.copy.gather(slots), tree.masses.index_select(0, slots) if tree else None)

    def report(self, priorities: Tensor) -> None:
        if self.copy.tree:
            self.copy.tree.report(priorities)

    def return_priorities(self) -> bool:
        if not self.copy.tree:
            return True
        self.poll()
        for shard in filter(self._tails.can_send, range(len(self.copy.plan.capacities))):
            self._tails.send(shard, *self.copy.take_priorities(shard))
        return not self._tails.is_sending
