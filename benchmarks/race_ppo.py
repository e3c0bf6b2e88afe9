"""Seconds from the command to a mark on EnvPool's tasks: our defaults against SBX's PPO.

Repertory is timed to its exit, and must pass twice on 10 episodes. PPO's clock stops while it is
evaluated, and it need pass only once. It is stopped at `LIMIT` times our median.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

from benchmarks import runs
from benchmarks.report import report, scratch_run

MARKS = {"Acrobot-v1": -100, "LunarLander-v3": 200, "Pendulum-v1": -200}
MARKS |= {"Hopper-v5": 2500, "HalfCheetah-v5": 3000, "Walker2d-v5": 2000}
SEEDS, LIMIT, EPISODES, JUDGED_EVERY_S = (41, 42, 43), 3, 10, 1.0
PPO_ENVS = 32
PPO = {"n_steps": 128, "batch_size": 256, "n_epochs": 10, "learning_rate": 1e-3}
# Where the best of a few trials was another.
TUNED = {
    "HalfCheetah-v5": {"n_steps": 64, "n_epochs": 5, "learning_rate": 5e-4}
    | {"policy_kwargs": {"log_std_init": -1, "net_arch": [128, 128]}},
    "Pendulum-v1": {"n_steps": 64, "gamma": 0.9},
}


def pool_for_sb3(task: str, seed: int) -> Any:
    import envpool
    from stable_baselines3.common.vec_env import VecEnv

    pool = envpool.make_gymnasium(task, num_envs=PPO_ENVS, seed=seed)

    def step_wait(self: Any) -> Any:
        obs, reward, terminated, truncated, _ = pool.step(self.actions)
        infos: list[dict[str, Any]] = [{} for _ in obs]
        for at in (ended := np.flatnonzero(terminated | truncated)):
            infos[at] = {
                "terminal_observation": obs[at].copy(),
                "TimeLimit.truncated": truncated[at],
            }
        if len(ended):
            obs[ended] = pool.reset(ended.astype(np.int32))[0]
        return obs, reward, terminated | truncated, infos

    methods = dict.fromkeys(VecEnv.__abstractmethods__, lambda *_, **__: [None] * PPO_ENVS) | {
        "reset": lambda self: pool.reset()[0],
        "step_async": lambda self, actions: setattr(self, "actions", actions),
        "step_wait": step_wait,
    }
    return type("Pool", (VecEnv,), methods)(PPO_ENVS, pool.observation_space, pool.action_space)


def race_ppo(task: str, seed: int, origin: float, limit_s: float, options: dict[str, Any]) -> Any:
    """`origin` is `time.monotonic()` at the command. Returns its seconds, and its last score."""
    import envpool
    import sbx
    from stable_baselines3.common.vec_env import VecNormalize

    env, last = VecNormalize(pool_for_sb3(task, seed)), [0.0, -math.inf]
    model = sbx.PPO("MlpPolicy", env, seed=seed, **PPO | TUNED.get(task, {}) | options)

    def score() -> float:
        judge = envpool.make_gymnasium(task, num_envs=EPISODES, seed=model.num_timesteps)
        obs, returns, is_live = judge.reset()[0], np.zeros(EPISODES), np.ones(EPISODES, bool)
        while is_live.any():
            actions = model.predict(env.normalize_obs(obs), deterministic=True)[0]
            obs, reward, terminated, truncated, _ = judge.step(actions)
            returns += reward * is_live
            is_live &= ~(terminated | truncated)
        return float(returns.mean())

    def goes_on(*_: Any) -> bool:
        nonlocal origin
        if (seconds := time.monotonic() - origin) >= last[0] + JUDGED_EVERY_S:
            last[:] = seconds, score()
            origin = time.monotonic() - seconds
        return last[1] < MARKS[task] and last[0] < limit_s

    model.learn(10**9, goes_on)
    return last


def time_ours(task: str, seed: int) -> float:
    arguments = f"--env envpool/{task} --stop-return {MARKS[task]} --seed {seed} --time-limit 120"
    started = time.monotonic()
    with runs.LiveRun(arguments.split(), scratch_run(f"envpool-{task}-{seed}")) as run:
        has_passed = "return reached" in run.finish(300)["reason"]
        return time.monotonic() - started if has_passed else math.inf


def time_ppo(task: str, seed: int, limit_s: float, options: str) -> tuple[float, float]:
    given = json.dumps([task, seed, time.monotonic(), limit_s, json.loads(options)])
    command = [sys.executable, "-m", "benchmarks.race_ppo", "--as-peer", given]
    seconds, score = json.loads(subprocess.check_output(command, timeout=3600).splitlines()[-1])
    return seconds if score >= MARKS[task] else math.inf, score


def measure(task: str, seeds: list[int], options: str) -> dict[str, Any]:
    ours = [time_ours(task, seed) for seed in seeds]
    limit_s = LIMIT * min(statistics.median(ours), 120)
    theirs, scores = zip(*(time_ppo(task, seed, limit_s, options) for seed in seeds), strict=True)
    row = {"task": task, "mark": MARKS[task], "ours, s": ours, "PPO, s": list(theirs)}
    ratio = statistics.median(theirs) / statistics.median(ours)
    print(row := row | {"PPO's last score": list(scores), "times as long": ratio}, flush=True)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=MARKS, default=list(MARKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--ppo", default="{}", help="other settings for PPO, as JSON")
    parser.add_argument("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        print(json.dumps(race_ppo(*args.as_peer)))
    else:
        report("race-ppo", [measure(task, args.seeds, args.ppo) for task in args.tasks])
