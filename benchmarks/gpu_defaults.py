"""Returns by env steps under a GPU's defaults and a CPU's, both computed inline on a CPU.

A score is the mean of a run's ten evaluations, so that learning sooner counts. Under
`sample-efficient`, the two have the same defaults.
"""

import argparse
from typing import Any

import repertory
from benchmarks.report import report, scratch_run
from repertory.actors.envs.environments import read_task
from repertory.config.loading import load_request
from repertory.config.resolver import resolve, resolve_setup
from repertory.machine import Machine

ENV_STEPS = {
    "Pendulum-v1": 30_000,
    "CartPole-v1": 60_000,
    "LunarLander-v3": 200_000,
    "Hopper-v5": 150_000,
}
SECTIONS = ("algo", "pacing", "replay", "exploration")


def what_a_gpu_changes(settings: dict[str, Any]) -> dict[str, Any]:
    request = load_request(None, **settings)
    task = read_task(resolve_setup(request).env)
    cpu, gpu = (resolve(request, task, Machine(has_gpu)) for has_gpu in (False, True))
    return {
        name: {key: value for key, value in getattr(gpu, name) if (key, value) not in usual}
        for name in SECTIONS
        for usual in [list(getattr(cpu, name))]
    }


def measure(env: str, seeds: list[int]) -> dict[str, Any]:
    env_steps = ENV_STEPS[env]
    run = {"env_steps": env_steps, "inline": True}
    settings = {"env": {"id": env}, "run": run, "eval": {"every_env_steps": env_steps // 10}}
    row: dict[str, Any] = {"task": env, "env steps": env_steps}
    for name, changes in {"CPU": {}, "GPU": what_a_gpu_changes(settings)}.items():
        results = [
            repertory.train(
                settings | changes | {"learner": {"device": "cpu", "threads": 1}},
                run={"seed": seed, "dir": str(scratch_run(f"{env}-{name}-{seed}"))},
                quiet=True,
            )
            for seed in seeds
        ]
        row[f"{name}, mean"] = [float(each.curves.evaluations.returns.mean()) for each in results]
        row[f"{name}, last"] = [each.eval_return for each in results]
    print(row, flush=True)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=ENV_STEPS, default=list(ENV_STEPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    report("gpu-defaults", [measure(env, args.seeds) for env in args.tasks])
