"""The driver's default plan on machines of any size, in simulated time."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

from repertory import Config
from repertory.config.recipe.learning import BATCH
from repertory.driver import scaling
from repertory.machine import Machine
from tests.simulation.backend import Worker
from tests.simulation.scenarios import Env, Scenario
from tests.simulation.world import World

SETTLED_AFTER_S, TIME_LIMIT_S = 45, 90


class Costs(NamedTuple):
    step_s: float
    update_s: float
    busy_share: float = 1.0
    # Of updates, with an idle core.
    thread_gain: float = 1.0
    # An actor's time for each of its steps, however many actors there are: a shared server's.
    shared_step_s: float = 0.0


class Outcome(NamedTuple):
    actors: int
    busy_cores: float
    learner_busy: float
    updates_per_env_step: float
    env_steps_per_s: float


class _Defaults(Scenario):
    def config(self, run_dir):
        run = {"dir": run_dir, "resume": True, "time_limit_s": TIME_LIMIT_S}
        # The invariants read the batch size, which is the one that every machine is given.
        algo, replay = {"name": "sac", "batch_size": BATCH}, {"save": False, "capacity": 50_000}
        return Config(env="Simulated-v0", run=run, algo=algo, replay=replay)


def play_on(cores, costs, gpu_update_s=None):
    """A turn keeps the speed that it begins with. The learner has a core first, actors share the
    rest, and the learner's threads get what they leave."""
    env = Env(costs.step_s, 1000, busy_share=costs.busy_share)
    scenario = _Defaults(env=env, update_s=gpu_update_s or costs.update_s / costs.thread_gain)
    used, do = {"actor": 0.0, "learner": 0.0, "threads": 0.0}, Worker._do

    def sharing(worker, method, args):
        busy = [w.role for w in world.backend.workers if w._is_busy and not w.is_dead]
        actors, left = busy.count("actor"), cores - ("learner" in busy)
        has_help = left - actors * costs.busy_share >= 0.5 and not gpu_update_s
        if worker.role == "actor":
            crowding = actors * costs.busy_share / left
            worker.slowness = max(1, crowding, actors * costs.shared_step_s / costs.step_s)
        elif worker.role == "learner":
            worker.slowness = 1 if has_help or gpu_update_s else costs.thread_gain
        report = do(worker, method, args)
        if method == "run" and SETTLED_AFTER_S < world.clock.time < TIME_LIMIT_S:
            if worker.role == "actor":
                used["actor"] += report.env_steps * costs.step_s * costs.busy_share
            elif worker.role == "learner":
                used["learner"] += (worked_s := report.elapsed_s - report.waited_s)
                used["threads"] += worked_s * (has_help and costs.thread_gain > 1)
        return report

    machine = Machine(bool(gpu_update_s), 2**38)
    with (
        TemporaryDirectory() as folder,
        patch.object(Worker, "_do", sharing),
        patch.object(scaling, "available_bytes", lambda: cores * 4e9),
        patch("repertory.driver.distributed.this_machine", lambda _: machine),
        patch(
            "tests.simulation.world.ScaleLimits", lambda s, is_local: scaling.ScaleLimits(s, True)
        ),
    ):
        world = World(scenario, Path(folder))
        world.cores, world.backend.longest_wait_s = cores, 0.05
        world.play()
    first, last = world.status_at(SETTLED_AFTER_S), world.status_at(TIME_LIMIT_S)
    span_s, steps = TIME_LIMIT_S - SETTLED_AFTER_S, last.totals.env_steps - first.totals.env_steps
    updates = last.totals.updates - first.totals.updates
    shares = sum(used.values()) / span_s / cores, used["learner"] / span_s
    return Outcome(last.fleet.actors, *shares, updates / steps, steps / span_s)
