"""One peer's run in the race of `time_to_return`. It prints its evaluations as JSON.

A peer's clock starts with its command, and stops while it is evaluated.
"""

import argparse
import json
import os
import time
from typing import Any, NamedTuple

TASK, MARK = "HalfCheetah-v5", 4000
JUDGED_EVERY_ENV_STEPS = 12_800
# Steps of every environment between two rounds of updates. SBX makes a round in one compiled call.
ROUND_STEPS = 4


class Peer(NamedTuple):
    title: str
    library: str
    has_our_settings: bool
    # It is stopped at this multiple of our time.
    limit: float
    # Episodes in an evaluation, and how many evaluations in a row must pass.
    episodes: int
    passes: int


PEERS = {
    "sbx": Peer("SBX, our settings", "sbx", True, 4, episodes=2, passes=1),
    "sbx-defaults": Peer("SBX, its defaults", "sbx", False, 10, episodes=2, passes=1),
    "sb3": Peer("SB3, our settings", "stable_baselines3", True, 4, episodes=5, passes=2),
    "sb3-defaults": Peer("SB3, its defaults", "stable_baselines3", False, 10, episodes=5, passes=2),
}


class Hyperparameters(NamedTuple):
    """Of our preset, for the peers that share them."""

    hidden: list[int]
    critic_hidden: list[int]
    batch_size: int
    lr: float
    gamma: float
    tau: float
    n_step: int
    temperature: float
    envs: int
    warmup: int
    samples_per_insert: float


def make_model(peer: Peer, seed: int, ours: Hyperparameters) -> Any:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    sac = __import__(peer.library).SAC
    if not peer.has_our_settings:
        return sac("MlpPolicy", TASK, seed=seed, device="cpu")
    return sac(
        "MlpPolicy",
        VecNormalize(make_vec_env(TASK, ours.envs, seed), norm_reward=False),
        learning_starts=ours.warmup,
        learning_rate=ours.lr,
        gamma=ours.gamma,
        tau=ours.tau,
        n_steps=ours.n_step,
        batch_size=ours.batch_size,
        train_freq=ROUND_STEPS,
        gradient_steps=round(ours.samples_per_insert * ROUND_STEPS * ours.envs / ours.batch_size),
        ent_coef=f"auto_{ours.temperature}",
        policy_kwargs={"net_arch": {"pi": ours.hidden, "qf": ours.critic_hidden}},
        seed=seed,
        device="cpu",
    )


def score(model: Any, env: Any, episodes: int) -> float:
    normalizer, total = model.get_vec_normalize_env(), 0.0
    for _ in range(episodes):
        (obs, _), over = env.reset(), False
        while not over:
            seen = normalizer.normalize_obs(obs) if normalizer else obs
            obs, reward, _, over, _ = env.step(model.predict(seen, deterministic=True)[0])
            total += float(reward)
    return total / episodes


def choose_torch_threads(model: Any) -> None:
    """The faster count, found while it trains."""
    import torch

    model.learn(model.learning_starts + 1)
    seconds = {}
    for threads in range(1, min(8, os.cpu_count() or 1) + 1):
        torch.set_num_threads(threads)
        started = time.monotonic()
        model.learn(32 * model.n_envs, reset_num_timesteps=False)
        seconds[threads] = time.monotonic() - started
    torch.set_num_threads(min(seconds, key=seconds.__getitem__))


def race(
    peer: Peer, seed: int, origin: float, limit_s: float, ours: Hyperparameters
) -> dict[str, Any]:
    """`origin` is `time.monotonic()` at the command. The curve holds (seconds, return)."""
    import gymnasium as gym

    model, env, curve, passed = make_model(peer, seed, ours), gym.make(TASK), [], False
    env.reset(seed=seed)
    if peer.library == "stable_baselines3":
        choose_torch_threads(model)

    def goes_on(*_: Any) -> bool:
        nonlocal origin, passed
        seconds = time.monotonic() - origin
        if model.num_timesteps < (len(curve) + 1) * JUDGED_EVERY_ENV_STEPS and seconds < limit_s:
            return True
        curve.append((seconds, score(model, env, peer.episodes)))
        again = (score(model, env, peer.episodes) >= MARK for _ in range(peer.passes - 1))
        passed = curve[-1][1] >= MARK and all(again)
        origin = time.monotonic() - seconds
        return not passed and seconds < limit_s

    model.learn(10**9, goes_on, reset_num_timesteps=False)
    return {"curve": curve, "passed": passed, "env steps": model.num_timesteps}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("seed", type=int)
    parser.add_argument("origin", type=float)
    parser.add_argument("limit_s", type=float)
    parser.add_argument("ours", type=lambda text: Hyperparameters(*json.loads(text)))
    given = parser.parse_args()
    print(json.dumps(race(PEERS[given.peer], given.seed, given.origin, given.limit_s, given.ours)))
