"""The driver's side of the actors: how many there are, and what each may collect."""

import itertools
import math
import time
from collections import Counter
from functools import partial
from typing import Any

import ray

from protos.data import Weights
from repertory.runtime.autoscaling import Autoscaler
from repertory.runtime.fleet import Fleet, Slot, State
from repertory.runtime.messages import RolloutOrder, RolloutReport
from repertory.runtime.roles.connections import LEAVE_WAIT_S
from repertory.runtime.session import Session

TURN_S, MAX_TURN_S = 0.25, 1.0
# Each turn costs the driver, Ray and a shard a few milliseconds, so large fleets take longer ones.
FLEET_TURNS_PER_S = 16
# With one order waiting behind the one it works on, a worker never idles for the driver.
ORDERS_IN_FLIGHT = 2
MIN_GRANT = 256


class Rollouts:
    def __init__(self, session: Session, fleet: Fleet) -> None:
        self._session = session
        self._fleet = fleet
        settings = session.config.actors
        self._autoscaler = (
            Autoscaler(settings.min_count, settings.max_count) if settings.count == "auto" else None
        )
        self._published: tuple[int, Any] = (-1, None)
        self._served_at: dict[Slot, float] = {}
        self._rates: dict[Slot, float] = {}

    @property
    def slots(self) -> list[Slot]:
        return [s for s in self._fleet.slots if s.role == "actor" and s.state is not State.LEAVING]

    @property
    def working(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.state is State.WORKING]

    @property
    def wanted(self) -> int:
        if isinstance(commanded := self._session.outlets.commands.actors, int):
            return commanded
        return (
            self._autoscaler.count if self._autoscaler else self._session.config.actors.first_count
        )

    @property
    def _turn_s(self) -> float:
        return max(TURN_S, min(MAX_TURN_S, self.wanted / FLEET_TURNS_PER_S))

    def resize(self, learner_is_working: bool) -> None:
        session = self._session
        if self._autoscaler:
            steady = learner_is_working and session.pacer.is_warm and not self._is_changing()
            waited = session.progress.waited_s
            waits = waited["learner", "pacing"], waited["actor", "pacing"]
            self._autoscaler.observe(time.monotonic(), steady, *waits)
        slots = self.slots
        if len(slots) > self.wanted:
            for slot in self._first_to_leave()[: len(slots) - self.wanted]:
                self.dismiss(slot)
        elif len(slots) < self.wanted:
            taken = {slot.index for slot in self._fleet.slots if slot.role == "actor"}
            free = (index for index in itertools.count() if index not in taken)
            for index in itertools.islice(free, self.wanted - len(slots)):
                self._fleet.add("actor", index)

    def _is_changing(self) -> bool:
        return len(self.working) != self.wanted

    def _first_to_leave(self) -> list[Slot]:
        """Those not yet at work, then whole nodes, so that the autoscaler can release them: the
        emptiest first, and last those that other roles keep in use anyway."""

        def node(slot: Slot) -> str:
            return slot.identity.node if slot.identity else ""

        shared = {node(slot) for slot in self._fleet.slots if slot.role != "actor"}
        load = Counter(node(slot) for slot in self.slots)
        return sorted(
            self.slots,
            key=lambda s: (
                s.state is State.WORKING,
                node(s) in shared,
                load[node(s)],
                node(s),
                -s.index,
            ),
        )

    def dismiss(self, slot: Slot) -> None:
        self._served_at.pop(slot, None)
        self._rates.pop(slot, None)
        if slot.state is not State.WORKING:
            self._fleet.remove(slot)
            return
        slot.enter(State.LEAVING)
        timeout_s = 2 * LEAVE_WAIT_S
        self._fleet.call(
            slot, "leave", timeout_s=timeout_s, then=lambda _: self._fleet.remove(slot)
        )

    def make_room(self) -> None:
        """Frees one actor's resources, for a role that no node has room for. Actors that wait for
        a node go too, or they would take the place. `resize` brings them all back as pending."""
        waiting = [slot for slot in self.slots if slot.state is State.PLACING]
        for slot in waiting + [slot for slot in self.slots if slot.identity][-1:]:
            self.dismiss(slot)

    def give_orders(self, shards: dict[int, str], resting: int) -> None:
        """Shares out what pacing and the budget allow, to the longest-waiting actors first. The
        first `resting` actors get nothing."""
        session, working = self._session, self.working[resting:]
        if not working or not shards or not (session.weights or session.acts_at_random):
            return
        places = len(working) * ORDERS_IN_FLIGHT
        granted = sum(slot.granted for slot in self._fleet.slots if slot.role == "actor")
        least = {slot: self._least_grant(slot) for slot in working}
        paced = session.pacer.env_steps_allowed(ORDERS_IN_FLIGHT * sum(least.values()))
        allowed = min(paced, session.env_steps_left)
        for slot in sorted(working, key=lambda s: (len(s.calls), self._served_at.get(s, 0))):
            if len(slot.calls) >= ORDERS_IN_FLIGHT:
                break
            # No more than it can use, or a slow actor would sit on the others' allowance.
            usable = max(least[slot], 2 * self._turn_s * self._rates.get(slot, 0))
            fair = min(usable, max(least[slot], allowed / places))
            grant = math.floor(min(fair, session.env_steps_left - granted))
            if grant < 1 or granted + grant > paced:
                break
            granted += grant
            self._order(slot, grant, shards)

    def _least_grant(self, slot: Slot) -> int:
        """Small orders waste calls, unless the environment is so slow that they fill a turn."""
        turn = 2 * self._turn_s * self._rates.get(slot, math.inf)
        return math.ceil(min(MIN_GRANT, max(turn, self._session.config.actors.envs)))

    def _order(self, slot: Slot, grant: int, shards: dict[int, str]) -> None:
        session = self._session
        session.note_first_step()
        self._served_at[slot] = time.monotonic()
        noise = session.outlets.commands.noise_scale
        order = RolloutOrder(grant, session.totals.env_steps, noise, shards, self._turn_s)
        weights = session.acting_weights
        news = None
        if weights is not None and weights.version != slot.weights_version:
            news, slot.weights_version = self._publish(weights), weights.version
        timeout_s = self._turn_s + session.config.actors.step_timeout_s
        then = partial(self._receive, slot)
        self._fleet.call(slot, "run", order, news, timeout_s=timeout_s, then=then, grant=grant)

    def _publish(self, weights: Weights) -> Any:
        """Each version enters the object store once, owned by the driver. Ray fetches it to an
        actor's node while the actor is still busy with the order before."""
        if self._published[0] != weights.version:
            self._published = weights.version, ray.put(weights)
        return self._published[1]

    def _receive(self, slot: Slot, report: RolloutReport) -> None:
        self._session.record_rollout(slot.index, report)
        if report.env_steps and slot.state is State.WORKING:
            self._rates[slot] = report.env_steps / report.elapsed_s
        if report.episodes:
            slot.failures = 0
        if report.error:
            self._fleet.fail(slot, f"it raised:\n{report.error}")
