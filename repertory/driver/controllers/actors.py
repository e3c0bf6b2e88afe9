"""The actors' controller: it shares out the env steps that the rate limiter and the budget allow.

A turn costs it the same in a fleet of any size, since it keeps queues and running sums.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from repertory.driver.calls import ORDERS_IN_FLIGHT, step_deadline
from repertory.driver.controllers.outside import OutsideController
from repertory.driver.controllers.shards import ShardController
from repertory.driver.fleet import Fleet
from repertory.driver.run import Run
from repertory.driver.stalls import Blockages, Wait, stall_limit
from repertory.driver.supervisor import MAX_PINGS_PER_S, Slot, State
from repertory.protos.data import Weights
from repertory.protos.support.errors import RunFailedError
from repertory.roles.messages import RolloutOrder, RolloutReport
from repertory.roles.parts import RolloutPlan

if TYPE_CHECKING:
    from repertory.roles.actor import ActorRole

ActorSlot: TypeAlias = "Slot[ActorRole]"

# A change of settings waits behind two turns at most.
TURN_S, MAX_TURN_S = 0.25, 0.7
# Each turn costs the driver, Ray and a shard a few milliseconds, so large fleets take longer ones.
FLEET_TURNS_PER_S = 16
MIN_GRANT = 256
# Stepping copies for this long makes the policy's call cheap beside them. With a slow simulator,
# more copies would only make each episode take longer.
ROUND_S = 0.004
TIMED_S, MISFIT = 1.5, 6
# An idle actor sends nothing, so one that holds transitions gets an empty order after this long.
FLUSH_AFTER_S, FLUSH_AFTER_S_WHILE_COLD = 5.0, 0.5
# Where episodes are long or never end, this much time in turns with steps forgives failures.
PROVEN_AFTER_S = 300.0
MEASURE_MEMORY_AFTER_S = 1.0


@dataclass
class _Actor:
    """What is known of one worker."""

    least_grant: int
    copies: int
    plan: RolloutPlan
    steps_per_s: float = 0.0
    orders: int = 0
    granted: int = 0
    weights_version: int = -1
    unstored_rows: int = 0
    productive_s: float = 0.0
    # Since its speed was last taken.
    timed_steps: int = 0
    timed_s: float = 0.0


class ActorController:
    """Gives the next order to the actor that has waited longest for one."""

    def __init__(
        self, run: Run, fleet: Fleet, shards: ShardController, outside: OutsideController
    ) -> None:
        self._outside = outside
        self._run = run
        self._backend = fleet.backend
        self._supervisor = fleet.supervisor
        self._pool = fleet.pool
        self._shards = shards
        self._actors: dict[ActorSlot, _Actor] = {}
        # Queues of the actors that have no order, and of those that have room for one more.
        self._idle: dict[ActorSlot, None] = {}
        self._with_room: dict[ActorSlot, None] = {}
        # Idle actors that hold transitions, and since when.
        self._holding: dict[ActorSlot, float] = {}
        self._published: Weights | None = None
        self._published_version = -1
        self._plan = run.parts.rollout
        self._least_grants = self._orders = self._turns = 0
        self._heard_at = self._steps_per_s = 0.0
        self._has_measured_memory = not fleet.backend.is_local
        self.blockages = Blockages(stall_limit(run.plan.cluster))
        # Sums over the actors.
        self.granted = self.unstored_rows = 0
        fleet.supervisor.watch("actor", self._forget)

    def advance(self, resting: int) -> None:
        """`resting` actors are left without orders, so that another role has their cores."""
        for slot in list(self._supervisor.having("actor", State.EMPTY)):
            self._start(slot)
        weights = self._run.weights
        if self._shards.in_service and (weights.newest or weights.acts_at_random):
            if self._run.state.is_paused or self._run.state.is_offline:
                self.blockages.clear_all()
            else:
                self._give_orders(self._pool.working - resting)
            self._flush()
            self._spread_conditions()

    def paused_share(self, resting: int) -> float:
        """The share of the actors that the rate limiter leaves without an order."""
        outside = self._outside.actors
        paused = max(0, len(self._idle) - resting) + sum(each.is_paused for each in outside)
        return paused / max(1, len(self._actors) - resting + len(outside))

    def waits(self) -> Iterator[Wait]:
        if self._run.state.is_offline:
            return
        yield from self.blockages.oldest()
        if not self._pool.wanted and (self._outside.actors or self._run.plan.is_remote):
            yield from self._outside.waits()
        elif not self._pool.wanted:
            yield Wait("actors", self._heard_at, "the run is scaled to 0")
        if self._orders and self._supervisor.now - self._heard_at > 2 * MAX_TURN_S:
            yield Wait("an environment's step", self._heard_at)

    @property
    def _turn_s(self) -> float:
        usual_s = TURN_S * self._run.state.turn_share
        return max(usual_s, min(MAX_TURN_S, self._pool.wanted / FLEET_TURNS_PER_S))

    def _start(self, slot: ActorSlot) -> None:
        def started() -> None:
            self._actors[slot], self._idle[slot] = _Actor(least, copies, plan), None
            self._least_grants += least

        plan, most = self._run.parts.rollout, self._fitting_copies()
        copies = most or self._run.plan.copies
        least = max(
            copies, min(MIN_GRANT, math.ceil(2 * self._turn_s * self._steps_per_s) or MIN_GRANT)
        )
        self._supervisor.start(
            slot, lambda Role: Role(plan, slot.index, slot.life, None, None, most), started
        )

    def _fitting_copies(self) -> int | None:
        """For a new actor, unless their number is the user's or the factory's."""
        plan = self._run.plan
        if not (plan.may_have_fewer_envs and self._pool.is_autoscaled):
            return None
        return min(plan.copies, math.ceil(self._steps_per_s * ROUND_S) or plan.copies)

    def _forget(self, slot: ActorSlot) -> None:
        if actor := self._actors.pop(slot, None):
            self._least_grants -= actor.least_grant
            self._orders -= actor.orders
            self.granted -= actor.granted
            self.unstored_rows -= actor.unstored_rows
            self._dequeue(slot)
            self.blockages.clear(slot)

    def _give_orders(self, places: int) -> None:
        run, outside = self._run, self._outside
        in_flight = ORDERS_IN_FLIGHT * self._least_grants + outside.in_flight
        paced, left = run.limiter.env_steps_allowed(in_flight), run.state.env_steps_left
        waiting = min(len(self._idle), places)
        outside.top_up(paced - self.granted, left - self.granted, self._turns, waiting)
        paced, left = paced - (elsewhere := outside.granted), left - elsewhere
        while places > 0 and (slot := self._next_in_line(places)):
            actor = self._actors[slot]
            # No more than it can use, or a slow actor would sit on the others' allowance.
            usable = 2 * self._turn_s * actor.steps_per_s
            fair = max(actor.least_grant, min(usable, min(paced, left) / places / ORDERS_IN_FLIGHT))
            grant = math.floor(min(fair, left - self.granted))
            if grant < 1 or self.granted + grant > paced:
                break
            self._turns += 1
            self._order(slot, grant)

    def _next_in_line(self, places: int) -> "ActorSlot | None":
        """At most `places` actors have orders at once. One that is leaving holds no place."""
        leaving = len(self._supervisor.having("actor", State.LEAVING))
        while (busy := len(self._actors) - len(self._idle) - leaving) <= places:
            queue = self._idle if self._idle and busy < places else self._with_room
            slot = next(iter(queue), None)
            if slot is None or slot.state is State.WORKING:
                return slot
            self._dequeue(slot)
        return None

    def _spread_conditions(self) -> None:
        """Actors that pacing holds back get a change at once, as the others do with their turn."""
        before, self._plan = self._plan, self._run.parts.rollout
        if self._plan is not before and self._plan.conditions != before.conditions:
            for slot in [*self._idle, *self._with_room]:
                if slot.state is State.WORKING:
                    self._order(slot, 0)

    def _flush(self) -> None:
        run = self._run
        if run.limiter.is_warm:
            after_s = max(FLUSH_AFTER_S, len(self._actors) / MAX_PINGS_PER_S)
        else:
            after_s = FLUSH_AFTER_S_WHILE_COLD if run.state.env_steps_left > 0 else 0
        while self._holding:
            slot, since = next(iter(self._holding.items()))
            if self._supervisor.now - since < after_s:
                break
            del self._holding[slot]
            if slot.state is State.WORKING:
                self._order(slot, 0)

    def _order(self, slot: ActorSlot, grant: int) -> None:
        run, actor, turn_s = self._run, self._actors[slot], self._turn_s
        run.state.note_first_step()
        if not self._orders:
            self._heard_at = self._supervisor.now
        plan, shards = run.parts.rollout, self._shards.in_service
        conditions, actor.plan = None if actor.plan is plan else plan.conditions, plan
        order = RolloutOrder(grant, run.state.env_steps, run.gamma, shards, turn_s, conditions)
        weights = self._weights_for(actor)
        self._count_order(slot, 1, grant)
        self._supervisor.call(
            slot,
            lambda role: role.run(order, weights),
            step_deadline(run.plan.actors, turn_s),
            partial(self._hear, slot, grant),
        )

    def _weights_for(self, actor: _Actor) -> Weights | None:
        """None if it has the newest. Each version is put once, and reaches an actor's node while
        that actor is still busy with the order before."""
        weights = self._run.weights.for_acting
        if weights is None or weights.version == actor.weights_version:
            return None
        actor.weights_version = weights.version
        if len(self._actors) == 1:  # The object store would cost more than it saves.
            return weights
        if weights.version != self._published_version:
            self._published, self._published_version = self._backend.put(weights), weights.version
        return self._published

    def _count_order(self, slot: ActorSlot, orders: int, grant: int) -> None:
        actor = self._actors[slot]
        actor.orders += orders
        actor.granted += grant
        self._orders += orders
        self.granted += grant
        self._dequeue(slot)
        if actor.orders < ORDERS_IN_FLIGHT:
            (self._with_room if actor.orders else self._idle)[slot] = None
        if actor.unstored_rows and not actor.orders:
            self._holding[slot] = self._supervisor.now

    def _dequeue(self, slot: ActorSlot) -> None:
        self._idle.pop(slot, None)
        self._with_room.pop(slot, None)
        self._holding.pop(slot, None)

    def _hear(self, slot: ActorSlot, grant: int, report: RolloutReport) -> None:
        actor = self._actors[slot]
        self._heard_at = self._supervisor.now
        self.unstored_rows += report.unstored_rows - actor.unstored_rows
        actor.unstored_rows = report.unstored_rows
        self._count_order(slot, -1, -grant)
        self._run.hear_rollout(str(slot), report, len(self._actors))
        if report.env_steps:
            self._note_speed(slot, report)
        if report.has_passed_a_reset or actor.productive_s > PROVEN_AFTER_S:
            self._supervisor.forgive(slot)
        if report.error:
            self._supervisor.fail(slot, f"it raised:\n{report.error}")
        else:
            self._check_blockage(slot, report)
            if slot in self._actors and report.env_steps:
                self._refit(slot, report)

    def _note_speed(self, slot: ActorSlot, report: RolloutReport) -> None:
        actor = self._actors[slot]
        actor.productive_s += report.elapsed_s
        actor.steps_per_s = report.env_steps / report.elapsed_s
        self._pool.busy_share += (min(1, report.busy_share) - self._pool.busy_share) / 4
        # Small orders waste calls, unless the environment is so slow that they fill a turn.
        two_turns = 2 * self._turn_s * actor.steps_per_s
        least = math.ceil(max(min(MIN_GRANT, two_turns), actor.copies))
        self._least_grants += least - actor.least_grant
        actor.least_grant = least
        if not self._has_measured_memory and actor.productive_s > MEASURE_MEMORY_AFTER_S:
            self._has_measured_memory = True
            deadline, note = self._supervisor.startup, self._run.scale_limits.note_actor_memory
            self._supervisor.call_worker(slot, lambda w: w.own_memory_bytes(), deadline, note)

    def _refit(self, slot: ActorSlot, report: RolloutReport) -> None:
        """Replaces an actor whose environments are far too many for their speed, or too few."""
        actor = self._actors[slot]
        actor.timed_steps += report.env_steps
        actor.timed_s += report.elapsed_s - report.waited_s
        if actor.timed_s >= TIMED_S and slot.state is State.WORKING:
            self._steps_per_s = actor.timed_steps / actor.timed_s
            actor.timed_steps, actor.timed_s = 0, 0.0
            if (
                fitting := self._fitting_copies()
            ) and not 1 / MISFIT < actor.copies / fitting < MISFIT:
                self._pool.dismiss(slot)

    def _check_blockage(self, slot: ActorSlot, report: RolloutReport) -> None:
        cause = self._shards.explain(slot, report.unreachable)
        has_a_way_round = report.env_steps and len(report.unreachable) < len(self._shards.links)
        if not cause or not report.unstored_rows or has_a_way_round:
            self.blockages.clear(slot)
        elif self.blockages.note(slot, cause, self._supervisor.now):
            problem = f"could not store its transitions for {self.blockages.limit}: {cause}"
            if len(self.blockages) == len(self._actors):
                raise RunFailedError(f"{slot} {problem}")
            self._supervisor.fail(slot, f"it {problem}")
