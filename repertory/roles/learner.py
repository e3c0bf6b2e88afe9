"""The learner's role: the algorithm's networks and optimisers, with their batch source."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch

from repertory import memory
from repertory.actors import heartbeat
from repertory.actors.envs.seeding import seed_global_generators
from repertory.learner.footprint import footprint
from repertory.learner.learner import Learner
from repertory.learner.networks.users import (
    check_user_networks,
    count_user_weights,
    import_networks,
)
from repertory.learner.recording.compiler.team import Team
from repertory.learner.sources.device_copy import OutgrownError
from repertory.learner.torch_state import torch_defaults
from repertory.machine import physical_cores
from repertory.protos.data import Arrays, Rows
from repertory.protos.support.errors import InputError
from repertory.replay_server.client.links import Link
from repertory.replay_server.client.tails import ShardChangedError
from repertory.roles.connections import POLL_S, Connections
from repertory.roles.devices import has_usable_gpu
from repertory.roles.messages import LEAVE_WAIT_S, LearningOrder, LearningReport
from repertory.roles.parts import LearnerPlan
from repertory.roles.sources import SourceChooser, free_bytes
from repertory.store import migrate

T = TypeVar("T")

# The clock and the shards are looked at between calls to the learner, which last about this long.
CALL_S = 0.02
# Offline updates between two looks at the errors on held-out transitions.
VALIDATE_EVERY = 2000


class LearnerRole:
    """The learner, which makes updates in turns. It continues from `snapshot`, or else starts from
    `initial_networks`, if given."""

    def __init__(
        self,
        plan: LearnerPlan,
        use_gpu: bool,
        snapshot: Arrays | None,
        initial_networks: Arrays | None,
        life: int = 0,
        rows_to_come: int = 0,
        demos: Rows | None = None,
        links: dict[int, Link] | None = None,
    ) -> None:
        algo, rng = plan.algo, plan.rng("learner", life=life)
        use_gpu = use_gpu and has_usable_gpu(required=plan.learner.device == "cuda")
        if use_gpu and plan.learner.bf16 and not torch.cuda.is_bf16_supported(False):
            raise InputError(f"learner.bf16: the {torch.cuda.get_device_name()} has no bfloat16")
        seed, device = int(rng.integers(2**62)), torch.device("cuda" if use_gpu else "cpu")
        import_networks(algo)
        seed_global_generators(rng)
        with torch_defaults():
            reserved_bytes = _reserve_memory(plan, device, rows_to_come)
            check_user_networks(plan.spec, algo)
            self._connections = Connections(plan.access, links)
            self._connections.follow(dict(enumerate(plan.replay.addresses)) or None)
            self._sources = SourceChooser(
                plan, self._connections.links, device, rows_to_come, rng, reserved_bytes, demos
            )
            self._is_offline, sources = bool(plan.offline.datasets), self._sources
            source, self._source_choice = (
                sources.offline() if self._is_offline else sources.choose()
            )
            options = plan.learner.model_dump(include={"graphs", "bf16", "fuse"})
            self._learner = Learner(plan.spec, algo, source, seed=seed, **options)
        self._call_updates = 1
        self._errors: dict[str, float] = {}
        self._validated_at = -math.inf
        threads = plan.learner.threads
        self._team = Team(physical_cores() if threads == "auto" else threads)
        if snapshot is not None:
            self._learner.restore(migrate.learner_state(snapshot, self._learner.trained_elements()))
        elif initial_networks is not None:
            self._learner.adopt_networks(initial_networks)

    @staticmethod
    def finds_gpu(required: bool) -> bool:
        """What a learner in this process will find. The plan is fitted to it."""
        return has_usable_gpu(required)

    @torch_defaults()
    def run(self, order: LearningOrder) -> LearningReport:
        self._connections.follow(order.shards)
        learner, started = self._learner, time.monotonic()
        if order.algo:
            learner.follow_settings(order.algo)
        if self._is_offline and order.env_steps is not None:
            source, self._source_choice = self._sources.choose()
            learner.draw_from(source)
            self._is_offline = False
        if order.max_updates:
            learner.follow_run(order.share_left, order.horizon_limit, order.env_steps or 0)
        if order.warmup_rows:
            self._sources.cut_warmup(order.warmup_rows)
        self._poll()
        with self._team.at_work():
            updates, waited_s = self._learn(order.max_updates, started, order.duration_s)
        if updates and order.realized_q is not None:
            learner.compare_values(order.realized_q, updates)
        while learner.is_busy():
            self._poll()
            time.sleep(POLL_S)
        # Also with no snapshot, since the clock decides on those and must not sway an inline run.
        self._poll()
        metrics = learner.metrics() | (self._validate(order.snapshot) if self._is_offline else {})
        if order.snapshot:
            self._return_priorities()
        source_choice, self._source_choice = self._source_choice, ""
        return LearningReport(
            updates=updates,
            metrics=metrics,
            elapsed_s=time.monotonic() - started,
            waited_s=waited_s,
            device=learner.device.type,
            gpu=_gpu_use() if learner.device.type == "cuda" else {},
            weights=learner.weights() if updates or order.snapshot else None,
            snapshot=learner.state() if order.snapshot else None,
            latencies=self._connections.take_latencies(),
            unreachable=self._connections.unreachable(),
            source_choice=source_choice,
            update_method=learner.update.method,
        )

    @torch_defaults()
    def leave(self) -> None:
        """Gives the shards the last priorities, for the save that follows."""
        deadline = time.monotonic() + LEAVE_WAIT_S / 2
        while not self._return_priorities() and time.monotonic() < deadline:
            time.sleep(POLL_S)

    def _learn(self, max_updates: float, started: float, duration_s: float) -> tuple[int, float]:
        """Returns the updates made, and the seconds spent waiting for the replay buffer."""
        learner, updates, waited_s = self._learner, 0, 0.0
        while updates < max_updates and (now := time.monotonic()) - started < duration_s:
            try:
                heartbeat.beat()
            except heartbeat.StepAbandoned:
                break
            wanted = math.ceil(min(self._call_updates, max_updates - updates))
            # A copy that trails the shards gets half of the time to catch up.
            if learner.source.is_behind and waited_s < (now - started) / 2:
                made = 0
                self._poll()
            else:
                made = self._with_a_fitting_source(partial(learner.step, wanted)) or 0
            if made:
                updates += made
                update_s = max(time.monotonic() - now, 1e-6) / made
                if made * update_s > CALL_S / 4:  # Shorter ones are mostly the call's own cost.
                    self._team.note_time(update_s)
                launch = learner.launch_updates
                self._call_updates = launch * math.ceil(CALL_S / update_s / launch)
            else:
                time.sleep(POLL_S)
                waited_s += time.monotonic() - now
        return updates, waited_s

    def _validate(self, is_due: bool) -> dict[str, float]:
        learner, logged = self._learner, self._sources.logged
        assert logged
        if learner.updates and (is_due or learner.updates >= self._validated_at + VALIDATE_EVERY):
            self._validated_at = learner.updates
            self._errors = {
                f"{kind}_{name}": value
                for kind, rows in logged.samples().items()
                for name, value in learner.validate(rows).items()
            }
        return self._errors

    def _poll(self) -> None:
        self._with_a_fitting_source(lambda: self._learner.source.poll())

    def _return_priorities(self) -> bool | None:
        return self._with_a_fitting_source(lambda: self._learner.source.return_priorities())

    def _with_a_fitting_source(self, call: Callable[[], T]) -> T | None:
        """If the replay buffer outgrows the learner's copy, chooses anew, and returns None."""
        try:
            return call()
        except OutgrownError as error:
            self._sources.images_per_row = error.images_per_row
            cause = str(error)
        except ShardChangedError as error:
            cause = str(error)
        self._learner.drop_source()
        try:
            source, choice = self._sources.choose()
        except InputError:
            # The run ends, but first asks for one more turn, for its last checkpoint.
            self._learner.draw_from(self._sources.streamed())
            raise
        self._learner.draw_from(source)
        self._source_choice = f"{choice} ({cause})"
        return None


def _reserve_memory(plan: LearnerPlan, device: torch.device, rows_to_come: int) -> int:
    """Refuses what does not fit. Returns the device's bytes that the buffer must leave free."""
    spec, on_gpu = plan.spec, device.type == "cuda"
    sizes = footprint(spec, plan.algo, count_user_weights(spec, plan.algo))
    needs = memory.learner_needs(plan, sizes, on_gpu)
    on_host = [] if on_gpu else needs
    if plan.run.inline:
        on_host = on_host + memory.other_needs(plan, sizes)
        memory.require_room_for_run(plan, on_host, rows_to_come)
    place = "its GPU" if on_gpu else "its machine"
    memory.require_room(needs, free_bytes(device, plan.learner.gpus), "the learner", place)
    return memory.total_bytes(needs if on_gpu else on_host)


def _gpu_use() -> dict[str, float]:
    use = {"memory_bytes": float(torch.cuda.memory_reserved())}
    with suppress(Exception):  # It needs the optional nvidia-ml-py, and a driver that answers.
        use["utilization"] = torch.cuda.utilization() / 100
    return use
