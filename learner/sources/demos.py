"""Batches that mix live transitions with demonstrations, as in RLPD (Ball et al., 2023)."""

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.extremes import LargestRewards
from repertory.learner.sources.samplers import UniformSampler
from repertory.learner.sources.source import BatchSource, Columns, Draw, Survey
from repertory.learner.sources.table import Table
from repertory.protos.data import Rows, count_rows
from repertory.protos.rows import Schema


class Demonstrations:
    """The demonstrations' transitions, fixed on the learner's device."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        slots = slice(0, count_rows(rows))
        self._table = Table(Schema.of(rows), slots.stop, device)
        self._table.write(slots, rows)
        self._sampler = UniformSampler(1, device)
        self._sampler.cover([slots])
        self.largest_rewards = LargestRewards()
        self.largest_rewards.add(rows["reward"])

    def draw(self, count: int, generator: torch.Generator) -> Columns:
        return self._table.gather(self._sampler.draw(count, generator))


class MixedSource(BatchSource):
    """Adds `demo_rows` to each of the `live` source's batches, which have `live_rows`."""

    def __init__(
        self, live: BatchSource, live_rows: int, demos: Demonstrations, demo_rows: int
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
