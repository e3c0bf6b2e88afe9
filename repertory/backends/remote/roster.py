"""The roster: the outside actors and evaluators of a run, and what they have delivered.

The gateway's threads and the driver meet here. Neither ever waits for the other's work.
"""

import itertools
import logging
import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from repertory.actors.evaluator import Evaluation
from repertory.backends.clock import Clock
from repertory.backends.remote import wire
from repertory.config.plan import Setup
from repertory.protos import gateway_pb2 as pb
from repertory.protos.data import Weights, count_bytes
from repertory.protos.spec import Task
from repertory.protos.support.errors import InputError
from repertory.protos.wording import require_same_spaces
from repertory.roles.parts import RolloutPlan

logger = logging.getLogger(__name__)

MAX_MEMBERS = 256
# One that has been silent for this long no longer counts, until it calls again.
AWAY_AFTER_S = 5.0
MAX_INBOX_BYTES, MAX_INBOX_BATCHES = 64 * 2**20, 4096
# A large fleet calls less often, so that it costs the driver the same.
PAUSE_S, MAX_CALLS_PER_S = 0.04, 200
# Above any life of the run's own workers, so that no two share their seeds.
_FIRST_LIFE = 2**20
_FAREWELL_S = 1.0


@dataclass(eq=False)
class Member:
    """One outside actor or evaluator. The driver raises `limit`, and writes nothing else."""

    role: str
    index: int
    life: int
    host: str
    pid: int
    heard_at: float
    # Between its last three calls.
    gaps_s: tuple[float, float] = (0.0, 0.0)
    turn_s: float = 0.0
    has_left: bool = False
    sequence: int = 0
    # Env steps since it joined: how many it has delivered, and how many it may.
    delivered: int = 0
    limit: int = 0
    is_paused: bool = False
    queued_rows: int = 0
    queued_s: float = 0.0
    lost_rows: int = 0
    score: tuple[int, Evaluation] | None = None

    def __str__(self) -> str:
        return f"outside {self.role} {self.index} on {self.host}"

    @property
    def allowance(self) -> int:
        return max(0, self.limit - self.delivered)


class Bulletin(NamedTuple):
    """What every actor is told."""

    weights: Weights | None = None
    run_env_steps: int = 0
    gamma: float = 0.99


class Job(NamedTuple):
    """An evaluation that one member is to make."""

    member: Member
    number: int
    weights: Weights


