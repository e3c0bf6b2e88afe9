"""The replay buffer's memory on the shards and in the learner's copy, and the traffic it saves.

The wire is the loopback interface, so run it under scripts/sealed, where nothing else uses that.
"""

import argparse
import multiprocessing
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun
from repertory.actors.adders.n_step import NStepAdder
from repertory.actors.envs.environments import Step
from repertory.learner.sources.device_copy import CopyPlan, DeviceCopy
from repertory.learner.tuning.made_up import ATARI, HALF_CHEETAH, made_up_tail
from repertory.protos.data import Rows, count_rows
from repertory.protos.rows import Schema
from repertory.protos.support.settings import ReturnSettings
from repertory.replay_server.client.links import LocalLink
from repertory.replay_server.client.tails import TailReader
from repertory.replay_server.shard import Shard

SHARDS, ALPHA = 2, 0.5
ATARI_ENVS, ATARI_EPISODE_STEPS, ATARI_STEPS_PER_SEND = 16, 200, 8
HUMANOID_RUN = (
    "--env Humanoid-v5 --algo sac --set algo.batch_size=256 --set pacing.samples_per_insert=32"
)


def cheetah_batches() -> Iterator[tuple[Rows, int]]:
    """Batches without end, each with the bytes of its raw transitions."""
    rows = made_up_tail(HALF_CHEETAH, 10_000).rows
    return cycle([(rows, sum(column.nbytes for column in rows.values()))])


def atari_batches() -> Iterator[tuple[Rows, int]]:
    """Three-step transitions of many envs, where every frame is new. Raw transitions have each
    frame once."""
    rng, ones = np.random.default_rng(0), np.ones(ATARI_ENVS, bool)
    builder, raw_bytes = NStepAdder(ReturnSettings(n_step=3), ATARI_ENVS, shares_frames=True), 0

    def frames() -> np.ndarray:
        nonlocal raw_bytes
        raw_bytes += ATARI_ENVS * 84 * 84
        return np.frombuffer(rng.bytes(ATARI_ENVS * 84 * 84), np.uint8).reshape(-1, 1, 84, 84)

    for time in cycle(range(1, ATARI_EPISODE_STEPS + 1)):
        if time == 1:
            stacks = frames().repeat(4, axis=1)
        before, stacks = stacks, np.concatenate([stacks[:, 1:], frames()], axis=1)
        step = Step(
            obs={"image0": before},
            action=np.zeros(ATARI_ENVS, np.int64),
            reward=np.zeros(ATARI_ENVS),
            continuation=np.ones(ATARI_ENVS),
            next_obs={"image0": stacks},
            last=ones & (time == ATARI_EPISODE_STEPS),
            valid=ones,
            dropped=~ones,
        )
        builder.add(step)
        if time % ATARI_STEPS_PER_SEND == 0:
            rows = builder.take()
            numbers = sum(column.nbytes for column in rows.values() if len(column.shape) < 4)
            yield rows, raw_bytes + numbers
            raw_bytes = 0


def copy_memory(name: str, capacity: int) -> dict[str, Any]:
    """How much this process grows as it fills prioritised shards, and then as it copies them."""
    spec, batches = (
        (ATARI, atari_batches()) if name == "Atari" else (HALF_CHEETAH, cheetah_batches())
    )
    capacities, rng = [capacity // SHARDS] * SHARDS, np.random.default_rng(0)
    empty_bytes = psutil.Process().memory_info().rss
    links = {shard: LocalLink(Shard(rows, ALPHA, rng)) for shard, rows in enumerate(capacities)}
    inserted = raw_bytes = 0
    for link, (rows, size) in zip(cycle(links.values()), batches):
        link.insert("benchmark", inserted, rows).result()
        inserted, raw_bytes = inserted + count_rows(rows), raw_bytes + size
        if inserted >= capacity:
            break
    full_bytes = psutil.Process().memory_info().rss
    plan = CopyPlan(Schema.for_env(spec), capacities, ALPHA, spec.frame_stack)
    copy = DeviceCopy(plan, torch.device("cpu"))
    TailReader(links, capacities, ALPHA, 1).poll(copy)
    held_bytes = psutil.Process().memory_info().rss - full_bytes
    raw_bytes *= len(copy) / inserted
    return {
        "rows": name,
        "count": len(copy),
        "raw, MB": raw_bytes / 1e6,
        "shards / raw": (full_bytes - empty_bytes) / raw_bytes,
        "held / raw": held_bytes / raw_bytes,
        # A GPU gives all of it at once.
        "reserved / raw": copy.plan.size_bytes / raw_bytes,
    }


def wire_bytes_per_update(resident: bool, env_steps: int) -> float:
    """Of a whole run: inserts, batches or tails, the buffer's save, and Ray's own traffic."""
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    arguments = [*HUMANOID_RUN.split(), "--env-steps", env_steps]
    arguments += ["--set", f"learner.resident={resident}"]
    with LiveRun(arguments, scratch_run("wire")) as run:
        updates = run.finish(3600)["updates"]
    return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / updates


def wire(env_steps: int) -> dict[str, Any]:
    resident, streamed = (wire_bytes_per_update(each, env_steps) for each in (True, False))
    sizes = {"resident, kB an update": resident / 1e3, "streamed, kB an update": streamed / 1e3}
    return {"env steps": env_steps, **sizes, "streamed / resident": streamed / resident}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "wire"])
    parser.add_argument("--env-steps", type=int, default=40_000)
    args = parser.parse_args()
    if args.only != "wire":
        # A fresh process for each, so that none reuses memory that another has freed.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            cases = [("HalfCheetah", 1_000_000), ("Atari", 1_000_000)]
            report("resident-memory", pool.starmap_async(copy_memory, cases, 1).get(3600))
    if args.only != "memory":
        report("resident-wire", [wire(args.env_steps)])


if __name__ == "__main__":
    main()
