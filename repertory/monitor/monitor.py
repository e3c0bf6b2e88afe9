"""The monitor: it completes each status with the statistics, and hands it to the sinks."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from repertory.diagnosis.case import Case, Finding
from repertory.diagnosis.findings import findings_of
from repertory.diagnosis.history import History
from repertory.monitor.statistics import Statistics
from repertory.monitor.status import Endpoints, Measures, Moment, Record, Status
from repertory.store.journal import OFFLINE_UPDATES

logger = logging.getLogger(__name__)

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
        # By whole names, for the diagnosis.
        self.settings: Mapping[str, Any] = {}
        self._history = History()
        self._named: set[str] = set()

    def recall(self, records: Iterable[Mapping[str, float]]) -> None:
        """Takes those of earlier invocations."""
        self._history = History(records)

    def advertise(self, endpoints: Endpoints) -> None:
        self._endpoints = endpoints

    def publish(self, status: Status) -> None:
        """Takes the driver's part of a status, without endpoints, measures, findings or records."""
        totals, statistics = status.totals, self.statistics
        now = Moment(totals.env_steps, totals.updates, totals.wall_s)
        measures = statistics.measure(now)
        if status.status == "paused":
            measures = replace(measures, env_steps_per_s=0.0, updates_per_s=0.0)
        # A start that fails or is refused leaves no history.
        self._is_recording = self._is_recording or status.status == "running"
        is_due = status.has_ended or now.wall_s - self._recorded_at_s >= RECORD_EVERY_S
        if is_due := is_due and self._is_recording:
            self._recorded_at_s = now.wall_s
            statistics.record_episodes(now)
            statistics.record(now, _progress(status, measures))
        records = statistics.take_records() if self._is_recording else ()
        if offline := totals.offline_updates:
            records = tuple(
                Record(at, {**values, OFFLINE_UPDATES: min(offline, at.updates)})
                for at, values in records
            )
        for at, values in records:
            self._history.add({**at._asdict(), **values})
        self.latest = status = replace(
            status,
            endpoints=self._endpoints,
            measures=measures,
            curves=self._history.curves() if is_due else self.latest.curves,
            findings=self._diagnose(status) if is_due else self.latest.findings,
            records=records,
            latencies=statistics.take_latencies(),
        )
        for sink in self._sinks:
            sink.show(status)

    def _diagnose(self, status: Status) -> tuple[Finding, ...]:
        """Each finding is logged when it first arises, unless the run's error says the same."""
        findings = findings_of(Case(self._history, self.settings, status.status, status.reason))
        for finding in findings:
            if finding.title not in self._named and status.status != "failed":
                self._named.add(finding.title)
                logger.warning("%s", finding)
        return tuple(findings)


def _progress(status: Status, measures: Measures) -> dict[str, float]:
    return {
        **measures.learning,
        "episodes": status.totals.episodes,
        "env_steps_per_s": round(measures.env_steps_per_s, 1),
        "updates_per_s": round(measures.updates_per_s, 1),
        "replay_size": measures.replay_size,
        "actors": status.fleet.actors,
        **{
            f"wait_share_{role}_{cause}": round(share, 3)
            for (role, cause), share in measures.wait_shares.items()
        },
    }