class Roster:
    """The driver sets `bulletin`, `spare_env_steps`, `job` and `wake`, and adds to `dismissed`."""

    def __init__(self, setup: Setup, clock: Clock) -> None:
        self.setup = setup
        self.plan: RolloutPlan | None = None
        self._live = pb.LiveSettings()
        # An evaluation may have begun before `eval.episodes` was raised.
        self._fewest_episodes = sys.maxsize
        self.bulletin = Bulletin()
        self.spare_env_steps = math.inf
        self.job: Job | None = None
        self.wake: Callable[[], None] = lambda: None
        # The roles that have been told to leave.
        self.dismissed: set[str] = set()
        # False from the buffer's last save on: what came later would be confirmed, and lost.
        self.takes_rows = True
        self.refusals = 0
        self._clock = clock
        self._lock = threading.Lock()
        self._members: dict[str, Member] = {}
        self._lives = itertools.count(_FIRST_LIFE)
        self._inbox: deque[tuple[Member, wire.Delivery]] = deque()
        self._inbox_bytes = self._lost_rows = 0
        # Before there is a plan: the first task declared, and why the driver refused the last.
        self._declared: tuple[str, Task] | None = None
        self._refused: tuple[str, str] | None = None
        self._applied_at = -_FAREWELL_S
        self._written: pb.PublishedWeights | None = None

    def follow(self, plan: RolloutPlan) -> None:
        """Takes the first plan, and each that is changed in the live run."""
        self._fewest_episodes = min(self._fewest_episodes, plan.eval.episodes)
        self._live, self.plan = wire.write_live(plan), plan

    def present(self, role: str | None = None) -> list[Member]:
        since = self._clock.now() - AWAY_AFTER_S
        members = list(self._members.values())
        return [
            m for m in members if m.heard_at > since and not m.has_left and role in (None, m.role)
        ]

    def evaluators(self) -> list[Member]:
        """Those that are not stuck in a step. One with a job may be fetching its weights, and so
        may be silent for as long as a call can last."""
        found, job, setup = self.present("evaluator"), self.job, self.setup
        if job and not found and not job.member.has_left:
            found = [job.member] * (self._clock.now() - job.member.heard_at < wire.CALL_TIMEOUT_S)
        limit_s = setup.actors.step_timeout_s * setup.eval.envs
        return [member for member in found if not member.turn_s > limit_s]

    def settle(self, accept: Callable[[Task], None]) -> None:
        """Passes on the first task declared. If `accept` raises, only its sender is refused."""
        if self._declared:
            sender, task = self._declared
            try:
                accept(task)
            except Exception as error:
                self._refused = sender, str(error) or repr(error)
            self._declared = None

    def take(self, max_bytes: int) -> list[tuple[Member, wire.Delivery]]:
        """The oldest deliveries: at least one, if there is any."""
        taken = []
        with self._lock:
            floor = self._inbox_bytes - max_bytes
            while self._inbox and self._inbox_bytes > floor:
                taken.append(self._inbox.popleft())
                self._inbox_bytes -= count_bytes(taken[-1][1].rows)
        return taken

    @property
    def untaken_env_steps(self) -> int:
        with self._lock:
            return sum(delivery.report.env_steps for _, delivery in self._inbox)

    @property
    def has_deliveries(self) -> bool:
        return bool(self._inbox)

    def take_lost_rows(self) -> int:
        with self._lock:
            lost, self._lost_rows = self._lost_rows, 0
        return lost

    def close(self) -> None:
        """Gives those who are calling a moment to learn that the run has ended."""
        self.dismissed |= {"actor", "evaluator"}
        clock, deadline = self._clock, self._clock.now() + _FAREWELL_S
        while clock.now() < deadline and (self.present() or clock.now() < self._applied_at + 0.5):
            clock.sleep(PAUSE_S)

    def join(self, request: pb.JoinRequest, task: Task) -> pb.JoinReply:
        role = "evaluator" if request.evaluates else "actor"
        if role in self.dismissed:
            return pb.JoinReply(ended=True)
        if (plan := self.plan) is None:
            if (refused := self._refused) and refused[0] == request.id:
                raise InputError(refused[1])
            self._declared = self._declared or (request.id, task)
            self._applied_at = self._clock.now()
            return pb.JoinReply()
        _require_same_task(task, plan, role)
        with self._lock:
            member = self._members.get(request.id) or self._admit(request, role)
        terms = wire.write_terms(plan)
        return pb.JoinReply(
            terms=terms,
            invocation=plan.invocation,
            index=member.index,
            life=member.life,
            live=self._live,
        )

    def find(self, member_id: str) -> Member | None:
        return self._members.get(member_id)

    def exchange(self, member: Member, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        """A request with anything wrong in it changes nothing."""
        assert self.plan
        deliveries = [(each.sequence, wire.read_batch(each, self.plan)) for each in request.batches]
        queued_s = wire.read_age_s(request)
        if request.HasField("score"):
            score = wire.read_score(request.score, self.plan, self._fewest_episodes)
            member.score = request.score.tag, score
        with self._lock:
            self._allow_last_steps(member, request.last_env_steps)
            is_taken = member.role == "actor" and self.takes_rows
            for sequence, delivery in deliveries if is_taken else ():
                if self._inbox_bytes >= MAX_INBOX_BYTES or len(self._inbox) >= MAX_INBOX_BATCHES:
                    break
                if sequence > member.sequence:
                    if delivery.report.env_steps and not member.allowance:
                        break
                    self._inbox.append((member, delivery))
                    self._inbox_bytes += count_bytes(delivery.rows)
                    member.sequence = sequence
                    member.delivered += delivery.report.env_steps
            self._lost_rows += max(0, request.lost_rows - member.lost_rows)
            member.lost_rows = max(member.lost_rows, request.lost_rows)
            member.queued_rows, member.queued_s = request.queued_rows, queued_s
            member.is_paused, member.has_left = request.is_paused, request.leaves
            member.gaps_s = member.gaps_s[1], self._clock.now() - member.heard_at
            member.heard_at, member.turn_s = self._clock.now(), request.turn_s
            reply = pb.ExchangeReply(
                sequence=member.sequence,
                allowance=member.allowance,
                run_env_steps=self.bulletin.run_env_steps,
                gamma=self.bulletin.gamma,
                pause_s=max(PAUSE_S, len(self.present()) / MAX_CALLS_PER_S),
                ended=member.role in self.dismissed,
                spare_env_steps=self.spare_env_steps,
            )
        if weights := self._weights_for(member, request.tag):
            reply.weights.CopyFrom(weights)
        if (live := self._live).tag != request.live_tag:
            reply.live.CopyFrom(live)
        if deliveries or request.leaves:
            self.wake()
        return reply

    def _allow_last_steps(self, member: Member, held: int) -> None:
        if (extra := min(held - member.allowance, self.spare_env_steps)) >= 1:
            member.limit = member.delivered + member.allowance + int(extra)
            self.spare_env_steps -= extra

    def _weights_for(self, member: Member, tag: int) -> pb.PublishedWeights | None:
        if member.role == "evaluator":
            job = self.job
            is_new = job and job.member is member and job.number != tag
            return wire.write_weights(job.number, job.weights) if job and is_new else None
        if (weights := self.bulletin.weights) is None or weights.version == tag:
            return None
        if not (written := self._written) or written.tag != weights.version:
            written = self._written = wire.write_weights(weights.version, weights)
        return written

    def _admit(self, request: pb.JoinRequest, role: str) -> Member:
        present = self.present()
        if len(present) >= MAX_MEMBERS:
            raise InputError(f"the run has {MAX_MEMBERS} outside actors, and takes no more")
        if len(self._members) >= MAX_MEMBERS:
            absent = (key for key, member in self._members.items() if member not in present)
            del self._members[min(absent, key=lambda key: self._members[key].heard_at)]
        taken = {member.index for member in present if member.role == role}
        index = next(index for index in itertools.count() if index not in taken)
        host, now = wire.plain(request.host), self._clock.now()
        member = Member(role, index, next(self._lives), host, request.pid, now)
        self._members[request.id] = member
        logger.info("%s has joined", f"O{str(member)[1:]}")
        return member


def _require_same_task(task: Task, plan: RolloutPlan, role: str) -> None:
    spec = task.spec.hiding(plan.env.critic_only, plan.env.ignore)
    require_same_spaces(spec, plan.spec, "the run")
    if task.spec.mask != plan.spec.mask:
        own, runs = (each.mask.name if each.mask else "none" for each in (task.spec, plan.spec))
        raise InputError(f"the action mask is {own}, and that of the run is {runs}")
    if role == "actor" and plan.replay.hindsight and task.goals.obstacle:
        raise InputError(f"the run relabels goals, but {wire.plain(task.goals.obstacle)}")
