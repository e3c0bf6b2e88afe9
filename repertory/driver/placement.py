"""Placement: what each role asks of a node, in which order, and who makes room for whom."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from repertory.backends.base import Backend, Cluster, Request, Resources
from repertory.config.plan import Setup
from repertory.driver.actor_pool import ActorPool
from repertory.driver.calls import Deadline
from repertory.driver.stalls import Wait
from repertory.driver.supervisor import Slot, State, Supervisor
from repertory.machine import learner_threads, usable_cores
from repertory.protos.support.errors import RunFailedError

# How long another role waits for a node before actors make room for it.
MAKE_ROOM_AFTER_S = 4.0
# So that the loop goes on turning while a large fleet starts.
MAX_SPAWNS_AT_ONCE = 32
FIRST_LOCAL_ACTORS = max(1, usable_cores() // 2)
# Ray places a process that reserves nothing at random, whatever node it prefers.
_LEAST_SHARD_BYTES = 2**20


class Placement:
    """Spawns the workers that are due. The learner and the shards choose their nodes first."""

    def __init__(
        self, setup: Setup, backend: Backend, supervisor: Supervisor, pool: ActorPool
    ) -> None:
        self._setup = setup
        self._backend = backend
        self._supervisor = supervisor
        self._pool = pool
        self.learner_on_gpu = tries_for_a_gpu(setup, backend.cluster(), backend.is_local)
        self._unplaced_since: dict[str, float] = {}
        self._once_placed: set[str] = set()
        self._sought_room_at: dict[str, float] = defaultdict(float)
        self._made_room_at = -math.inf

    def advance(self, has_plan: bool, has_weights: bool) -> None:
        supervisor, is_local = self._supervisor, self._backend.is_local
        for role in "learner", "shard":
            self._place(role)
        is_core_placed = not (self._unplaced("learner") or self._unplaced("shard"))
        # On one machine, imports that can wait would slow down those that cannot.
        if has_weights if is_local else is_core_placed:
            self.place_evaluator()
        if is_local and not has_plan:
            spawned = self._pool.size - len(supervisor.having("actor", State.ABSENT))
            self._spawn("actor", FIRST_LOCAL_ACTORS - spawned)
        elif is_local or (is_core_placed and not self._is_keeping_room()):
            self._spawn("actor")
        # One actor is enough for a run to go on.
        if self._unplaced("actor") < self._pool.size:
            self._note_placed("actor")
        elif self._pool.size and is_core_placed:
            self._check_wait("actor")
        else:
            self._unplaced_since.pop("actor", None)

    def place_evaluator(self) -> None:
        self._place("evaluator")

    def resume_wait_for_evaluator(self) -> None:
        """No node was sought for a lost one while the run took its last reports."""
        if self._supervisor.having("evaluator", State.ABSENT):
            self._unplaced_since.pop("evaluator", None)

    def waits(self, *roles: str) -> Iterator[Wait]:
        for role in roles:
            if (since := self._unplaced_since.get(role)) is not None:
                if self._backend.is_local:
                    yield Wait(f"the {role} to start", since)
                else:
                    yield Wait(f"a node for the {role}", since, self._shortage(role))

    def learner_threads(self, cores: int | None = None) -> int:
        """`cores` are those that the learner's process may use, once that is known."""
        settings = self._setup.learner
        if settings.threads != "auto":
            return settings.threads
        if cores is None:
            return 1
        if self._backend.is_local:
            return learner_threads(cores, self._pool.wanted)
        return max(1, min(cores, math.floor(settings.cpus)))

    def _unplaced(self, role: str) -> int:
        having = self._supervisor.having
        return len(having(role, State.ABSENT)) + len(having(role, State.PLACING))

    def _place(self, role: str) -> None:
        self._spawn(role)
        if not self._unplaced(role):
            self._note_placed(role)
            return
        self._check_wait(role)
        now = self._supervisor.now
        if now - max(self._unplaced_since[role], self._sought_room_at[role]) > MAKE_ROOM_AFTER_S:
            self._sought_room_at[role] = now
            self._make_room(role)

    def _spawn(self, role: str, most: int = MAX_SPAWNS_AT_ONCE) -> None:
        supervisor = self._supervisor
        absent = list(islice(supervisor.having(role, State.ABSENT), max(0, most)))
        for slot in filter(supervisor.is_due, absent):
            request = self._request(role)
            if role == "shard" and not self._backend.is_local:
                request = self._spread(request, slot.index)
            supervisor.spawn(slot, request, self.learner_threads() if role == "learner" else 1)

    def _request(self, role: str) -> Request:
        if self._backend.is_local:  # It oversubscribes, so that any number of actors can start.
            return Request()
        request = reservation(self._setup, role, self.learner_on_gpu)
        memory_bytes = max(request.resources.memory_bytes, _LEAST_SHARD_BYTES * (role == "shard"))
        return replace(request, resources=request.resources._replace(memory_bytes=memory_bytes))

    def _spread(self, request: Request, index: int) -> Request:
        """Deals shards over the nodes that could hold one, the driver's first: a run cannot
        outlive that node anyway."""
        here = self._backend.cluster().driver_node
        nodes = sorted(self._fitting_nodes(request), key=lambda node: (node != here, node))
        return replace(request, preferred_node=nodes[index % len(nodes)]) if nodes else request

    def _fitting_nodes(self, request: Request) -> dict[str, Resources]:
        return {
            name: node.resources
            for name, node in self._backend.cluster().nodes.items()
            if node.resources.covers(request.resources) and matches(request.labels, node.labels)
        }

    def _note_placed(self, role: str) -> None:
        self._unplaced_since.pop(role, None)
        self._once_placed.add(role)

    def _check_wait(self, role: str) -> None:
        now = self._supervisor.now
        key = "replacement_timeout_s" if role in self._once_placed else "placement_timeout_s"
        limit = Deadline(getattr(self._setup.cluster, key), f"cluster.{key}")
        if limit.is_missed(now - self._unplaced_since.setdefault(role, now)):
            raise RunFailedError(f"no node took the {role} within {limit}: {self._shortage(role)}")

    def _is_keeping_room(self) -> bool:
        """Whether room has just been made for the evaluator, which an actor must not take back."""
        is_recent = self._supervisor.now - self._made_room_at <= 2 * MAKE_ROOM_AFTER_S
        return is_recent and self._made_room_at >= self._unplaced_since.get("evaluator", math.inf)

    def _make_room(self, role: str) -> None:
        """Dismisses actors, but only if a node then fits this role. They come back as pending."""
        if leaving := self._in_the_way(self._request(role)):
            self._made_room_at = self._supervisor.now
            # Actors that wait for a node go too, or they would take the place.
            for slot in [*self._supervisor.having("actor", State.PLACING), *leaving]:
                self._pool.dismiss(slot)

    def _in_the_way(self, request: Request) -> list[Slot[Any]]:
        """The fewest actors of one node whose resources would complete this request."""
        needs, each = request.resources, self._request("actor").resources
        compete = any(needed and held for needed, held in zip(needs, each, strict=True))
        if not compete or self._supervisor.having("actor", State.LEAVING):
            return []
        free = self._fitting_nodes(request)
        actors: dict[str, list[Slot[Any]]] = {node: [] for node in free}
        for slot in self._supervisor.slots:
            if slot.identity and (node := slot.identity.node) in free:
                free[node] = free[node].plus(self._request(slot.role).resources, -1)
                if slot.role == "actor":
                    actors[node].append(slot)
        # Other programs hold resources too, of which only the cluster's total is known.
        available = self._backend.cluster().available
        choices = (
            slots[-count:]
            for node, slots in actors.items()
            for count in range(1, len(slots) + 1)
            if free[node].plus(each, count).covers(needs)
            and available.plus(each, count).covers(needs)
        )
        return min(choices, key=len, default=[])

    def _shortage(self, role: str) -> str:
        request, cluster = self._request(role), self._backend.cluster()
        total = Resources(
            *map(sum, zip(*(n.resources for n in cluster.nodes.values()), strict=True))
        )
        labels = f" and the labels {request.labels}" if request.labels else ""
        return (
            f"it needs {request.resources}{labels} on one node. The cluster has {total}, of which "
            f"{cluster.available} are available"
        )


def tries_for_a_gpu(setup: Setup, cluster: Cluster, is_local: bool) -> bool:
    """Whether the learner does. Without a usable GPU, `auto` falls back to the CPU."""
    has_gpus = any(node.resources.gpus for node in cluster.nodes.values())
    device = setup.learner.device
    return device == "cuda" or (device == "auto" and (is_local or has_gpus))


def reservation(setup: Setup, role: str, learner_on_gpu: bool) -> Request:
    """What the config reserves on a cluster for one worker of this role."""
    section = {"actor": "actors", "shard": "replay", "evaluator": "eval"}.get(role, role)
    settings = getattr(setup, section)
    gpus = settings.gpus if role != "learner" or learner_on_gpu else 0
    return Request(Resources(settings.cpus, gpus, settings.memory_gb * 1e9), settings.labels)


def matches(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Whether a node's labels meet a selector of Ray's: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    for key, wanted in selector.items():
        listed = re.fullmatch(r"!?in\((.*)\)", wanted)
        values = re.split(r"\s*,\s*", listed[1]) if listed else [wanted.removeprefix("!")]
        if (labels.get(key) in values) == wanted.startswith("!"):
            return False
    return True
