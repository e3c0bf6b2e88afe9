"""A scenario: the settings of a simulated run, its environment, its cluster, and its faults."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from repertory import Config
from repertory.backends.base import Node, Resources

ROLES = ("actor", "learner", "shard", "evaluator")
# Short limits, so that seconds of simulated time reach them.
BASE = {
    "env": {"id": "Simulated-v0"},
    "algo": {"name": "td3", "batch_size": 32},
    "run": {"resume": True},
    "actors": {"envs": 4, "step_timeout_s": 3},
    "replay": {"warmup_rows": 300, "capacity": 3000},
    "learner": {"publish_every_s": 0.4},
    "checkpoint": {"every_s": 3, "replay_every_s": 4},
    "cluster": {
        "ping_timeout_s": 2.5,
        "startup_timeout_s": 8,
        "placement_timeout_s": 8,
        "replacement_timeout_s": 15,
        "stall_timeout_s": 8,
        "max_failures": 3,
    },
}

CHANGES = [
    *(("env", "attributes", {"level": level}) for level in (1, 2, 3)),
    ("eval", "attributes", {"level": 3}),
    ("eval", "every_env_steps", 150),
    ("algo", "lr", 1e-4),
    ("exploration", "multiplier", 0.5),
    ("checkpoint", "every_s", 1),
    *(("pacing", "samples_per_insert", band) for band in ([4], [8, 64])),
]


class Env(NamedTuple):
    step_s: float = 0.004
    length: int = 10
    fault: str | None = None
    close_s: float = 0.0
    # Of a step's time, the share that needs a core.
    busy_share: float = 1.0


class Fault(NamedTuple):
    """`kind` is a method of `World`, called `at_s` after the start with `args`."""

    at_s: float
    kind: str
    args: tuple = ()


@dataclass
class Scenario:
    settings: dict = field(default_factory=dict)
    faults: list = field(default_factory=list)
    env: Env = field(default_factory=Env)
    nodes: dict | None = None
    update_s: float = 0.01
    evaluation_s: float = 0.5
    # The chance that a shard dies in any one call of a save or a restore.
    job_call_deaths: float = 0.0
    on_evaluation: object = None
    seed: int = 0
    # For schedules with real storage: the directory, and whether it has the real mirror.
    place: str | None = None
    has_mirror: bool = False

    def config(self, run_dir):
        settings = {name: BASE.get(name, {}) | own for name, own in self.settings.items()}
        settings = BASE | settings
        return Config(**settings | {"run": settings["run"] | {"dir": run_dir}})


def nodes(*cpus, **head):
    """A head, with the label `role=stable`, and further nodes with these numbers of CPUs."""
    others = {f"node{i}": Node(Resources(n, 0, 8e9), {"role": "spot"}) for i, n in enumerate(cpus)}
    resources = Resources(**{"memory_bytes": 8e9} | head)
    return {"head": Node(resources, {"role": "stable"})} | others


def draw(seed):
    """One or more invocations of one run."""
    rng = random.Random(seed)
    if (kind := rng.random()) < 0.35:
        return _draw_harm_to_storage(rng)
    scenarios = [_draw_invocation(rng, env_steps_before=0)]
    if rng.random() < (0.5 if kind < 0.55 else 0.25):
        scenarios.append(_draw_invocation(rng, 1500))
    for scenario in scenarios if kind < 0.55 else ():
        scenario.faults = sorted(scenario.faults + _draw_outside_actors(rng))
    return scenarios


def steered(scenarios, seed):
    """Adds changes and pauses to half of the seeds, from a stream of their own."""
    rng = random.Random(f"steering {seed}")
    for scenario in scenarios if rng.random() < 0.5 else ():
        events = [("set", rng.choice(CHANGES)) for _ in range(rng.randint(1, 4))]
        events += [("pause", (rng.choice([0.1, 2, 12, 40]),)) for _ in range(rng.randint(0, 2))]
        scenario.faults += [Fault(rng.uniform(0, 8), *each) for each in events]
    return scenarios


def _draw_outside_actors(rng):
    faults = [
        Fault(rng.uniform(0, 3), "join_outside", (rng.choice([0, 0.1, 0.3]),))
        for _ in range(rng.randint(1, 2))
    ]
    further = ("stall_outside", (rng.choice([1, 7]),)), ("leave_outside", ()), ("kill_driver", ())
    return faults + [Fault(rng.uniform(1, 8), *each) for each in further if rng.random() < 0.3]


def _draw_harm_to_storage(rng):
    """Short invocations, in the first directory, on another node, or in a copy."""
    has_mirror, scenarios, places = rng.random() < 0.7, [], ["run"]
    places += ["node"] * has_mirror
    forks, harms = has_mirror and rng.random() < 0.4, rng.choice([[0], *[[0, 1, 1, 2, 3]] * 3])
    for _ in range(rng.randint(2 + forks, 4)):
        place, faults = rng.choice(places) if scenarios else "run", []
        for _ in range(rng.choice(harms)):
            side = rng.choice(["directory", "mirror"][: 1 + has_mirror])
            how = rng.choice(["delete it", "delete its folder", "flip a bit", "cut it short"])
            when = rng.choice(["at once", "amid writes", "after the end"])
            faults.append(Fault(rng.uniform(0, 3), "harm_file", (side, how, when)))
        others = {"kill": ("shard",), "kill_amid_writes": (), "stall_mirror": ()}
        faults += [Fault(rng.uniform(1, 3), *each) for each in others.items() if rng.random() < 0.2]
        if forks and not scenarios:
            faults.append(Fault(rng.uniform(1, 3), "copy_run"))
            places += ["copy", "copy", "run"]
        settings = {
            "run": {"time_limit_s": rng.uniform(0.5, 2.5)},
            "actors": {"count": 1},
            "replay": {"shards": rng.randint(1, 2), "warmup_rows": 50, "capacity": 6000},
            "eval": {"every_env_steps": 200},
            "checkpoint": {"every_s": 1, "replay_every_s": 1, "keep": 2, "policies": 2},
        }
        settings["replay"]["prioritized"] = rng.random() < 0.2
        own = {"seed": rng.getrandbits(32), "place": place, "has_mirror": has_mirror}
        scenarios.append(Scenario(settings, sorted(faults), evaluation_s=0.2, **own))
    return scenarios


def _draw_invocation(rng, env_steps_before):
    band = rng.choice([(4,), (2, 16), (8, 64), None])
    limits = [
        {"env_steps": env_steps_before + rng.choice([200, 900, 2500])},
        {"time_limit_s": rng.uniform(2, 12)},
        {"stop_return": rng.choice([50, 200]), "time_limit_s": 14},
    ]
    settings = {
        "run": rng.choice(limits),
        "actors": {"count": rng.choice([1, 2, 3, "auto" if band else 1]), "max_count": 4},
        "replay": {"shards": rng.randint(1, 3), "prioritized": rng.random() < 0.2},
        "pacing": {"samples_per_insert": band},
        "eval": {"every_env_steps": rng.choice([None, 300])},
        "checkpoint": {"mirror": rng.choice([None, None, "simulated"])},
    }
    env = Env(rng.choice([0.002, 0.004, 0.01]), rng.choice([5, 50]))
    faults = []
    # Faults that last get a run with no time limit, which only the driver's own limits can end.
    if (oddity := rng.random()) < 0.1:
        env, settings["run"] = env._replace(fault=rng.choice(["hangs", "second reset"])), limits[0]
    elif oddity < 0.2:
        cut = rng.choice(["actor", "actor", "learner", "driver"]), 1000
        faults, settings["run"] = [Fault(rng.uniform(0, 3), "cut_off", cut)], limits[0]
    elif oddity < 0.24:  # A batch takes far longer than the timeout, and each step less.
        env, settings["run"] = Env(step_s=2.0), {"time_limit_s": 20}
    cluster = rng.choice([None, nodes(2, 2, cpus=1), nodes(1, 3), nodes(4)])
    faults += [_draw_fault(rng, cluster) for _ in range(rng.choice([0, 1, 2, 3, 5, 8]))]
    return Scenario(
        settings,
        sorted(faults),
        env,
        cluster,
        update_s=rng.choice([0.005, 0.02]),
        evaluation_s=rng.choice([0.2, 1, 1, 12]),
        job_call_deaths=rng.choice([0, 0, 0, 0.05]),
        seed=rng.getrandbits(32),
    )


def _draw_fault(rng, cluster):
    role, span_s = rng.choice(ROLES), rng.choice([0.3, 1.5, 5, 1000])
    kinds = {
        "kill": (8, (role,)),
        "hang": (4, (role,)),
        "terminate": (1, (role,)),
        "slow_down": (2, (role, rng.choice([2, 4]))),
        "delay_replies": (3, (role, rng.choice([0.1, 0.8, 7]))),
        "lose_node": (4 if cluster else 0, (span_s,)),
        "cut_off": (3, (rng.choice(["actor", "learner", "driver"]), span_s, rng.random() < 0.5)),
        "scale": (4, (rng.choice([0, 1, 2, 6, "auto"]), rng.uniform(1, 12))),
        "pause_driver": (2, (rng.choice([1, 10, 100]),)),
        "freeze_all": (1, (rng.choice([10, 100]),)),
        "signal": (2, ()),
        "signal_all": (1, ()),
        "stop": (2, ()),
        "fill_disk": (2, (span_s,)),
        "stall_mirror": (1, ()),
        "kill_driver": (1, ()),
    }
    (kind,) = rng.choices(list(kinds), [weight for weight, _ in kinds.values()])
    return Fault(
        rng.uniform(0, 1.5) if rng.random() < 0.15 else rng.uniform(0, 10), kind, kinds[kind][1]
    )
