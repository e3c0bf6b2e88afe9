"""One actor with the default policy, inference and sending to a real shard, against bare steps."""

from collections.abc import Callable
from itertools import cycle, islice
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks.report import report
from benchmarks.shards import ACCESS, shard
from benchmarks.timing import rates
from repertory.learner.learner import Learner
from repertory.learner.tuning.made_up import resident_replay
from repertory.protos.data import Weights
from repertory.roles.actor import ActorRole
from repertory.roles.messages import RolloutOrder
from repertory.roles.parts import Parts
from tests.plans import plan_for

TASK, EPISODE_STEPS = "HalfCheetah-v5", 1000


def contenders(envs: int | None, address: str) -> tuple[int, dict[str, Callable[[int], None]]]:
    plan = plan_for(env=TASK, actors={"envs": envs} if envs else {})
    learner = Learner(plan.spec, plan.algo, resident_replay(plan.spec, 1, 1), seed=0, graphs=False)
    weights, envs = Weights(1, 0, learner.weights()), plan.actors.envs
    actor = ActorRole(Parts.of(plan, ACCESS, 1).rollout, 0)

    def ours(rounds: int) -> None:
        actor.run(RolloutOrder(rounds * envs, 0, 0.99, {0: address}), weights)

    # The same actions on both sides, since the cost of a step depends on the contacts.
    first, taken = actor._actor.envs.of_each_stream()[0], list[np.ndarray]()
    step = first.step
    first.step = lambda action: taken.append(action.copy()) or step(action)
    ours(EPISODE_STEPS)
    del first.step
    env, actions = gym.make(TASK, disable_env_checker=True), cycle(taken)
    env.reset(seed=0)

    def bare(rounds: int) -> None:
        for action in islice(actions, rounds * envs):
            if env.step(action)[3]:
                env.reset()

    return envs, {"ours": ours, "bare": bare}


def measure(given: int | None, address: str) -> dict[str, Any]:
    envs, both = contenders(given, address)
    found = rates(both)
    steps = {f"{name}, steps/s": rate * envs for name, rate in found.items()}
    label = str(given or f"{envs}, the default")
    return {"envs": label, **steps, "ours / bare": found["ours"] / found["bare"]}


def main() -> None:
    torch.set_num_threads(1)
    with shard(1_000_000) as (link, _):
        report("actor", [measure(envs, link.address) for envs in (8, None, 128)])


if __name__ == "__main__":
    main()
