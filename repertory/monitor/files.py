"""The sinks that write into the run directory: the summary, and the journal."""

import json
import math

from repertory.monitor.status import Status
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.journal import Journal

SUMMARY_EVERY_S = 0.4
# The summary lists every worker, so that of a large fleet is written less often.
_WORKERS_PER_S = 512


class SummarySink:
    """Keeps summary.json current."""

    def __init__(self, directory: RunDirectory) -> None:
        self._path = directory.summary
        self._written_at_s = -math.inf
        self._headline: tuple[object, ...] | None = None

    def show(self, status: Status) -> None:
        every_s = max(SUMMARY_EVERY_S, len(status.fleet.workers) / _WORKERS_PER_S)
        is_old = status.totals.wall_s - self._written_at_s >= every_s
        # In a pause time stands still, while the last turns are still being counted.
        counts = (status.totals.env_steps, status.totals.updates) * (status.status == "paused")
        headline = status.status, status.endpoints, status.measures.change_counts, counts
        if is_old or status.has_ended or headline != self._headline:
            text = json.dumps(status.summary(), indent=2) + "\n"
            write_atomically(self._path, text.encode(), durable=False)
            self._written_at_s = status.totals.wall_s
            self._headline = headline


class JournalSink:
    """Appends the records to metrics.jsonl and TensorBoard's events, which the first one opens."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._journal: Journal | None = None

    def show(self, status: Status) -> None:
        for at, values in status.records:
            self._journal = self._journal or Journal(self._directory)
            counters = {"updates": at.updates, "wall_s": round(at.wall_s, 3)}
            self._journal.write(at.env_steps, {**counters, **values})

    def close(self) -> None:
        if self._journal:
            self._journal.close()
