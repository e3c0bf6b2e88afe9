"""Offline learning beside d3rlpy, on the sets of `benchmarks.offline`, with one core each.

Each of its algorithms has its defaults, and standardised observations as its own reproductions
have. Its clock counts CPU time once the data are loaded. Ours is wall time from the command.
"""

import argparse
import os
import time
from typing import Any

import gymnasium as gym
import minari
import numpy as np

from benchmarks import runs
from benchmarks.offline import EPISODES, STORE, trained, write_sets
from benchmarks.report import report

SETS = {"halfcheetah-replay-v0": "HalfCheetah-v5", "walker2d-half-v0": "Walker2d-v5"}
PEERS = ("TD3PlusBC", "IQL", "ReBRAC")


def peers_row(name: str, dataset: str, seconds: float) -> dict[str, Any]:
    import d3rlpy
    import torch

    torch.set_num_threads(1)
    d3rlpy.seed(0)
    episodes = [
        d3rlpy.dataset.Episode(
            each.observations[:-1].astype(np.float32),
            each.actions,
            each.rewards[:, None].astype(np.float32),
            bool(each.terminations[-1]),
        )
        for each in minari.load_dataset(dataset)
    ]
    buffer = d3rlpy.dataset.create_infinite_replay_buffer(episodes)
    scaler = d3rlpy.preprocessing.StandardObservationScaler()
    peer = getattr(d3rlpy.algos, f"{name}Config")(observation_scaler=scaler).create("cpu:0")
    quiet = {"show_progress": False, "logger_adapter": d3rlpy.logging.NoopAdapterFactory()}
    deadline = time.process_time() + seconds
    for _ in peer.fitter(buffer, n_steps=10**8, n_steps_per_epoch=500, **quiet):
        if time.process_time() > deadline:
            break
    env = gym.make(SETS[dataset])
    env.reset(seed=runs.FRESH_SEED)
    score = d3rlpy.metrics.evaluate_qlearning_with_environment(peer, env, EPISODES)
    return {"seconds": seconds, "updates": peer.grad_step, "return": score}


def our_row(dataset: str, updates: int) -> dict[str, Any]:
    run_dir, seconds = trained(
        f"race-{dataset}", ["--dataset", dataset, "--updates", updates, "--inline"]
    )
    return {"seconds": seconds, "updates": updates, "return": runs.fresh_return(run_dir, EPISODES)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=SETS)
    parser.add_argument("--trainers", nargs="+", default=["ours", *PEERS], choices=["ours", *PEERS])
    parser.add_argument("--seconds", type=float, default=600, help="for each of d3rlpy's")
    parser.add_argument("--updates", type=int, default=50_000, help="ours")
    options = parser.parse_args()
    os.environ["MINARI_DATASETS_PATH"] = str(STORE)
    rows = []
    for dataset in options.sets:
        write_sets(SETS[dataset])
        for name in options.trainers:
            if name == "ours":
                row = our_row(dataset, options.updates)
            else:
                row = peers_row(name, dataset, options.seconds)
            rows.append({"data set": dataset, "trainer": name} | row)
    report("race-offline", rows)


if __name__ == "__main__":
    main()
