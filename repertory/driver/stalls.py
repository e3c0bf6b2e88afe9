"""Stall detection: a run that makes no progress says what it waits for, and fails after a limit."""

import logging
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from repertory.config.sections import ClusterSection
from repertory.driver.calls import Deadline
from repertory.protos.support.errors import RunFailedError

logger = logging.getLogger(__name__)

# A wait shows in the status after the first of these, and in the log after the second.
SHOW_AFTER_S, LOG_AFTER_S = 2.0, 10.0


def stall_limit(settings: ClusterSection) -> Deadline:
    return Deadline(settings.stall_timeout_s, "cluster.stall_timeout_s")


class Wait(NamedTuple):
    """Something that holds the run up. Whoever reports it also enforces its limit."""

    what: str
    since: float
    # Detail that may change while the wait lasts.
    why: str = ""

    def __str__(self) -> str:
        return f"{self.what}: {self.why}" if self.why else self.what


class Blockages:
    """The workers of one role that get nowhere because they cannot reach the shards."""

    def __init__(self, limit: Deadline) -> None:
        self.limit = limit
        self._waits: dict[object, Wait] = {}

    def __len__(self) -> int:
        return len(self._waits)

    def note(self, slot: object, cause: str, now: float) -> bool:
        """Returns whether this slot has now been blocked for longer than the limit. With no
        cause, as while the shard in question is replaced, the last one stands."""
        since = self._waits[slot].since if slot in self._waits else now
        cause = cause or self.cause(slot)
        self._waits[slot] = Wait(f"{slot} to reach the replay buffer", since, cause)
        return self.limit.is_missed(now - since)

    def cause(self, slot: object) -> str:
        return self._waits[slot].why if slot in self._waits else ""

    def clear(self, slot: object) -> None:
        self._waits.pop(slot, None)

    def clear_all(self) -> None:
        self._waits.clear()

    def oldest(self) -> list[Wait]:
        return list(islice(self._waits.values(), 1))


class StallWatch:
    """Picks the wait to show. It fails a run that is stalled with no wait to explain it."""

    def __init__(self, limit: Deadline) -> None:
        self._limit = limit
        self._progress = -1
        self._progress_at = self._explained_at = 0.0
        self._logged: set[str] = set()

    def observe(self, now: float, progress: int, waits: Iterable[Wait]) -> str | None:
        """`progress` is any count that rises with env steps and with updates. `waits` come with
        the deepest cause first."""
        waits = list(waits)
        if progress != self._progress:
            self._progress, self._progress_at = progress, now
        if waits:
            self._explained_at = now
        elif self._limit.is_missed(now - max(self._progress_at, self._explained_at)):
            raise RunFailedError(f"no env step and no update was made for {self._limit}")
        self._logged &= {wait.what for wait in waits}
        is_stalled = progress == 0 or now - self._progress_at > SHOW_AFTER_S
        shown = next((w for w in waits if is_stalled or now - w.since > SHOW_AFTER_S), None)
        if shown and now - shown.since > LOG_AFTER_S and shown.what not in self._logged:
            self._logged.add(shown.what)
            logger.info("Waiting for %s", shown)
        return str(shown) if shown else None
