"""Where the time goes in an actor, and in a shard's calls."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

from benchmarks import actor
from benchmarks.replay import CALL_ROWS, MILLION, ROWS, SEQUENCE
from benchmarks.report import report
from benchmarks.shards import shard
from benchmarks.timing import rates, repeat
from repertory.actors.actor import Actor
from repertory.learner.acting import RolloutPolicy
from repertory.protos import replay_pb2 as pb
from repertory.protos.codec import read_rows, write_rows
from repertory.protos.support.heap import keep_freed_memory
from repertory.replay_server.shard import Shard

ENVS, ROUNDS, PARTS = 32, 2000, 6


def shares(seconds: dict[str, float], total_s: float) -> list[dict[str, Any]]:
    largest = dict(sorted(seconds.items(), key=lambda item: -item[1])[:PARTS])
    largest["the rest"] = total_s - sum(largest.values())
    return [{"part": part, "%": 100 * taken / total_s} for part, taken in largest.items()]


def rollout() -> list[dict[str, Any]]:
    seconds: dict[str, float] = defaultdict(float)

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            seconds[part] += time.perf_counter() - started
            return result

        return call

    parts = {
        "env.step": (gym.wrappers.TimeLimit, "step"),
        "the policy": (RolloutPolicy, "act"),
        "building and sending rows": (Actor, "flush"),
    }
    with shard(MILLION) as (link, _), ExitStack() as stack:
        run = actor.contenders(ENVS, link.address)["ours"]
        run(ROUNDS // 10)
        for part, (owner, name) in parts.items():
            stack.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        timed("all", run)(ROUNDS)
    total_s = seconds.pop("all")
    return shares(seconds, total_s)


def calls() -> list[dict[str, Any]]:
    """What each call does besides gRPC's own work."""
    local = Shard(MILLION, None, np.random.default_rng(0))

    def encode() -> bytes:
        request = pb.InsertRequest()
        write_rows(request.columns, ROWS)
        return request.SerializeToString()

    wire = encode()
    parts = {
        "encoding": encode,
        "decoding": lambda: read_rows(pb.InsertRequest.FromString(wire).columns),
        "checking and storing": lambda: local.insert("w", next(SEQUENCE), ROWS),
        "drawing": lambda: local.sample(CALL_ROWS),
    }
    repeat(parts["checking and storing"], MILLION // CALL_ROWS + 1)
    found = rates({part: partial(repeat, function) for part, function in parts.items()})
    return [{"part": part, "ms a call": 1e3 / rate} for part, rate in found.items()]


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    for profile in rollout, calls:
        report(f"profile-{profile.__name__}", profile())


if __name__ == "__main__":
    main()
