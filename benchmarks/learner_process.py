"""A learner on one in-memory shard, in a process of its own, for `learner_updates` to time.

It uses only names that the first release has too, so that one script runs both. Its argument is
the `algo` section as JSON. For each number on its input, it makes that many updates and prints
the CPU seconds that they took.
"""

import json
import sys
import time

import numpy as np
import torch

from repertory import Config
from repertory.protos.spec import BoxActions, DiscreteActions, EnvSpec, Leaf
from repertory.protos.transport import Access
from repertory.replay_server.shard import Shard

try:
    from repertory.replay_server.client.links import LocalLink
    from repertory.roles.learner import LearnerRole
    from repertory.roles.messages import LearningOrder
    from repertory.roles.plan import Plan
except ImportError:  # The first release has them elsewhere.
    from repertory.replay_server.links import LocalLink
    from repertory.runtime.messages import LearningOrder
    from repertory.runtime.plan import Plan
    from repertory.runtime.roles.learner import LearnerRole

OBS, ACTIONS, ROWS = 17, 6, 100_000


def make_role(algo: dict[str, object], graphs: bool = True) -> LearnerRole:
    is_discrete, rng = algo["name"] in ("dqn", "rainbow"), np.random.default_rng(0)
    box = BoxActions(shape=(ACTIONS,), dtype="float32", low=(-1,) * ACTIONS, high=(1,) * ACTIONS)
    leaves = (Leaf(path=(), kind="real", shape=(OBS,)),)
    spec = EnvSpec(leaves=leaves, actions=DiscreteActions(size=ACTIONS) if is_discrete else box)
    shapes = {"obs.vector": [OBS], "next_obs.vector": [OBS], "action": [ACTIONS], "reward": []}
    rows = {name: np.float32(rng.uniform(-1, 1, (ROWS, *shape))) for name, shape in shapes.items()}
    rows["discount"] = np.full(ROWS, 0.97, np.float32)
    if is_discrete:
        rows["action"] = rng.integers(ACTIONS, size=ROWS)
    config = Config(env="none", algo=algo, replay={"capacity": ROWS}, learner={"graphs": graphs})
    shard = Shard(ROWS, config.replay.exponent, rng)
    shard.insert("benchmark", 0, rows)
    plan = Plan(config, spec, Access(""), 0)
    return LearnerRole(plan, False, None, None, links={0: LocalLink(shard)})


if __name__ == "__main__":
    torch.set_num_threads(1)
    role = make_role(json.loads(sys.argv[1]))
    for line in sys.stdin:
        started = time.process_time()
        role.run(LearningOrder(int(line)))
        print(time.process_time() - started, flush=True)
