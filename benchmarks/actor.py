"""One actor on HalfCheetah, with inference and sending to a real shard, against bare steps."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch

from benchmarks.report import report
from benchmarks.shards import ACCESS, shard
from benchmarks.timing import rates
from repertory import load_config
from repertory.learner.learner import Learner
from repertory.learner.tuning.made_up import resident_replay
from repertory.protos.data import Weights
from repertory.roles.actor import ActorRole
from repertory.roles.messages import RolloutOrder
from tests.plans import plain_parts


def contenders(envs: int, address: str) -> dict[str, Callable[[int], None]]:
    config = load_config("halfcheetah-sac", actors={"envs": envs})
    spec = ActorRole.probe(config.env).spec
    learner = Learner(spec, config.algo, resident_replay(spec, 1, 1), seed=0, graphs=False)
    weights = Weights(1, 0, learner.weights())
    actor = ActorRole(plain_parts(config, spec, ACCESS).rollout, 0)
    env = gym.make(config.env.id, disable_env_checker=True)
    env.reset(seed=0)
    # What an untrained policy does, since the cost of a step depends on the contacts.
    actions = np.tanh(np.random.default_rng(0).standard_normal((1000, spec.actions.size)))

    def bare(rounds: int) -> None:
        for step in range(rounds * envs):
            if env.step(actions[step % len(actions)])[3]:
                env.reset()

    def ours(rounds: int) -> None:
        actor.run(RolloutOrder(rounds * envs, 0, 1.0, {0: address}), weights)

    return {"ours": ours, "bare": bare}


def measure(envs: int, address: str) -> dict[str, float]:
    found = rates(contenders(envs, address))
    steps = {f"{name}, steps/s": rate * envs for name, rate in found.items()}
    return {"envs": envs, **steps, "ours / bare": found["ours"] / found["bare"]}


def main() -> None:
    torch.set_num_threads(1)
    with shard(1_000_000) as (link, _):
        report("actor", [measure(envs, link.address) for envs in (8, 32, 128)])


if __name__ == "__main__":
    main()
