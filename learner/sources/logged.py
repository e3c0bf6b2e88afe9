"""Batches of logged transitions: alone, or mixed with live ones as in RLPD (Ball et al., 2023)."""

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.extremes import LargestRewards
from repertory.learner.sources.resident import SURVEY_BYTES, SURVEY_ROWS
from repertory.learner.sources.samplers import UniformSampler
from repertory.learner.sources.source import BatchSource, Columns, Draw, Survey
from repertory.learner.sources.table import Table
from repertory.protos.data import HELD_OUT, Rows, count_rows
from repertory.protos.rows import Schema

SURVEY_GAP = 256


class LoggedData:
    """The transitions of data sets, fixed on the learner's device. Those that are held out come
    last, and are never drawn."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self.device, rows = device, dict(rows)
        self._size, schema = (
            count_rows(rows),
            Schema.of({k: rows[k] for k in rows if k != HELD_OUT}),
        )
        self._learned = self._size - int(np.count_nonzero(rows.pop(HELD_OUT, ())))
        self._table = Table(schema, self._size, device)
        # A piece at a time, since writing makes a copy.
        piece = max(1, SURVEY_BYTES // schema.row_bytes)
        for start in range(0, self._size, piece):
            slots = slice(start, min(start + piece, self._size))
            self._table.write(slots, {name: column[slots] for name, column in rows.items()})
        self._sampler = UniformSampler(1, device)
        self._sampler.cover([slice(0, self._learned)])
        self.sample_rows = max(1, min(piece, SURVEY_ROWS // schema.steps_per_row))
        self.largest_rewards = LargestRewards()
        self.largest_rewards.add(rows["reward"][: self._learned])

    def draw(self, count: int, generator: torch.Generator) -> Columns:
        return self._table.gather(self._sampler.draw(count, generator))

    def samples(self) -> dict[str, Columns]:
        """The same few each time, of those that are learned from and of any that are held out."""
        ends = {"logged": (0, self._learned), "held_out": (self._learned, self._size)}
        spaced = torch.arange(self.sample_rows, device=self.device)
        return {
            name: self._table.gather(first + spaced * (end - first) // self.sample_rows)
            for name, (first, end) in ends.items()
            if end > first
        }


class LoggedSource(BatchSource):
    """Whole batches of logged transitions, for offline learning."""

    def __init__(self, data: LoggedData, batch_size: int) -> None:
        self.device, self._data, self._batch_size = data.device, data, batch_size
        self._batches_to_survey, self._is_survey_due = 0, False

    def ready(self, wanted: int) -> int:
        if not self._batches_to_survey:
            self._batches_to_survey, self._is_survey_due = SURVEY_GAP, True
        granted = min(wanted, self._batches_to_survey)
        self._batches_to_survey -= granted
        return granted

    def take_survey(self, generator: torch.Generator) -> Survey | None:
        if not self._is_survey_due:
            return None
        self._is_survey_due, data = False, self._data
        rows = data.draw(data.sample_rows, generator)
        return Survey(rows, SURVEY_GAP * self._batch_size, data.largest_rewards.sizes)

    def draw(self, generator: torch.Generator) -> Draw:
        return Draw(self._data.draw(self._batch_size, generator), None)

    def report(self, priorities: Tensor) -> None:
        """They are drawn uniformly."""

    def poll(self) -> None:
        """Nothing more will come."""

    def return_priorities(self) -> bool:
        return True


class MixedSource(BatchSource):
    """Adds `demo_rows` to each of the `live` source's batches, which have `live_rows`."""

    def __init__(
        self, live: BatchSource, live_rows: int, demos: LoggedData, demo_rows: int
    ) -> None:
        self.device = live.device
        self._live, self._live_rows = live, live_rows
        self._demos, self._demo_rows = demos, demo_rows

    @property
    def is_behind(self) -> bool:
        return self._live.is_behind

    def poll(self) -> None:
        self._live.poll()
        self.layout = self._live.layout

    def ready(self, wanted: int) -> int:
        granted = self._live.ready(wanted)
        self.layout = self._live.layout
        return granted

    def take_survey(self, generator: torch.Generator) -> Survey | None:
        if (live := self._live.take_survey(generator)) is None:
            return None
        ratio = self._demo_rows / self._live_rows
        count = max(1, round(ratio * min(len(column) for column in live.rows.values())))
        shown = self._demos.draw(count, generator)
        rows = {
            name: torch.cat([own[: round(count / ratio)], shown[name]])
            for name, own in live.rows.items()
        }
        largest = -np.sort(-np.append(live.largest_rewards, self._demos.largest_rewards.sizes))
        return Survey(rows, round(live.stands_for * (1 + ratio)), largest, live.peaks)

    def draw(self, generator: torch.Generator) -> Draw:
        live, chances = self._live.draw(generator)
        shown = self._demos.draw(self._demo_rows, generator)
        if chances is not None:  # A demonstration weighs as much as a usual live transition.
            chances = torch.cat([chances, chances.mean().expand(self._demo_rows)])
        return Draw({name: torch.cat([live[name], shown[name]]) for name in live}, chances)

    def report(self, priorities: Tensor) -> None:
        self._live.report(priorities[: self._live_rows])

    def return_priorities(self) -> bool:
        return self._live.return_priorities()
