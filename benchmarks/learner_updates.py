"""Updates per CPU second of the learner alone, on one thread, with HalfCheetah's transitions
or an Atari game's.

It compares with Stable-Baselines3 where that is installed, and with the floor: the update's matrix
products, at the rate of the fastest product on this machine.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from threadpoolctl import threadpool_limits

from benchmarks.report import report
from benchmarks.timing import cpu_timed, rates, repeat
from repertory import Config
from repertory.actors.envs.spaces import describe
from repertory.actors.settings import EnvSettings
from repertory.learner.recording.operations import Operation
from repertory.learner.recording.playback import find_target, record
from repertory.learner.recording.tape import Tape
from repertory.learner.sizes import row_schema
from repertory.protos.rows import Column
from repertory.protos.stacks import Stacks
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
    {"name": "dqn", "encoder": "nature", "hidden": [512], "batch_size": 32},
    {"name": "dqn", "encoder": "small", "hidden": [128], "batch_size": 64}
    | {"dueling": True, "layer_norm": True, "center_images": True},
    *({"name": name, "memory": "gru", "batch_size": 16} for name in ("sac", "rainbow")),
]


def random_column(column: Column, count: int, rng: np.random.Generator) -> Any:
    if column.is_image:  # Each transition brings one frame, as in a stack.
        frames = np.array([rng.bytes(math.prod(column.shape[1:])) for _ in range(count)], object)
        places = (np.arange(count)[:, None] + np.arange(column.shape[0])) % count
        return Stacks(frames[places], column.shape[1:])
    if column.dtype == np.int64:
        return rng.integers(ACTIONS, size=(count, *column.shape))
    low, high = (0.97, 0.97) if column.role == "discount" else (-1, 1)
    return np.float32(rng.uniform(low, high, (count, *column.shape)))


def make_role(algo: dict[str, object], graphs: bool = True, threads: int = 1) -> LearnerRole:
    """With an `encoder`, the transitions are those of an Atari game."""
    is_discrete, is_atari = algo["name"] in ("dqn", "rainbow"), "encoder" in algo
    observations = spaces.Box(0, 255, (84, 84), np.uint8) if is_atari else spaces.Box(-1, 1, (OBS,))
    actions = spaces.Discrete(ACTIONS) if is_discrete else spaces.Box(-1, 1, (ACTIONS,))
    spec = describe(observations, actions, EnvSettings(id="none", frame_stack=4 if is_atari else 1))
    count = ROWS // 10 if is_atari or "memory" in algo else ROWS
    config = Config(
        env="none",
        algo=algo,
        replay={"capacity": count},
        learner={"graphs": graphs, "threads": threads},
    )
    # Images in `obs` and `next_obs` have the same frames.
    schema, rng = row_schema(spec, config.algo), np.random.default_rng
    rows = {
        c.name: random_column(c, count, rng(0 if c.is_image else n)) for n, c in enumerate(schema)
    }
    shard = Shard(count, config.replay.exponent, rng(0))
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


def multiplications_in(operation: Operation) -> int:
    name, args = operation.op.overloadpacket.__name__, operation.args
    if name == "convolution":
        return operation.outputs[0].numel() * args[1][0].numel()
    if name == "convolution_backward":
        return args[0].numel() * args[2][0].numel() * sum(args[-1][:2])
    is_product = name in ("mm", "addmm", "bmm", "baddbmm")
    return operation.outputs[0].numel() * args[-1].shape[-2] if is_product else 0


def floor(algo: dict[str, Any], product: Callable[[], object]) -> Callable[[int], None]:
    """As many multiplications as the update's products have, done as square products."""
    role = make_role(algo, graphs=False)
    role.run(LearningOrder(2))
    with Tape() as tape:
        role._learner.step(2)
    multiplications = sum(map(multiplications_in, tape.operations))
    return lambda updates: repeat(product, round(updates * multiplications / 2 / SIDE**3))


def measure(algo: dict[str, Any], product: Callable[[], object]) -> dict[str, Any]:
    settings = Config(env="none", algo=algo).algo
    role = make_role(algo)
    contenders = {
        "ours": lambda updates: role.run(LearningOrder(updates)),
        "floor": floor(algo, product),
    }
    if algo.keys() & {"encoder", "memory"}:
        eager = make_role(algo, graphs=False)
        contenders["eager"] = lambda updates: eager.run(LearningOrder(updates))
    elif find_spec("stable_baselines3") and "hidden" in algo:
        contenders["SB3"] = peer(settings)
    found = rates({name: cpu_timed(run) for name, run in contenders.items()})
    network = f"{len(settings.hidden)}×{settings.hidden[0]}" + ", LayerNorm" * settings.layer_norm
    network += "".join(f", {algo[key]}" for key in ("encoder", "memory") if key in algo)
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
