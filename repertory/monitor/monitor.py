"""The monitor: it completes each status with the statistics, and hands it to the sinks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from repertory.monitor.statistics import Statistics
from repertory.monitor.status import Endpoints, Measures, Moment, Status

RECORD_EVERY_S = 2.0


class Sink(Protocol):
    """Shows or stores the status. It gets several a second, and decides how many to use."""

    def show(self, status: Status) -> None: ...


class Monitor:
    """Passes the run's status to its sinks. `latest` is replaced and never changed, so any thread
    may read it."""

    def __init__(self, algorithm: str, sinks: Sequence[Sink]) -> None:
        self.statistics = Statistics(algorithm)
        self.latest = Status(measures=Measures(algorithm))
        self._sinks = sinks
        self._endpoints = Endpoints()
        self._recorded_at_s = -math.inf
        self._is_recording = False

    def advertise(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints

    def publish(self, status: Status) -> None:
        """Takes the driver's part of a status, without endpoints, measures or records."""
        totals, statistics = status.totals, self.statistics
        now = Moment(totals.env_steps, totals.updates, totals.wall_s)
        measures = statistics.measure(now)
        # A start that fails or is refused leaves no history.
        self._is_recording = self._is_recording or status.status == "running"
        if self._is_recording and (
            status.has_ended or now.wall_s - self._recorded_at_s >= RECORD_EVERY_S
        ):
            self._recorded_at_s = now.wall_s
            statistics.record_episodes(now)
            statistics.record(now, _progress(status, measures))
        self.latest = status = replace(
            status,
            endpoints=self._endpoints,
            measures=measures,
            records=statistics.take_records() if self._is_recording else (),
            latencies=statistics.take_latencies(),
        )
        for sink in self._sinks:
            sink.show(status)


def _progress(status: Status, measures: Measures) -> dict[str, float]:
    return {
        **measures.learning,
        "episodes": status.totals.episodes,
        "env_steps_per_s": round(measures.env_steps_per_s, 1),
        "updates_per_s": round(measures.updates_per_s, 1),
        "replay_size": measures.replay_size,
        "actors": status.fleet.actors,
    }
