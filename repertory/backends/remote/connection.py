"""An outside actor's connection: a thread that talks to the run, so that acting never has to."""

import math
import os
import secrets
import socket
import threading
import time
from collections import deque
from typing import NamedTuple

from repertory.actors.evaluator import Evaluation
from repertory.backends.remote import wire
from repertory.backends.remote.dialer import Dialer, RunEndedError, UnknownCallerError
from repertory.backends.remote.outbox import BYTES_PER_REQUEST, Outbox
from repertory.protos import gateway_pb2 as pb
from repertory.protos.data import Rows, Weights
from repertory.protos.spec import Task
from repertory.protos.support.errors import warn_once
from repertory.roles.messages import LEAVE_WAIT_S, RolloutOrder, RolloutReport

# When a reply is this much later than usual, it is not pacing that holds the allowance back.
SILENT_AFTER_S = 0.75
PACE_WINDOW_S = CATCH_UP_S = 5.0
COAST_S = 30.0
# The run takes a batch whole, so this is the most by which one can pass its budget.
MAX_TURN_ENV_STEPS = 512
_JOIN_EVERY_S = 0.2


class TermsChangedError(Exception):
    """The run that answers now wants other transitions than the one that was joined."""


class _Mark(NamedTuple):
    """How far the actor had got at one reply."""

    at: float
    env_steps: int
    is_paused: bool


