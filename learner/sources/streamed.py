"""Batches that the shards sample and send, for a buffer that does not fit the learner's device."""

from collections import deque
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.extremes import LargestRewards
from repertory.learner.sources.source import BatchSource, Draw, Survey, upload
from repertory.protos.data import Sample
from repertory.protos.rows import Schema
from repertory.protos.support.errors import DivergedError

SAMPLE_ROWS = 4096
SAMPLE_BYTES = 8 * 2**20


class Samples(Protocol):
    def poll(self) -> Sample | None: ...

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None: ...


def batches_per_sample(schema: Schema, batch_size: int) -> int:
    """Enough to spread the cost of a call, and few enough to keep priorities fresh."""
    fitting = min(SAMPLE_ROWS, SAMPLE_BYTES // schema.row_bytes) // batch_size
    return max(1, min(fitting, 32))


class StreamedReplay(BatchSource):
    """Holds one sample of up to `batches` batches on the device, and draws them in turn."""

    def __init__(
        self,
        samples: Samples,
        schema: Schema,
        batch_size: int,
        batches: int,
        prioritized: bool,
        device: torch.device,
    ) -> None:
        self.device = device
        self._samples = samples
        self._batch_size = batch_size
        self._batches = batches
        self._prioritized = prioritized
        self._columns = {
            name: torch.tensor(blank, device=device).unflatten(0, (batches, batch_size))
            for name, blank in schema.blank(batches * batch_size).items()
        }
        self._chances = torch.ones(batches, batch_size, device=device)
        self._priorities = torch.zeros(batches, batch_size, device=device)
        self._turn = torch.zeros(1, dtype=torch.int64, device=device)
        self._batches_left = 0
        self._survey: Survey | None = None
        self._largest_rewards = LargestRewards()
        self._keys: np.ndarray | None = None
        self._returning: deque[tuple[np.ndarray, Tensor, torch.cuda.Event | None]] = deque()

    def ready(self, wanted: int) -> int:
        if not self._batches_left:
            self.poll()
            if (sample := self._samples.poll()) and len(sample.keys) >= self._batch_size:
                self._take(sample)
        granted = min(wanted, self._batches_left)
        self._batches_left -= granted
        return granted

    def take_survey(self, generator: torch.Generator) -> Survey | None:
        survey, self._survey = self._survey, None
        return survey

    def draw(self, generator: torch.Generator) -> Draw:
        rows = {name: held.index_select(0, self._turn)[0] for name, held in self._columns.items()}
        chances = self._chances.index_select(0, self._turn)[0] if self._prioritized else None
        return Draw(rows, chances)

    def report(self, priorities: Tensor) -> None:
        if self._prioritized:
            self._priorities.index_copy_(0, self._turn, priorities[None])
        # Rehearsals for a recording may draw more batches than there are.
        self._turn.add_(1).clamp_(max=self._batches - 1)

    def poll(self) -> None:
        if self._keys is not None and not self._batches_left:
            drawn = self._priorities.view(-1)[: len(self._keys)]
            host, copied = drawn.to("cpu", non_blocking=True, copy=True), None
            if self.device.type == "cuda":
                copied = torch.cuda.Event()
                copied.record()
            self._returning.append((self._keys, host, copied))
            self._keys = None
        while self._returning:
            keys, host, copied = self._returning[0]
            if copied is not None and not copied.query():
                return
            self._returning.popleft()
            if not np.isfinite(priorities := host.numpy()).all():
                raise DivergedError("the critic's loss")
            self._samples.update_priorities(keys, priorities)

    def return_priorities(self) -> bool:
        self.poll()
        return not self._returning

    def _take(self, sample: Sample) -> None:
        self._batches_left = batches = min(len(sample.keys) // self._batch_size, self._batches)
        count = batches * self._batch_size

        def deal(column: np.ndarray) -> np.ndarray:
            """[N, ...] → [K, B, ...], like cards, so that every batch draws on every shard."""
            return column[:count].reshape(-1, batches, *column.shape[1:]).swapaxes(0, 1)

        for name, held in self._columns.items():
            held[:batches] = upload(deal(sample.rows[name]), self.device)
        if self._prioritized:
            chances = sample.probabilities / sample.probabilities.max()
            self._chances[:batches] = upload(deal(chances), self.device)
            self._keys = deal(sample.keys).reshape(-1, 3)
        self._turn.zero_()
        rows = {name: held[:batches].flatten(0, 1) for name, held in self._columns.items()}
        self._largest_rewards.add(sample.rows["reward"][:count], sample.keys[:count])
        self._survey = Survey(rows, count, self._largest_rewards.sizes)
