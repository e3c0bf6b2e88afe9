"""The shards' controller: it starts and restores shards, and keeps the list of those in service."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from repertory.backends.clock import Jobs
from repertory.driver.calls import Deadline
from repertory.driver.controllers.shard_polls import ShardPolls
from repertory.driver.fleet import Fleet
from repertory.driver.run import Run
from repertory.driver.stalls import Wait
from repertory.driver.supervisor import Slot, State
from repertory.memory import require_room_for_shards
from repertory.protos.support.errors import InputError, RunFailedError
from repertory.protos.transport import is_wildcard
from repertory.replay_origin import require_same_origin
from repertory.replay_server.client.links import RemoteLink, ShardUnavailableError

if TYPE_CHECKING:
    from repertory.roles.shard import ShardRole

logger = logging.getLogger(__name__)

# Workers notice a dying shard before the driver does, so only a lasting error is worth a warning.
WARN_AFTER_S = 5.0


@dataclass
class _Restore:
    link: RemoteLink
    jobs: Jobs
    began_at: float
    progress_at: float
    is_cancelled: bool = False


class ShardController:
    """Looks after the run's own shards, or else those at `replay.addresses`."""

    def __init__(self, run: Run, fleet: Fleet) -> None:
        backend, supervisor, slots = fleet.backend, fleet.supervisor, fleet.shards
        self._run = run
        self._backend = backend
        self._supervisor = supervisor
        self._slots = slots
        self._standalone = run.plan.replay.addresses
        self._restores: dict[Slot[ShardRole], _Restore] = {}
        self._restored_rows: dict[int, int] = {}
        self._cut_off_since: dict[str, float] = {}
        self._warned_of: set[str] = set()
        self._has_opened = False
        self.links = {i: backend.link(a, run.access) for i, a in enumerate(self._standalone)}
        count = len(self._standalone) or len(slots)
        self._polls = ShardPolls(run, backend, supervisor, self.links, count)
        # Addresses by index. A change makes a new dict, since orders hold on to the old one.
        self.in_service: dict[int, str] = {}
        supervisor.watch("shard", self._forget)

    @property
    def are_checked(self) -> bool:
        """Whether standalone shards, if any, have been seen to suit this run."""
        return self._has_opened or not self._standalone

    def advance(self, unstored_rows: int) -> None:
        """`unstored_rows` are those that actors hold."""
        for slot in list(self._supervisor.having("shard", State.EMPTY)):
            self._start(slot)
        for slot, restore in list(self._restores.items()):
            self._follow_restore(slot, restore)
        if (self._has_opened or self._standalone) and self._polls.advance(unstored_rows):
            self._check_standalone() if self._standalone else self._check_own()

    def ask_once_more(self) -> None:
        self._polls.ask(unstored_rows=0)

    def has_answered(self) -> bool:
        """Whether `ask_once_more` has had its answers, which then are in the status."""
        return self._polls.collect()

    def rows_to_come(self, node: str) -> int:
        """How many more transitions the shards that are on this node, or may yet be, will take."""
        capacity = self._run.plan.replay.shard_capacity
        beside = (s.index for s in self._slots if not s.identity or s.identity.node == node)
        return sum(capacity - (s.size if (s := self._polls.stats[i]) else 0) for i in beside)

    def explain(self, slot: Slot[Any], unreachable: Mapping[str, str]) -> str | None:
        """A worker's error for a shard that does answer the driver, so that the way is at fault."""
        for shard, link in self.links.items() if unreachable else ():
            if (error := unreachable.get(link.address)) and self._polls.stats[shard]:
                since = self._cut_off_since.setdefault(link.address, self._supervisor.now)
                if self._supervisor.now - since > WARN_AFTER_S:
                    self._warn_once(
                        f"{slot.role} {link.address}",
                        f"{str(slot).capitalize()} cannot reach {error}. For a firewall, "
                        "cluster.ports fixes the shards' ports",
                    )
                return error
        return None

    def waits(self) -> Iterator[Wait]:
        for slot, restore in self._restores.items():
            yield Wait(f"the saved transitions of {slot}", restore.began_at)
        for shard, link in self.links.items():
            if not self._polls.stats[shard] and (self._has_opened or self._standalone):
                heard_at = self._polls.heard_at[shard]
                yield Wait(f"the shard at {link.address}", heard_at, link.last_error or "")

    def close(self) -> None:
        for link in self.links.values():
            link.close()

    def _start(self, slot: "Slot[ShardRole]") -> None:
        identity = slot.identity
        assert identity
        plan, host = self._run.parts.shard, self._run.plan.cluster.host
        if slot.life == 0:
            nodes = Counter(other.identity.node for other in self._slots if other.identity)
            require_room_for_shards(self._run.plan, nodes[identity.node], identity.available_bytes)
        # One address can belong to only one node, and an embedded run's shards need none.
        is_here = identity.node == self._backend.cluster().driver_node
        if self._backend.is_local or not host or not (is_wildcard(host) or is_here):
            host = identity.ip
        supervisor = self._supervisor
        supervisor.start(slot, lambda Role: Role(plan, slot.index, slot.life, host))
        restore = partial(self._restore, slot)
        supervisor.call(slot, lambda shard: shard.address(identity.ip), supervisor.startup, restore)

    def _restore(self, slot: "Slot[ShardRole]", address: str) -> None:
        link, now = self._backend.link(address, self._run.access), self._supervisor.now
        restore = self._restores[slot] = _Restore(link, self._backend.clock.jobs(), now, now)

        def is_cancelled() -> bool:
            restore.progress_at = self._supervisor.now
            return restore.is_cancelled

        def job() -> None:
            rows = self._run.checkpointer.restore_shard(slot.index, link, is_cancelled)
            self._restored_rows[slot.index] = rows

        self._restored_rows[slot.index] = 0
        if self._run.checkpointer.has_replay:
            restore.jobs.submit("restore", job)
        self._follow_restore(slot, restore)

    def _follow_restore(self, slot: "Slot[ShardRole]", restore: _Restore) -> None:
        supervisor = self._supervisor
        if not restore.jobs.is_idle:
            if supervisor.startup.is_missed(supervisor.now - restore.progress_at):
                supervisor.fail(slot, f"its restore was stuck for {supervisor.startup}")
            return
        try:
            restore.jobs.check()
        except (ShardUnavailableError, TimeoutError) as error:
            supervisor.fail(slot, f"it failed while its transitions were restored: {error}")
            return
        self.links[slot.index] = self._restores.pop(slot).link
        self._polls.meet(slot.index)
        # At the start, none serves until all can: a half-restored buffer would look cold.
        self._has_opened = self._has_opened or len(self.links) == len(self._slots)
        self._announce()

    def _forget(self, slot: "Slot[ShardRole]") -> None:
        if restore := self._restores.pop(slot, None):
            restore.is_cancelled = True
            restore.link.close()
        if link := self.links.pop(slot.index, None):
            link.close()
            self._cut_off_since.pop(link.address, None)
            self._announce()

    def _announce(self) -> None:
        if self._has_opened:
            self.in_service = {shard: link.address for shard, link in sorted(self.links.items())}

    def _check_own(self) -> None:
        limit = self._supervisor.ping
        for slot in self._slots:
            if link := self.links.get(slot.index):
                stats = self._polls.stats[slot.index]
                if stats and stats.inserted > self._restored_rows[slot.index]:
                    self._supervisor.forgive(slot)
                if limit.is_missed(self._polls.silent_s(slot.index)):
                    error = link.last_error or f"shard {link.address}"
                    self._supervisor.fail(slot, f"its server was silent for {limit}: {error}")

    def _check_standalone(self) -> None:
        plan = self._run.plan
        answers = {shard: stats for shard, stats in self._polls.stats.items() if stats}
        for shard, stats in answers.items():
            require_same_origin(self._standalone[shard], stats, self._run.parts.rollout.row_origin)
            if stats.prioritized != plan.replay.prioritized:
                raise InputError(
                    "replay.prioritized must match the --prioritized of every replay-server"
                )
        capacity = sum(stats.capacity for stats in answers.values())
        if len(answers) == len(self.links) and capacity < plan.replay.warmup_rows:
            raise InputError(
                "replay.warmup_rows is above the capacity of the shards at replay.addresses"
            )
        if answers and not self._has_opened:
            self._has_opened = True
            self._announce()
        self._check_standalone_silence()

    def _check_standalone_silence(self) -> None:
        settings, ping = self._run.plan.cluster, self._supervisor.ping
        patient = Deadline(settings.replacement_timeout_s, "cluster.replacement_timeout_s")
        limit = patient if self._has_opened else ping
        errors = {i: link.last_error or f"shard {link.address}" for i, link in self.links.items()}
        if limit.is_missed(min(map(self._polls.silent_s, self.links))):
            raise RunFailedError(f"no shard answered in {limit}: {'; '.join(errors.values())}")
        for shard, error in errors.items():
            if ping.is_missed(self._polls.silent_s(shard)):
                self._warn_once(f"driver {shard}", f"No answer in {ping.limit_s:g} s from {error}")

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned_of:
            self._warned_of.add(key)
            logger.warning("%s", message)