class Connection:
    """Joins on construction. `outcome` is set once the caller should stop, and says why."""

    def __init__(self, dialer: Dialer, task: Task, evaluates: bool) -> None:
        self._dialer = dialer
        self._application = pb.JoinRequest(
            protocol=wire.PROTOCOL,
            id=secrets.token_hex(16),
            host=socket.gethostname(),
            pid=os.getpid(),
            evaluates=evaluates,
            task=wire.write_task(task),
        )
        self.admission = self._join()
        # It is replaced by each change.
        self.live = self.admission.live
        self.outcome: Exception | None = None
        self._news = threading.Condition()
        self._outbox = Outbox()
        self._reply = pb.ExchangeReply()
        self._weights: Weights | None = None
        self._score: pb.Score | None = None
        # Env steps since it joined: how many it has made, and how many it may.
        self._made = self._limit = 0
        self._tag = self._told_lost_rows = 0
        self._marks: deque[_Mark] = deque()
        # Since when no call has been answered, and when the last silence ended.
        self._asked_at: float | None = None
        self._back_at: float | None = None
        self._round_trips_s = deque([dialer.round_trip_s], maxlen=3)
        self._turned_at = time.monotonic()
        self._is_leaving = self._has_declared_last_steps = False
        self._thread = threading.Thread(target=self._talk, daemon=True)
        self._thread.start()

    def next_order(self, turn_s: float) -> RolloutOrder | None:
        """None, after a short wait, while pacing or a full outbox holds the actor back."""
        with self._news:
            if self._env_steps_allowed() < 1:
                self._news.wait(turn_s / 4)
            allowed, reply = min(self._env_steps_allowed(), MAX_TURN_ENV_STEPS), self._reply
            run_env_steps = reply.run_env_steps + self._outbox.env_steps
        order = RolloutOrder(allowed, run_env_steps, reply.gamma, duration_s=turn_s)
        return order if allowed >= 1 else None

    def take_weights(self, wait_s: float = 0) -> Weights | None:
        """Those that have come since the last call, if any. It begins each turn."""
        with self._news:
            self._news.wait_for(lambda: self._weights or self.outcome, wait_s)
            weights, self._weights = self._weights, None
        self._turned_at = time.monotonic()
        return weights

    def send_rows(self, parts: list[Rows], report: RolloutReport) -> None:
        with self._news:
            lost_rows = self._outbox.lost_rows
            self._outbox.put(parts, report, may_drop=self._dialer.is_silent)
            self._made += report.env_steps
            if self._outbox.lost_rows > lost_rows:
                warn_once("The run is silent and the queue is full, so its oldest transitions go")

    def send_score(self, weights: Weights, evaluation: Evaluation) -> None:
        self._score = wire.write_score(weights.version, evaluation)

    def leave(self) -> int:
        """Sends for as long as the run takes any. Returns how many transitions it does not get."""
        self._is_leaving, held = True, math.inf
        while self._outbox.rows < held:
            held = self._outbox.rows
            self._thread.join(LEAVE_WAIT_S)
        return self._outbox.rows

    def _env_steps_allowed(self) -> float:
        """While the run is silent, an actor that pacing was holding back keeps to the pace that it
        had, for a time. Any other, such as a robot, goes on freely, as far as the budget lasts."""
        if self._outbox.is_full and not self._dialer.is_silent:
            return 0
        allowed = self._limit - self._made
        if not self._marks or not self._is_cut_off():
            return allowed
        silent_s = time.monotonic() - self._marks[-1].at
        first, last = self._marks[0], self._marks[-1]
        within_budget = allowed + self._reply.spare_env_steps
        if not any(mark.is_paused for mark in self._marks):
            return within_budget
        pace = (last.env_steps - first.env_steps) / max(last.at - first.at, 1)
        at_pace = last.env_steps + pace * min(silent_s, COAST_S) - self._made
        return max(allowed, min(at_pace, within_budget))

    def _is_cut_off(self) -> bool:
        """Whether a reply is overdue, or the backlog from when one was has yet to go."""
        waited_s = time.monotonic() - self._asked_at if self._asked_at else 0
        return bool(self._back_at) or waited_s > SILENT_AFTER_S + 2 * min(self._round_trips_s)

    def _join(self) -> pb.JoinReply:
        while not (reply := self._dialer.call("Join", self._application)).HasField("terms"):
            if reply.ended or self._dialer.cancelled.wait(_JOIN_EVERY_S):
                raise RunEndedError
        return reply

    def _talk(self) -> None:
        try:
            is_reachable = True
            while True:
                request = self._request(is_reachable)
                try:
                    reply = self._dialer.try_once("Exchange", request)
                except UnknownCallerError:
                    self._join_again()
                    continue
                if is_reachable := reply is not None:
                    self._hear(request, reply)
                if request.leaves:
                    return
                if reply and not self._hurries(request, reply):
                    time.sleep(reply.pause_s)
        except Exception as error:
            self.outcome = self.outcome or error

    def _hurries(self, request: pb.ExchangeRequest, reply: pb.ExchangeReply) -> bool:
        """Whether the next call has something to carry that should not wait."""
        has_taken_all = request.batches and request.batches[-1].sequence <= reply.sequence
        has_backlog = has_taken_all and self._outbox.size_bytes > BYTES_PER_REQUEST
        return has_backlog or (self._is_leaving and not self._outbox.rows)

    def _request(self, is_reachable: bool) -> pb.ExchangeRequest:
        """Transitions go only to a run that has just answered, so that few are ever in doubt."""
        with self._news:
            self._asked_at = self._asked_at or time.monotonic()
            outbox, is_leaving = self._outbox, self._is_leaving
            batches = outbox.to_send(self._reply.allowance) if is_reachable else []
            has_been_refused = is_reachable and self._has_declared_last_steps
            leaves = is_leaving and not batches and (has_been_refused or not outbox.rows)
            return pb.ExchangeRequest(
                id=self._application.id,
                batches=batches,
                score=self._score,
                tag=self._tag,
                live_tag=self.live.tag,
                queued_rows=outbox.rows,
                queued_s=outbox.age_s,
                lost_rows=outbox.lost_rows + outbox.rows * leaves,
                is_paused=0 < self._made >= self._limit,
                last_env_steps=outbox.env_steps if is_leaving else None,
                leaves=leaves,
                turn_s=time.monotonic() - self._turned_at,
            )

    def _hear(self, request: pb.ExchangeRequest, reply: pb.ExchangeReply) -> None:
        weights = wire.read_weights(reply.weights) if reply.HasField("weights") else None
        with self._news:
            self._reply, now = reply, time.monotonic()
            self._outbox.confirm(reply.sequence)
            self._told_lost_rows = request.lost_rows
            self._has_declared_last_steps = request.HasField("last_env_steps")
            self._limit = self._made - self._outbox.env_steps + reply.allowance
            if reply.HasField("live"):
                self.live = reply.live
            if weights:
                self._weights, self._tag = weights, weights.version
            if self._score == request.score:
                self._score = None
            self._mark(now, request.is_paused)
            if reply.ended:
                self.outcome = RunEndedError()
            self._news.notify_all()

    def _mark(self, now: float, was_paused: bool) -> None:
        """The backlog of a silence is no reason to pause, while there is hope of catching up."""
        if self._is_cut_off():
            self._back_at, was_paused = self._back_at or now, False
        self._round_trips_s.append(now - (self._asked_at or now))
        self._asked_at = None
        if self._back_at and self._made >= self._limit and now - self._back_at < CATCH_UP_S:
            return
        self._back_at = None
        self._marks.append(_Mark(now, self._made, was_paused))
        while now - self._marks[0].at > PACE_WINDOW_S:
            self._marks.popleft()

    def _join_again(self) -> None:
        if self._join().terms != self.admission.terms:
            raise TermsChangedError
        with self._news:
            self._outbox.lost_rows -= self._told_lost_rows
            self._told_lost_rows, self._has_declared_last_steps = 0, False
            self._outbox.drop_those_in_doubt()
            self._reply.allowance, self._tag, self._score = 0, 0, None
