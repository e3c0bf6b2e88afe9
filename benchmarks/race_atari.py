"""Atari scores after the same time: our defaults against SB3's DQN and PPO with the Zoo's settings.

Every last policy plays fresh games with sticky actions. SB3's clock starts once its model is built,
and its schedules span the time that it has, which serves it better than the Zoo's 10M steps.
"""

import argparse
import json
import subprocess
import sys
import time
from typing import Any

from benchmarks import suite
from benchmarks.report import report

GAMES = ("SpaceInvaders", "Qbert", "Seaquest")
SEED, EPISODES = 41, 20
DQN = {"buffer_size": 100_000, "learning_rate": 1e-4, "batch_size": 32, "learning_starts": 100_000}
DQN |= {"target_update_interval": 1000, "train_freq": 4, "exploration_final_eps": 0.01}
PPO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "ent_coef": 0.01}
PPO_ENVS, PPO_LR, PPO_CLIP = 8, 2.5e-4, 0.1


def sb3_env(game: str, copies: int, seed: int) -> Any:
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    env = make_atari_env(f"ale_py:ALE/{game}-v5", copies, seed, env_kwargs={"frameskip": 1})
    return VecFrameStack(env, 4)


def play_as_peer(name: str, game: str, seconds: float) -> tuple[float, int]:
    """Returns the score, and the env steps that it was trained for."""
    import stable_baselines3 as sb3
    from stable_baselines3.common.evaluation import evaluate_policy

    def left() -> float:
        return max(0.0, (end - time.monotonic()) / seconds)

    end = time.monotonic() + seconds
    model: Any
    if name == "PPO":
        rates = {"learning_rate": lambda _: PPO_LR * left()}
        rates["clip_range"] = lambda _: PPO_CLIP * left()
        model = sb3.PPO("CnnPolicy", sb3_env(game, PPO_ENVS, SEED), seed=SEED, **PPO | rates)
    else:
        model = sb3.DQN("CnnPolicy", sb3_env(game, 1, SEED), seed=SEED, **DQN)
        model.exploration_schedule = lambda _: max(1 - 10 * (1 - left()), 0.01)
    if name == "random":
        model.exploration_rate = 1
    else:
        end = time.monotonic() + seconds
        model.learn(10**9, lambda *_: left() > 0)
    # The Zoo scores Atari with exploration on.
    score, _ = evaluate_policy(model, sb3_env(game, 4, SEED + 1), EPISODES, deterministic=False)
    return float(score), model.num_timesteps


def peer(name: str, game: str, seconds: float) -> tuple[float, int]:
    given = json.dumps([name, game, seconds])
    command = [sys.executable, "-m", "benchmarks.race_atari", "--as-peer", given]
    score, env_steps = json.loads(subprocess.check_output(command, timeout=7200).splitlines()[-1])
    return score, env_steps


def ours(game: str, seconds: float) -> tuple[float, int]:
    arguments = f"--env ALE/{game}-v5 --seed {SEED} --time-limit {seconds}".split()
    result = suite.measure(
        suite.Trial(game, "race", SEED, arguments, EPISODES, None), seconds + 600
    )
    return result["return"], result["env_steps"]


def measure(game: str, seconds: float) -> dict[str, Any]:
    floor, _ = peer("random", game, seconds)
    score, env_steps = ours(game, seconds)
    row = {"game": game, "random": floor, "ours": score, "our env steps": env_steps}
    for name in "DQN", "PPO":
        row[name], row[f"{name}'s env steps"] = peer(name, game, seconds)
        gain = row[name] - floor
        row[f"times {name}'s gain"] = (score - floor) / gain if gain > 0 else "it gained nothing"
    print(row, flush=True)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--as-peer", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_peer:
        print(json.dumps(play_as_peer(*args.as_peer)))
    else:
        report("race-atari", [measure(game, args.seconds) for game in args.games])
