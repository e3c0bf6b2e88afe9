"""The driver's CPU time for one actor's turn, with 100, 1,000 and 4,000 simulated actors.

The driver, its sinks and the other roles are real. Each turn is a real Ray call with the real
weights, but one process answers for all actors: it sleeps for the turn, and reports
what an actor on HalfCheetah would. Only the warm-up's transitions are stored.
"""

import argparse
import asyncio
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace
from typing import Any

from benchmarks.report import report, scratch_run
from benchmarks.runs import eventually
from benchmarks.shards import cheetah_rows
from repertory.actors.envs.episodes import Episodes
from repertory.backends.ray.embedded import embedded_ray
from repertory.config.loading import load_request
from repertory.config.resolver import resolve_setup
from repertory.driver.assembly import Assembly
from repertory.driver.distributed import run_distributed
from repertory.driver.run import Run
from repertory.driver.signals import SignalWatch
from repertory.learner.tuning.made_up import HALF_CHEETAH
from repertory.protos.spec import Task
from repertory.replay_server.client.links import RemoteLink
from repertory.roles.messages import Answer, Identity, RolloutOrder, RolloutReport
from repertory.store.directory import RunDirectory

STEPS_PER_S, EPISODES_PER_TURN, INSERTS_PER_TURN = 10_000, 10, 20
SETTINGS = {
    "run": {"time_limit_s": 3600, "env_steps": 10**14},
    "pacing": {"samples_per_insert": None},
    "eval": {"every_env_steps": 10**15},
    # With thousands of actors in one process, a turn waits long for its share of a core.
    "cluster": {"host": "127.0.0.1", "ping_timeout_s": 60},
    "metrics": {"host": "127.0.0.1"},
}


class Crowd:
    """A Ray actor that stands for any number of workers."""

    def __init__(self) -> None:
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._plan: Any = None
        self._is_warm = False

    async def call(self, name: str, method: str, *args: Any) -> Answer:
        async with self._locks[name]:
            if method == "run":
                return Answer(await self._turn(args[0]))
            self._plan = args[0] if method == "start" else self._plan
            identity = Identity("crowd", len(self._locks), 0)
            answers = {
                "hello": identity,
                "probe": Task(HALF_CHEETAH),
                "leave": 0,
                "own_memory_bytes": 0,
            }
            return Answer(answers.get(method))

    async def _turn(self, order: RolloutOrder) -> RolloutReport:
        if not self._is_warm:
            self._is_warm, rows = True, cheetah_rows(self._plan.replay.warmup_rows)
            with closing(RemoteLink(order.shards[0], self._plan.access)) as link:
                link.insert("crowd", 1, rows).result()
        await asyncio.sleep(order.duration_s)
        return RolloutReport(
            env_steps=int(min(order.max_env_steps, STEPS_PER_S * order.duration_s)),
            elapsed_s=order.duration_s,
            episodes=Episodes.of([1.0] * EPISODES_PER_TURN, 1000),
            latencies=[("Insert", 0.001 * (1 + call)) for call in range(INSERTS_PER_TURN)],
        )


def crowded_backend() -> Any:
    import ray

    from repertory.backends.ray.backend import RayBackend, _Process

    crowd = ray.remote(num_cpus=0, max_concurrency=10**5)(Crowd).remote()

    class CrowdedBackend(RayBackend):
        def spawn(self, role: str, request: Any) -> Any:
            if role != "actor":
                return super().spawn(role, request)
            name = next(self._names)
            call = SimpleNamespace(remote=partial(crowd.call.remote, name))
            self._processes[name] = _Process(SimpleNamespace(call=call))
            return name

        def kill(self, handle: Any) -> None:
            if isinstance(self._processes[handle].actor, SimpleNamespace):
                del self._processes[handle]
            else:
                super().kill(handle)

    return CrowdedBackend(is_local=True)


def watch(run: Run, actors: int, seconds: float, found: dict[str, float]) -> None:
    def sample() -> tuple[float, float, float, float]:
        totals = run.state.totals()
        turns = totals.episodes / EPISODES_PER_TURN
        return time.monotonic(), turns, time.process_time(), totals.weights_version

    try:
        eventually(lambda: run.state.totals().episodes > 3 * actors * EPISODES_PER_TURN, 300)
        eventually(lambda: run.state.updates, 120)
        time.sleep(5)
        before, _, after = sample(), time.sleep(seconds), sample()
        span_s, turns, cpu_s, versions = (b - a for a, b in zip(before, after, strict=True))
        found["turns/s"] = turns / span_s
        found["driver, ms a turn"] = 1e3 * cpu_s / turns
        found["driver, cores"] = cpu_s / span_s
        found["weights/s"] = versions / span_s
    finally:
        run.steering.stop()


def measure(actors: int, seconds: float) -> dict[str, float]:
    request = load_request("halfcheetah-sac", actors={"count": actors}, **SETTINGS)
    directory, found = RunDirectory(scratch_run(f"driver-scale-{actors}")), {"actors": actors}
    directory.path.mkdir(parents=True)
    with ExitStack() as stack:
        parts = directory, None, True, SignalWatch(), None, None, stack
        run = Assembly(request, resolve_setup(request), *parts).run
        backend = stack.enter_context(closing(crowded_backend()))
        threading.Thread(target=watch, args=[run, actors, seconds, found], daemon=True).start()
        with run.concluding():
            run_distributed(run, backend)
    if sum(run.state.totals().restarts.values()) or len(found) == 1:
        raise AssertionError(f"{actors} actors did not all work without a restart")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, nargs="+", default=[100, 1000, 4000])
    parser.add_argument("--seconds", type=float, default=20)
    args = parser.parse_args()
    with embedded_ray(resolve_setup(load_request("halfcheetah-sac"))):
        rows = [measure(actors, args.seconds) for actors in args.actors]
    for row in rows:
        row["cost / the first's"] = row["driver, ms a turn"] / rows[0]["driver, ms a turn"]
    report("driver-scale", rows)


if __name__ == "__main__":
    main()
