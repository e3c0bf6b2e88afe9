"""What a transition costs from 256 writers, through two real shards, into the learner's copy.

It fails on any error, lost transition or stall. The costs are CPU time, from which it works out how
many actors on HalfCheetah would fill one core at each stage.
"""

import time
from contextlib import ExitStack

import psutil
import torch

from benchmarks.report import report
from benchmarks.runs import eventually
from benchmarks.shards import ACCESS, cheetah_rows, shard
from repertory.learner.sources.device_copy import CopyPlan, DeviceCopy
from repertory.learner.tuning.made_up import HALF_CHEETAH
from repertory.protos.data import count_bytes
from repertory.protos.rows import Schema
from repertory.replay_server.client.links import RemoteLink
from repertory.replay_server.client.tails import TailReader
from repertory.replay_server.client.writer import ReplayWriter

WRITERS, ROUNDS, INSERT_ROWS, WAIT_S = 256, 16, 512, 120
ROWS, ACTOR_STEPS_PER_S = WRITERS * ROUNDS * INSERT_ROWS, 10_000


def cpu_s(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def write(addresses: list[str]) -> None:
    """Each writer has channels of its own, as an actor does."""
    rows = cheetah_rows(INSERT_ROWS)
    writers = [
        ReplayWriter({i: RemoteLink(a, ACCESS) for i, a in enumerate(addresses)}, index % 2)
        for index in range(WRITERS)
    ]
    for writer in writers * ROUNDS:
        eventually(writer.has_room, WAIT_S)
        writer.write(rows)
    for writer in writers:
        eventually(writer.all_stored, WAIT_S)


def copy_s(links: dict[int, RemoteLink]) -> float:
    """The CPU time in which a learner takes in all that the shards hold."""
    copy = DeviceCopy(CopyPlan(Schema.for_env(HALF_CHEETAH), [ROWS] * 2, 0.0), torch.device("cpu"))
    tails, started = TailReader(links, [ROWS] * 2, 0.0, ROWS), time.process_time()
    deadline = time.monotonic() + WAIT_S
    while not tails.is_warm:
        if time.monotonic() > deadline:
            raise TimeoutError("the copy has not got every transition")
        tails.poll(copy)
        time.sleep(0.001)
    return time.process_time() - started


def main() -> None:
    torch.set_num_threads(1)
    with ExitStack() as stack:
        links, servers = zip(*(stack.enter_context(shard(ROWS)) for _ in range(2)), strict=True)
        idle_s = cpu_s(*servers)
        write([link.address for link in links])
        if (stored := sum(link.stats().result().inserted for link in links)) != ROWS:
            raise AssertionError(f"the shards hold {stored} transitions, not what was written")
        costs_s = {
            "the learner": copy_s(dict(enumerate(links))),
            "a shard": cpu_s(*servers) - idle_s,
        }
    rows = [
        {
            "stage": stage,
            "µs a transition": 1e6 * cost_s / ROWS,
            "actors for one core": ROWS / cost_s / ACTOR_STEPS_PER_S,
            "Gbit/s at that": 8e-9 * ROWS / cost_s * count_bytes(cheetah_rows(1)),
        }
        for stage, cost_s in costs_s.items()
    ]
    report("fan-in", rows)


if __name__ == "__main__":
    main()
