"""Seconds from the command to a return of 4,000 on HalfCheetah-v5, against Stable-Baselines3.

Every trainer must pass twice, on 5 episodes each time. The peer's clock stops while it is
evaluated, it gets the faster of its thread counts, and it is stopped once it is as far behind as
the target asks. Its remaining seeds are skipped once they cannot change the median.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from typing import Any

from benchmarks import runs
from benchmarks.report import report, scratch_run

PRESET, TASK, MARK, SEEDS = "halfcheetah-sac", "HalfCheetah-v5", 4000, 3
BEHIND = {"defaults": 10.0, "ours": 2.5}
EVALUATE_EVERY_S, EPISODES = 10.0, 5


def make_peer(settings: str, seed: int) -> Any:
    import stable_baselines3 as sb3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    if settings == "defaults":
        return sb3.SAC("MlpPolicy", TASK, seed=seed, device="cpu")
    ours = json.loads(os.environ["OUR_SETTINGS"])
    algo, envs = ours["algo"], ours["actors"]["envs"]
    widths = {"pi": algo["hidden"], "qf": algo["critic_hidden"] or algo["hidden"]}
    return sb3.SAC(
        "MlpPolicy",
        VecNormalize(make_vec_env(TASK, envs, seed), norm_reward=False),
        learning_rate=algo["lr"],
        learning_starts=ours["replay"]["warmup_rows"],
        batch_size=algo["batch_size"],
        tau=algo["tau"],
        n_steps=algo["n_step"],
        gradient_steps=round(envs * ours["pacing"]["samples_per_insert"][0] / algo["batch_size"]),
        ent_coef=f"auto_{algo['temperature']}",
        policy_kwargs={"net_arch": widths},
        seed=seed,
        device="cpu",
    )


def score(model: Any, env: Any) -> float:
    normalizer, total = model.get_vec_normalize_env(), 0.0
    for _ in range(EPISODES):
        (obs, _), over = env.reset(), False
        while not over:
            seen = normalizer.normalize_obs(obs) if normalizer else obs
            obs, reward, _, over, _ = env.step(model.predict(seen, deterministic=True)[0])
            total += reward
    return total / EPISODES


def run_peer(settings: str, seed: int, limit_s: float) -> None:
    """Prints the seconds that it took, or infinity, and its last score."""
    import gymnasium as gym
    import psutil
    import torch

    origin = time.monotonic() - (time.time() - psutil.Process().create_time())
    model, env, seconds_by_threads = make_peer(settings, seed), gym.make(TASK), {}
    model.learn(model.learning_starts + 1)
    for threads in range(1, min(8, os.cpu_count() or 1) + 1):
        torch.set_num_threads(threads)
        started = time.monotonic()
        model.learn(20 * model.n_envs, reset_num_timesteps=False)
        seconds_by_threads[threads] = time.monotonic() - started
    torch.set_num_threads(min(seconds_by_threads, key=seconds_by_threads.__getitem__))
    while True:
        until = min(time.monotonic() + EVALUATE_EVERY_S, origin + limit_s)
        model.learn(10**9, lambda *_, until=until: time.monotonic() < until, None, "", False)
        paused = time.monotonic()
        last = score(model, env)
        passed = last >= MARK and score(model, env) >= MARK
        if passed or paused - origin >= limit_s:
            print(paused - origin if passed else math.inf, last)
            return
        origin += time.monotonic() - paused


def main() -> None:
    from repertory import load_config

    ours = []
    for seed in range(SEEDS):
        arguments = f"{PRESET} --stop-return {MARK} --time-limit 600 --seed {seed}"
        ours.append(runs.train(arguments.split(), scratch_run(f"{PRESET}-{seed}")).exit_s)
    rows: list[dict[str, Any]] = [{"trainer": "Repertory", "seconds": ours}]
    environment = os.environ | {"OUR_SETTINGS": load_config(PRESET).model_dump_json()}
    for settings, factor in BEHIND.items():
        limit_s, seconds, scores = factor * statistics.median(ours), [], []
        while len(seconds) < SEEDS and seconds.count(math.inf) <= SEEDS // 2:
            arguments = ["--peer", settings, str(len(seconds)), str(limit_s)]
            command = [sys.executable, "-m", __spec__.name, *arguments]
            output = subprocess.check_output(command, env=environment, timeout=3 * limit_s + 600)
            taken, last = map(float, output.split()[-2:])
            seconds.append(taken)
            scores.append(last)
        ratio = sorted([*seconds, math.inf])[SEEDS // 2] / statistics.median(ours)
        row = {"seconds": seconds, "stopped at, s": limit_s, "last return": scores, "ratio": ratio}
        rows.append({"trainer": f"SB3, {settings}", **row})
    report("time-to-return", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    if peer := parser.parse_args().peer:
        run_peer(peer[0], int(peer[1]), float(peer[2]))
    else:
        main()
