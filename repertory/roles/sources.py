"""Chooses where batches come from: a copy of the replay buffer if one fits, or else the shards."""

import os
import socket
from collections.abc import Mapping

import numpy as np
import psutil
import torch

from repertory.learner.sizes import frame_sharing, row_schema
from repertory.learner.sources.device_copy import CopyPlan, DeviceCopy
from repertory.learner.sources.logged import LoggedData, LoggedSource, MixedSource
from repertory.learner.sources.resident import ResidentReplay
from repertory.learner.sources.source import BatchSource
from repertory.learner.sources.streamed import StreamedReplay, batches_per_sample
from repertory.machine import CARD_SHARE_VARIABLE, available_bytes
from repertory.memory import in_units
from repertory.protos.data import Rows
from repertory.protos.replay_pb2 import ShardStats
from repertory.protos.support.errors import InputError
from repertory.protos.transport import MAX_MESSAGE_BYTES
from repertory.replay_server.client.links import (
    CALL_TIMEOUT_S,
    Link,
    ShardUnavailableError,
)
from repertory.replay_server.client.reader import ReplayReader
from repertory.replay_server.client.tails import TailReader
from repertory.replay_server.storage import stored_row_bytes
from repertory.roles.parts import LearnerPlan

# `auto` leaves the rest of the free memory to the networks, the actors and other programs.
AUTO_SHARE = 0.75


class _NoCopyError(Exception):
    """Says why the learner can keep no copy of the replay buffer."""


