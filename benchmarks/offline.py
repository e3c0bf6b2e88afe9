"""Learning from logged data: against the policies that wrote it, against cloning, and going live.

Each task is first trained from nothing, which gives two sets. `replay` is all of that training,
and `half` is played, with its exploration, by the policy nearest to half of SAC's usual return.
LunarLander has one set, `mixed`, of all its training until it lands. Runs on them use one core.
The `live` part goes on from the runs that the `offline` part has left.
"""

import argparse
import json
import os
import shutil
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

import repertory
from benchmarks import runs
from benchmarks.report import RESULTS, report, scratch_run
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.environments import Environments
from repertory.protos.spec import VECTOR

STORE = (RESULTS / "datasets").resolve()
# Half of SAC's published return at a million steps, and for LunarLander the mark of a landing.
HALF_TRAINED = {
    "HalfCheetah-v5": 5660,
    "Hopper-v5": 1393,
    "Walker2d-v5": 2268,
    "LunarLander-v3": 200,
}
STEPS, EPISODES, COPIES = 1_000_000, 20, 32


def played(policies: list[repertory.Policy], steps: int, seed: int) -> dict[str, np.ndarray]:
    """Each policy in turn plays an equal share, with the noise that it would train with."""
    rng, taken = np.random.default_rng(seed), []
    with closing(Environments(policies[0].env, COPIES, rng)) as envs:
        envs.reset()
        for time in range(rounds := steps // COPIES):
            actions = policies[time * len(policies) // rounds].acting.act(envs.obs, 1.0)
            for options in envs.spec.actions.choices:
                actions = np.where(
                    rng.random(COPIES) < 0.1, rng.integers(options, size=COPIES), actions
                )
            taken.append(envs.step(actions))

    def column(read: Any) -> np.ndarray:
        return np.concatenate(np.stack([read(step) for step in taken], axis=1))

    return {
        "observation": column(lambda step: step.obs[VECTOR]),
        "action": ActionCodec(envs.spec.actions).decode_batch(column(lambda step: step.action)),
        "reward": column(lambda step: step.reward),
        "next_observation": column(lambda step: step.next_obs[VECTOR]),
        "terminated": column(lambda step: step.continuation == 0),
    }


def write_sets(env: str, steps: int = STEPS) -> dict[str, float]:
    """Returns each set's id, with the return of the best policy that wrote it."""
    name, source = env.partition("-")[0].lower(), STORE / f"{env}-writer"
    if (scores := STORE / f"{name}.json").exists():
        return json.loads(scores.read_text())
    if not source.exists():
        repertory.train(
            env=env,
            run={"dir": source, "stop_return": HALF_TRAINED[env], "inline": True},
            actors={"count": 1, "envs": 16},
            pacing={"samples_per_insert": 32},
            checkpoint={"policies": 100},
            quiet=True,
        )
    series = sorted((source / "checkpoints" / "policies").iterdir())
    every, returns = [], []
    # A policy can leap between two evaluations, so the series is scored afresh.
    for path in series:
        every.append(repertory.load_policy(path))
        returns.append(repertory.evaluate(every[-1], EPISODES).mean_return)
        if returns[-1] >= HALF_TRAINED[env]:
            break
    if "-v5" in env and returns[-1] + returns[-2] > 2 * HALF_TRAINED[env]:
        del every[-1], returns[-1]
    # As many from each stretch of training as it had env steps.
    ends = [int(path.stem) for path in series[: len(every)]]
    history = [every[np.searchsorted(ends, at)] for at in np.linspace(0, ends[-1], 24)]
    kinds = {"half": every[-1:], "replay": history} if "-v5" in env else {"mixed": history}
    for kind, policies in kinds.items():
        if not (STORE / (dataset := f"{name}-{kind}-v0")).exists():
            repertory.create_dataset(dataset, played(policies, steps, 0), env=env, truncate=True)
    scores.write_text(json.dumps({f"{name}-{kind}-v0": max(returns) for kind in kinds}))
    return json.loads(scores.read_text())


def trained(name: str, arguments: list[Any]) -> tuple[Path, float]:
    """Its directory, and the seconds from the command."""
    run_dir = scratch_run(name)
    return run_dir, runs.train([*arguments, "--set", "replay.save=false"], run_dir).exit_s


def offline_row(dataset: str, writer: float, updates: int) -> dict[str, Any]:
    row: dict[str, Any] = {"data set": dataset, "best writer": writer}
    for name, own in {"cloning": [updates // 4, "--algo", "bc"], "offline": [updates]}.items():
        run_dir, row["seconds"] = trained(
            f"{name}-{dataset}", ["--inline", "--dataset", dataset, "--updates", *own]
        )
        row[name] = runs.fresh_return(run_dir, EPISODES)
    return row | {"over the writer": row["offline"] / writer}


def live_row(dataset: str, env: str, env_steps: int) -> dict[str, Any]:
    """It resumes a copy of the offline run. Training from nothing gets three times the steps."""
    live = scratch_run(f"live-{dataset}")
    shutil.copytree(live.with_name(f"offline-{dataset}"), live)
    more = f"--env-steps {env_steps} --set eval.every_env_steps={env_steps // 10}"
    runs.train(["--resume", "--inline", *more.split()], live)
    scratch, _ = trained(f"scratch-{env}", ["--env", env, "--env-steps", 3 * env_steps])
    scores = repertory.load_curves(live).evaluations
    start = scores.returns[scores.env_steps == 0][-1]
    return {
        "data set": dataset,
        "offline": start,
        "lowest live share": scores.returns[scores.env_steps > 0].min() / start,
        "live": runs.fresh_return(live, EPISODES),
        "from nothing": runs.fresh_return(scratch, EPISODES),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["sets", "offline", "live"], nargs="?", default="offline")
    parser.add_argument("--tasks", nargs="+", default=list(HALF_TRAINED), choices=HALF_TRAINED)
    parser.add_argument("--steps", type=int, default=STEPS, help="in each set")
    parser.add_argument("--updates", type=int, default=100_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["MINARI_DATASETS_PATH"] = str(STORE)
    rows: list[dict[str, Any]] = []
    for env in options.tasks:
        for dataset, writer in write_sets(env, options.steps).items():
            if options.part == "offline":
                rows.append(offline_row(dataset, writer, options.updates))
            elif options.part == "sets":
                rows.append({"data set": dataset, "best writer": writer})
            elif "half" not in dataset.partition("-")[2]:
                rows.append(live_row(dataset, env, 100_000))
    if options.part == "offline":
        rows.append(
            {"data set": "mean", "over the writer": fmean(r["over the writer"] for r in rows)}
        )
    report(f"offline-{options.part}", rows)


if __name__ == "__main__":
    main()
