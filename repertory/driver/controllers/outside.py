"""The outside actors' controller: it stores their transitions, and tops their allowances up.

They get no orders, since a robot cannot wait for one. Each has an allowance of env steps instead.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from repertory.backends.remote.roster import AWAY_AFTER_S, Bulletin, Member
from repertory.driver.calls import Deadline
from repertory.driver.controllers.shards import ShardController
from repertory.driver.fleet import Fleet
from repertory.driver.run import Run
from repertory.driver.stalls import Wait
from repertory.monitor.status import OutsideStatus
from repertory.protos.data import concatenate
from repertory.protos.support.errors import RunFailedError
from repertory.replay_server.client.writer import ReplayWriter
from repertory.roles.messages import LastRows, RolloutReport

# An allowance lasts at least this long, where pacing permits.
ALLOWANCE_S = 2.0
FIRST_NEED, MAX_NEED = 32, 512
BYTES_PER_INSERT = 8 * 2**20


@dataclass
class _Pace:
    """What is known of one actor's speed."""

    active_at: float
    # The allowance that keeps it busy, and which pacing counts as in flight.
    need: int = FIRST_NEED
    steps_per_s: float = 0.0
    policy_updates: int | None = None
    # The run's own actors had been given this many turns when it was last topped up.
    own_turns: int = 0


class OutsideController:
    """An allowance that lies unused for a while stays valid, but is no longer kept from others."""

    def __init__(self, run: Run, fleet: Fleet, shards: ShardController) -> None:
        self._run = run
        self._roster = run.roster
        self._supervisor = fleet.supervisor
        self._pool = fleet.pool
        self._shards = shards
        self._writer = ReplayWriter(shards.links, origin=run.parts.rollout.row_origin)
        self._paces: dict[Member, _Pace] = {}
        self._stepped_at, self._delivered_at = fleet.supervisor.now, -math.inf
        # Those that are present, with the one that has waited longest first.
        self.actors: dict[Member, None] = {}
        run.roster.wake = fleet.backend.wake

    @property
    def unstored_rows(self) -> int:
        return self._writer.unstored_rows

    @property
    def has_left(self) -> bool:
        """Whether every actor has gone, and the replay buffer has all that they delivered."""
        return not (self.actors or self._roster.has_deliveries or self.unstored_rows)

    @property
    def is_delivering(self) -> bool:
        """Whether transitions are still coming in, as a long queue does over a slow network."""
        return not self.has_left and self._supervisor.now - self._delivered_at < AWAY_AFTER_S

    @property
    def in_flight(self) -> int:
        return sum(self._paces[member].need for member in self.actors)

    @property
    def granted(self) -> int:
        since = self._supervisor.now - AWAY_AFTER_S
        active = (member for member in self.actors if self._paces[member].active_at > since)
        return sum(member.allowance for member in active) + self._roster.untaken_env_steps

    def receive(self) -> None:
        run, roster, now = self._run, self._roster, self._supervisor.now
        roster.bulletin = Bulletin(run.weights.for_acting, run.state.env_steps, run.gamma)
        self._stepped_at = now if run.state.is_paused or run.state.is_offline else self._stepped_at
        present = dict.fromkeys(roster.present("actor"))
        self.actors = {member: None for member in self.actors if member in present} | present
        self._paces = {member: self._paces.get(member) or _Pace(now) for member in self.actors}
        if self._shards.in_service and self._writer.all_sent():
            deliveries = roster.take(BYTES_PER_INSERT)
            if parts := [delivery.rows for _, delivery in deliveries if delivery.rows]:
                self._writer.write(concatenate(parts))
                self._delivered_at = now
            for member, delivery in deliveries:
                self._hear(member, delivery.report)
        roster.spare_env_steps = max(0, run.state.env_steps_left - self.granted)
        lost, self._writer.lost_rows = self._writer.lost_rows + roster.take_lost_rows(), 0
        run.hear_last_rows(LastRows(0, lost))

    def top_up(self, paced: float, left: float, own_turns: int, own_waiting: int) -> None:
        """Shares out what pacing and the budget leave, by turns with the run's own actors."""
        granted, rows_per_env_step = self.granted, self._run.plan.rows_per_env_step
        room = min(paced, left) - granted
        for member in list(self.actors):
            pace = self._paces[member]
            usable = min(_cover_s(member) * pace.steps_per_s, min(paced, left) / len(self.actors))
            target = max(pace.need, usable)
            is_its_turn = own_turns - pace.own_turns >= own_waiting
            is_behind = member.queued_s > _cover_s(member) / 2
            spare = member.allowance - is_behind * member.queued_rows / rows_per_env_step
            if spare > target / 2 or not is_its_turn:
                continue
            if room < max(1, min(pace.need / 2, left - granted)):
                break
            grant = math.floor(min(target - spare, room))
            self._run.state.note_first_step()
            member.limit = max(member.limit, member.delivered) + grant
            room -= grant
            pace.active_at, pace.own_turns = self._supervisor.now, own_turns
            self.actors[member] = self.actors.pop(member)

    def dismiss(self) -> None:
        self._roster.dismissed.add("actor")

    def waits(self) -> Iterator[Wait]:
        """Those of a run that has no other actors."""
        is_held = any(member.is_paused for member in self.actors)
        if self._run.state.env_steps_left <= 0 or is_held:
            self._stepped_at = self._supervisor.now
        elif self._supervisor.now - self._stepped_at > 1:
            what = "an outside actor's step" if self.actors else "an outside actor to join"
            yield absence(self._run, what, self._stepped_at, self._supervisor.now)

    def unused_allowances(self) -> Iterator[Wait]:
        """Beside other actors too: a silent one may hold all that pacing or the budget leave."""
        if self.granted:
            yield Wait("an outside actor's step", self._supervisor.now)

    def status(self) -> tuple[OutsideStatus, ...]:
        def lag_updates(member: Member) -> int | None:
            pace = self._paces.get(member)
            updates = pace.policy_updates if pace else None
            return None if updates is None else max(0, self._run.state.updates - updates)

        return tuple(
            OutsideStatus(
                m.role,
                m.host,
                m.pid,
                m.delivered,
                lag_updates(m),
                round(m.queued_s, 3),
                m.queued_rows,
            )
            for m in self._roster.present()
        )

    def _hear(self, member: Member, report: RolloutReport) -> None:
        self._run.hear_rollout(str(member), report, len(self.actors) + self._pool.working)
        if report.env_steps and (pace := self._paces.get(member)):
            pace.active_at = self._stepped_at = self._supervisor.now
            pace.steps_per_s = report.env_steps / max(report.elapsed_s, 1e-6)
            enough = max(_cover_s(member) * pace.steps_per_s, 4 * report.env_steps)
            pace.need, pace.policy_updates = math.ceil(min(MAX_NEED, enough)), report.policy_updates


def _cover_s(member: Member) -> float:
    """For how long an allowance should last. A top-up takes two calls to arrive."""
    return ALLOWANCE_S + 8 * min(member.gaps_s)


def absence(run: Run, what: str, since: float, now: float) -> Wait:
    """The wait of a run that has only outside actors. Past its limit, the run fails."""
    limit = Deadline(run.setup.actors.absence_timeout_s, "actors.absence_timeout_s")
    if limit.is_missed(now - since):
        raise RunFailedError(f"the run waited {limit} for {what}")
    return Wait(what, since)
