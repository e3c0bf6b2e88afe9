"""Updates per CPU second of the learner alone, on one thread, with HalfCheetah's transitions.

It compares with Stable-Baselines3 where that is installed, and with the floor: the update's matrix
products, at the rate of the fastest product on this machine.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.report import report
from benchmarks.timing import cpu_timed, rates, repeat
from repertory import Config
from repertory.learner.recording.playback import find_target, record
from repertory.learner.recording.tape import Tape
from repertory.protos.actions import BoxActions, DiscreteActions
from repertory.protos.spec import EnvSpec, Leaf
from repertory.replay_server.client.links import LocalLink
from repertory.replay_server.shard import Shard
from repertory.roles.learner import LearnerRole
from repertory.roles.messages import LearningOrder
from tests.plans import plain_parts

OBS, ACTIONS, ROWS = 17, 6, 100_000
SIDE = 256
WIDE, NARROW = {"hidden": [256, 256]}, {"hidden": [64, 64], "batch_size": 128}
CASES: list[dict[str, Any]] = [
    *({"name": name} for name in ("sac", "rainbow", "d4pg")),
    {"name": "sac", "layer_norm": True, "critic_layer_norm": True},
    *({"name": name, **sizes} for sizes in (WIDE, NARROW) for name in ("td3", "sac")),
]


def make_role(algo: dict[str, object], graphs: bool = True, threads: int = 1) -> LearnerRole:
    is_discrete, rng = algo["name"] in ("dqn", "rainbow"), np.random.default_rng(0)
    box = BoxActions(shape=(ACTIONS,), dtype="float32", low=(-1,) * ACTIONS, high=(1,) * ACTIONS)
    leaves = (Leaf(path=(), kind="real", shape=(OBS,)),)
    spec = EnvSpec(leaves=leaves, actions=DiscreteActions(size=ACTIONS) if is_discrete else box)
    shapes = {"obs.vector": [OBS], "next_obs.vector": [OBS], "action": [ACTIONS], "reward": []}
    rows = {name: np.float32(rng.uniform(-1, 1, (ROWS, *shape))) for name, shape in shapes.items()}
    rows["discount"] = np.full(ROWS, 0.97, np.float32)
    if is_discrete:
        rows["action"] = rng.integers(ACTIONS, size=ROWS)
    config = Config(
        env="none",
        algo=algo,
        replay={"capacity": ROWS},
        learner={"graphs": graphs, "threads": threads},
    )
    shard = Shard(ROWS, config.replay.exponent, rng)
    shard.insert("benchmark", 0, rows)
    plan = plain_parts(config, spec).learner
    return LearnerRole(plan, False, None, None, links={0: LocalLink(shard)})


def peer(algo: Any) -> Callable[[int], None]:
    import gymnasium as gym
    import stable_baselines3 as sb3

    env = gym.Env()
    env.observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS,))
    env.action_space = gym.spaces.Box(-1, 1, (ACTIONS,))
    kwargs = {"policy_kwargs": {"net_arch": list(algo.hidden)}, "buffer_size": ROWS}
    model = getattr(sb3, algo.name.upper())("MlpPolicy", env, device="cpu", **kwargs)
    model.set_logger(sb3.common.logger.Logger(None, []))
    buffer, rng = model.replay_buffer, np.random.default_rng(0)
    for column in buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards:
        column[:] = rng.uniform(-1, 1, column.shape)
    buffer.full = True
    return partial(model.train, batch_size=algo.batch_size)


def square_products() -> dict[str, Callable[[], object]]:
    """Each library's float32 product of two 256×256 matrices."""
    a, b, out = torch.randn(3, SIDE, SIDE)
    products = {
        "torch.mm": partial(torch.mm, a, b, out=out),
        "NumPy": partial(np.matmul, a.numpy(), b.numpy(), out=out.numpy()),
        "our kernel": record(partial(torch.mm, a, b), find_target()[0]),
    }
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(b, SIDE)
        products["oneDNN"] = partial(
            torch.ops.mkldnn._linear_pointwise, a, packed, None, "none", [], ""
        )
    return products


def floor(algo: dict[str, Any], product: Callable[[], object]) -> Callable[[int], None]:
    """As many multiplications as the update's products have, done as square products."""
    role = make_role(algo, graphs=False)
    role.run(LearningOrder(2))
    with Tape() as tape:
        role._learner.step(2)
    multiplications = sum(
        each.outputs[0].numel() * each.args[-1].shape[-2]
        for each in tape.operations
        if each.op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm")
    )
    return lambda updates: repeat(product, round(updates * multiplications / 2 / SIDE**3))


def measure(algo: dict[str, Any], product: Callable[[], object]) -> dict[str, Any]:
    settings = Config(env="none", algo=algo).algo
    role = make_role(algo)
    contenders = {
        "ours": lambda updates: role.run(LearningOrder(updates)),
        "floor": floor(algo, product),
    }
    if find_spec("stable_baselines3") and "hidden" in algo:
        contenders["SB3"] = peer(settings)
    found = rates({name: cpu_timed(run) for name, run in contenders.items()})
    network = f"2×{settings.hidden[0]}" + ", LayerNorm" * settings.layer_norm
    ratios = {f"ours / {other}": found["ours"] / found[other] for other in list(found)[1:]}
    return (
        {"algorithm": settings.name, "network": network, "batch": settings.batch_size}
        | found
        | ratios
    )


def main() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)
    torch.set_flush_denormal(True)
    print("Running", find_target()[1])
    products = square_products()
    found = rates({name: cpu_timed(partial(repeat, product)) for name, product in products.items()})
    report("products", [{"library": n, "GFLOP/s": r * 2 * SIDE**3 / 1e9} for n, r in found.items()])
    fastest = products[max(found, key=found.__getitem__)]
    report("learner-updates", [measure(algo, fastest) for algo in CASES])


if __name__ == "__main__":
    main()