class SourceChooser:
    """Chooses where the learner's batches come from. `rows_to_come` is how many more transitions
    the run's own shards on this machine will take, and `reserved_bytes` what the networks and other
    roles have yet to take on the device."""

    def __init__(
        self,
        plan: LearnerPlan,
        links: Mapping[int, Link],
        device: torch.device,
        rows_to_come: int,
        rng: np.random.Generator,
        reserved_bytes: int = 0,
        demos: Rows | None = None,
    ) -> None:
        self._plan, self._spec = plan, plan.spec
        self._schema = row_schema(plan.spec, plan.algo)
        self._links = links
        self._device = device
        self._rows_to_come = rows_to_come
        self._rng = rng
        self.logged = LoggedData(demos, device) if demos else None
        self._live_rows = plan.algo.batch_size - plan.demo_batch_rows
        # Measured once, since a copy that is built again takes the place of the last.
        self._free_bytes = free_bytes(device, plan.learner.gpus) - reserved_bytes
        self.images_per_row = 1.0
        self._warmup_rows = plan.replay.warmup_rows
        self._reader: ReplayReader | TailReader | None = None

    def cut_warmup(self, rows: int) -> None:
        assert self._reader
        self._warmup_rows = self._reader.min_size = rows

    def offline(self) -> tuple[BatchSource, str]:
        assert self.logged
        return LoggedSource(self.logged, self._plan.algo.batch_size), ""

    def choose(self) -> tuple[BatchSource, str]:
        """A source, and a sentence that says which it is and why."""
        try:
            return self._resident()
        except _NoCopyError as reason:
            if self._plan.learner.resident is True:
                raise InputError(f"learner.resident is true, but {reason}") from None
            self._require_sendable_batch(reason)
            return self.streamed(), f"Batches are drawn by the shards: {reason}"

    def streamed(self) -> BatchSource:
        replay, batch_size = self._plan.replay, self._live_rows
        batches = batches_per_sample(self._schema, batch_size)
        reader = self._reader = ReplayReader(
            self._links, batches * batch_size, self._warmup_rows, self._rng, recency=replay.recency
        )
        sizes = batch_size, batches
        source = StreamedReplay(reader, self._schema, *sizes, replay.prioritized, self._device)
        return self._with_demos(source)

    def _with_demos(self, live: BatchSource) -> BatchSource:
        if self.logged is None:
            return live
        return MixedSource(live, self._live_rows, self.logged, self._plan.demo_batch_rows)

    def _require_sendable_batch(self, reason: _NoCopyError) -> None:
        replay, batch_size = self._plan.replay, self._live_rows
        size_bytes = batch_size * self._schema.row_bytes
        limit_bytes = MAX_MESSAGE_BYTES * (len(replay.addresses) or replay.shards)
        if size_bytes > limit_bytes:
            raise InputError(
                f"a batch of {batch_size:,} transitions takes {in_units(size_bytes)}, and the "
                f"shards send at most {in_units(limit_bytes)} at once: lower algo.batch_size. The "
                f"learner cannot sample it from a copy of the replay buffer, since {reason}"
            )

    def _resident(self) -> tuple[BatchSource, str]:
        replay = self._plan.replay
        if self._plan.learner.resident is False:
            raise _NoCopyError("learner.resident is false")
        capacities, alpha = (
            self._ask_standalone_shards()
            if replay.addresses
            else ([replay.shard_capacity] * replay.shards, replay.exponent or 0.0)
        )
        sharing = frame_sharing(self._spec, self._plan.algo)
        plan = CopyPlan(
            self._schema, capacities, alpha, sharing, self.images_per_row, replay.recency
        )
        place = "GPU" if self._device.type == "cuda" else "machine"
        sizes = (
            f"a copy of {sum(capacities):,} transitions takes {in_units(plan.size_bytes)}, and "
            f"the learner's {place} has room for {in_units(self._room_bytes(plan))}"
        )
        if not self._can_hold(plan):
            setting = "--capacity of the shards" if replay.addresses else "replay.capacity"
            raise _NoCopyError(f"{sizes}. A lower {setting} would fit")
        tails = self._reader = TailReader(self._links, capacities, alpha, self._warmup_rows)
        try:
            copy = DeviceCopy(plan, self._device, self._can_hold)
        except (MemoryError, torch.OutOfMemoryError):  # Another program took it meanwhile.
            raise _NoCopyError(f"{sizes}, which it could not allocate") from None
        source = self._with_demos(ResidentReplay(tails, copy, self._live_rows))
        return source, f"The replay buffer is resident on the learner: {sizes}"

    def _can_hold(self, plan: CopyPlan, extra_bytes: int = 0) -> bool:
        return plan.size_bytes + extra_bytes <= self._room_bytes(plan)

    def _room_bytes(self, plan: CopyPlan) -> float:
        room = float(self._free_bytes)
        if self._device.type == "cpu":
            # That estimate allows for two new images in each transition.
            row_bytes = stored_row_bytes(
                self._schema.blank(1), plan.frame_sharing, bool(plan.alpha)
            )
            room -= self._rows_to_come * row_bytes * max(1, plan.images_per_row / 2)
        return max(0, room) * (AUTO_SHARE if self._plan.learner.resident == "auto" else 1)

    def _ask_standalone_shards(self) -> tuple[list[int], float]:
        """Their capacities and exponent. One that is silent gets its room when it answers."""
        addresses = self._plan.replay.addresses
        calls = {shard: link.follow(0, 0, 0) for shard, link in self._links.items()}
        found: dict[int, ShardStats] = {}
        for shard, call in calls.items():
            try:
                found[shard] = call.result(2 * CALL_TIMEOUT_S).stats
            except ShardUnavailableError:
                continue
        alphas = {stats.alpha for stats in found.values()} or {0.0}
        if len(alphas) > 1:
            raise _NoCopyError("the shards at replay.addresses differ in their --alpha")
        self._rows_to_come = sum(
            stats.capacity - stats.size for i, stats in found.items() if _is_here(addresses[i])
        )
        return [found.get(i, ShardStats()).capacity for i in range(len(addresses))], alphas.pop()


def free_bytes(device: torch.device, gpu_share: float) -> int:
    if device.type != "cuda":
        return available_bytes()
    free, total = torch.cuda.mem_get_info()
    # What torch has cached, from an earlier run in this process, is free to it too.
    free += torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return min(free, int(total * gpu_share), int(os.environ.get(CARD_SHARE_VARIABLE) or total))


def _is_here(address: str) -> bool:
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return address.rpartition(":")[0].strip("[]") in own | {"localhost", socket.gethostname()}
