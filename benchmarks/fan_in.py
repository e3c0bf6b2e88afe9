"""256 simulated actors on loopback: each fetches every version of the weights through Ray, and
writes to two real shards over channels of its own. It fails on any error, lost row or stall.

The costs are CPU time, from which it works out what 1,000 actors on HalfCheetah would need.
"""

import statistics
import time
from contextlib import ExitStack
from typing import Any

import psutil
from repertory.runtime.rollouts import MAX_TURN_S

from benchmarks.graphs import CHEETAH_SAC, make_learner
from benchmarks.report import report
from benchmarks.runs import eventually
from benchmarks.shards import ACCESS, cheetah_rows, shard
from learner.acting import ActingPolicy
from protos.data import Arrays, count_bytes
from repertory import load_config
from repertory.backends.ray.cluster import connect
from replay_server.client.links import RemoteLink
from replay_server.client.writer import ReplayWriter

HOSTS, ROUNDS, INSERT_ROWS, WAIT_S = 2, 30, 512, 120
FLEET, ACTOR_STEPS_PER_S = 1000, 10_000


class Publisher:
    def __init__(self) -> None:
        self._learner = make_learner(CHEETAH_SAC, "cpu")

    def update(self) -> float:
        self._learner.step()
        return self.cpu_s()

    def publish(self) -> Arrays:
        return self._learner.weights()

    def cpu_s(self) -> float:
        """Of the thread that runs updates, Ray's serialisation included."""
        return time.thread_time()


class Host:
    def __init__(self, actors: int, addresses: list[str]) -> None:
        learner = make_learner(CHEETAH_SAC, "cpu")
        self._policy = ActingPolicy(CHEETAH_SAC.spec, learner.settings)
        self._rows = cheetah_rows(INSERT_ROWS)
        self._writers = [
            ReplayWriter({i: RemoteLink(a, ACCESS) for i, a in enumerate(addresses)}, index % 2)
            for index in range(actors)
        ]

    def turn(self, actor: int, weights: Arrays) -> None:
        self._policy.load(weights)
        eventually(self._writers[actor].has_room, WAIT_S)
        self._writers[actor].write(self._rows)

    def finish(self) -> None:
        for writer in self._writers:
            eventually(writer.all_stored, WAIT_S)


def cpu_s(*processes: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(ray: Any, actors: int) -> dict[str, float]:
    with ExitStack() as stack:
        links, servers = zip(*(stack.enter_context(shard(10**6)) for _ in range(2)), strict=True)
        publisher, each = ray.remote(Publisher).remote(), actors // HOSTS
        addresses = [link.address for link in links]
        hosts = [ray.remote(Host).remote(each, addresses) for _ in range(HOSTS)]

        publish_s = []

        def play(rounds: int) -> tuple[float, float]:
            for _ in range(rounds):
                # Back to back, because an idle Ray worker's thread also uses time.
                calls = publisher.update, publisher.publish, publisher.cpu_s
                start_s, arrays, end_s = ray.get([call.remote() for call in calls], timeout=WAIT_S)
                publish_s.append(end_s - start_s)
                weights = ray.put(arrays)
                turns = [host.turn.remote(i, weights) for i in range(each) for host in hosts]
                ray.get(turns, timeout=WAIT_S)
            ray.get([host.finish.remote() for host in hosts], timeout=WAIT_S)
            return cpu_s(*servers), time.process_time()

        before, after = play(2), play(ROUNDS)
        stored = sum(link.stats().result().inserted for link in links)
        if stored != (ROUNDS + 2) * actors * INSERT_ROWS:
            raise AssertionError(f"the shards hold {stored} rows, which is not what was written")
    shards_s, driver_s = (b - a for a, b in zip(before, after, strict=True))
    return {
        "actors": actors,
        "learner, ms a publish": 1e3 * statistics.median(publish_s),
        "shard, ms an insert": 1e3 * shards_s / ROUNDS / actors,
        "driver, ms a turn": 1e3 * driver_s / ROUNDS / actors,
    }


def main() -> None:
    with connect(load_config("halfcheetah-sac")):
        import ray

        few, many = measure(ray, 2), measure(ray, 256)
    report("fan-in", [few, many])
    rows_per_s, turns_per_s = FLEET * ACTOR_STEPS_PER_S, FLEET / MAX_TURN_S
    weights_bytes = count_bytes(make_learner(CHEETAH_SAC, "cpu").weights())
    needs = {
        "shard cores": rows_per_s / INSERT_ROWS * many["shard, ms an insert"] / 1e3,
        "driver cores": turns_per_s * many["driver, ms a turn"] / 1e3,
        "rows, Gbit/s": 8e-9 * rows_per_s * count_bytes(cheetah_rows(1)),
        "weights to one node, Mbit/s": 8e-6 * weights_bytes / MAX_TURN_S,
    }
    report("thousand-actors", [needs])


if __name__ == "__main__":
    main()
