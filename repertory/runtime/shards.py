"""The driver's side of replay: which shards are in service, and what they hold."""

import logging
import time
from collections import Counter
from concurrent.futures import Future
from functools import partial

from protos.errors import InputError
from protos.replay_pb2 import ShardStats
from repertory.errors import RunFailedError
from repertory.runtime.fleet import Fleet, Slot, State
from repertory.runtime.plan import Plan
from repertory.runtime.roles.connections import Connections
from repertory.runtime.session import Session
from repertory.store.saver import Lane
from replay_server.client.links import RemoteLink, ShardUnavailableError, answer

logger = logging.getLogger(__name__)

ASK_EVERY_S, ASK_EVERY_S_WHILE_COLD = 0.5, 0.05
# A round of questions ends without a shard that takes longer than this.
ANSWER_WAIT_S = 1.0


class Shards:
    """Those that the run starts itself, or those at `replay.addresses`."""

    def __init__(self, session: Session, fleet: Fleet) -> None:
        self._session = session
        self._fleet = fleet
        replay = session.config.replay
        self._is_external = bool(replay.addresses)
        self._count = len(replay.addresses) or replay.shards
        self.addresses = dict(enumerate(replay.addresses))
        self.slots = (
            [] if self._is_external else [fleet.add("shard", i) for i in range(self._count)]
        )
        self._connections = Connections(session.outlets.access)
        self.links = self._connections.links
        self._restoring: dict[Slot, tuple[Lane, RemoteLink]] = {}
        self._has_opened = False
        self._is_closed = False
        self._questions: dict[int, Future[ShardStats]] = {}
        self._asked_at, self._env_steps_then = 0.0, 0
        self._heard_at = dict.fromkeys(range(self._count), time.monotonic())

    @property
    def in_service(self) -> dict[int, str]:
        """At the start, none until all are: a half-restored replay would look like a cold one."""
        self._has_opened = self._has_opened or len(self.addresses) == self._count
        return dict(self.addresses) if self._has_opened else {}

    @property
    def is_awaited(self) -> bool:
        """Whether the first update, or the end of the run, waits for a shard's answer."""
        return bool(self._questions) and self._is_eager

    @property
    def _is_eager(self) -> bool:
        return not self._session.pacer.is_warm or self._session.env_steps_left <= 0

    def maintain(self, plan: Plan) -> None:
        for slot in self.slots:
            if slot.state is not State.WORKING:
                self.addresses.pop(slot.index, None)
            if slot.state is State.EMPTY:
                self._start(slot, plan)
        self._admit_restored()
        self._connections.follow(self.in_service)
        self._listen()

    def _start(self, slot: Slot, plan: Plan) -> None:
        assert slot.identity
        if slot.life == 0:
            nodes = Counter(other.identity.node for other in self.slots if other.identity)
            self._session.check_replay_memory(
                nodes[slot.identity.node], slot.identity.available_bytes
            )
        replay, rng = plan.config.replay, plan.rng("shard", slot.index, slot.life)
        self._fleet.start(
            slot, replay.shard_capacity, replay.exponent, rng, plan.access, slot.identity.ip
        )
        self._fleet.call(slot, "address", then=partial(self._restore, slot))

    def _restore(self, slot: Slot, address: str) -> None:
        session, life = self._session, slot.life
        lane, link = Lane(), RemoteLink(address, session.outlets.access)
        self._restoring[slot] = lane, link
        if life or session.inheritance.snapshot is not None:

            def cancelled() -> bool:
                return self._is_closed or slot.life != life

            lane.submit(
                "restore", partial(session.saver.restore_replay, slot.index, link, cancelled)
            )

    def _admit_restored(self) -> None:
        for slot, (lane, link) in list(self._restoring.items()):
            if lane.is_idle or slot.state is not State.WORKING:
                del self._restoring[slot]
                link.close()
                if slot.state is State.WORKING:
                    try:
                        lane.check()
                    except (ShardUnavailableError, TimeoutError) as error:
                        self._fleet.fail(slot, f"it failed while its rows were restored: {error}")
                    else:
                        self.addresses[slot.index] = link.address
                        self._heard_at[slot.index] = time.monotonic()

    def _listen(self) -> None:
        session, now = self._session, time.monotonic()
        if self._questions:
            if (
                all(q.done() for q in self._questions.values())
                or now - self._asked_at > ANSWER_WAIT_S
            ):
                self._record_answers()
            return
        every_s = ASK_EVERY_S_WHILE_COLD if self._is_eager else ASK_EVERY_S
        has_grown = self._is_eager and session.pacer.env_steps != self._env_steps_then
        if self._has_opened and (has_grown or now - self._asked_at >= every_s):
            self._ask()
            if not self._questions:
                self._record_answers()

    def _ask(self) -> None:
        self._asked_at, self._env_steps_then = time.monotonic(), self._session.pacer.env_steps
        self._questions = {shard: link.stats() for shard, link in self.links.items()}

    def _record_answers(self) -> None:
        stats: dict[int, ShardStats | None] = dict.fromkeys(range(self._count))
        for shard, question in self._questions.items():
            stats[shard] = answer(question) if question.done() else None
            if stats[shard]:
                self._heard_at[shard] = time.monotonic()
        self._questions = {}
        self._session.record_shards(stats, self._env_steps_then)
        if self._is_external:
            self._check_external(stats)
            return
        for slot in self.slots:
            if (own := stats[slot.index]) and own.inserted:
                slot.failures = 0
            silent_s = self._asked_at - self._heard_at[slot.index]
            if slot.index in self.links and silent_s > self._session.config.cluster.ping_timeout_s:
                self._fleet.fail(slot, f"its gRPC server was silent for {silent_s:.0f} s")

    def _check_external(self, stats: dict[int, ShardStats | None]) -> None:
        config, answered = self._session.config, [each for each in stats.values() if each]
        if any(each.prioritized != config.replay.prioritized for each in answered):
            raise InputError(
                "replay.prioritized must match the --prioritized of every replay-server"
            )
        if (
            len(answered) == self._count
            and sum(s.capacity for s in answered) < config.replay.warmup_rows
        ):
            raise InputError(
                "replay.warmup_rows is above the capacity of the shards at replay.addresses"
            )
        silent_s = self._asked_at - max(self._heard_at.values())
        started = self._session.pacer.is_warm or self._session.pacer.updates
        if silent_s > (
            config.cluster.replacement_timeout_s if started else config.cluster.ping_timeout_s
        ):
            raise RunFailedError(
                f"no shard at {', '.join(config.replay.addresses)} answered in {silent_s:.0f} s"
            )

    def take_last_stats(self) -> None:
        if self._session.plan:
            self._ask()
            deadline = time.monotonic() + ANSWER_WAIT_S
            while (
                not all(q.done() for q in self._questions.values()) and time.monotonic() < deadline
            ):
                time.sleep(0.005)
            done = {
                shard: q for shard, q in self._questions.items() if q.done() and not q.exception()
            }
            self._session.progress.shards |= {shard: q.result() for shard, q in done.items()}

    def close(self) -> None:
        self._is_closed = True
        self._connections.follow({})
