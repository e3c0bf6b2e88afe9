"""Updates per CPU second of the learner alone, on one thread, with rows of HalfCheetah's size.

It compares with the first release, with Stable-Baselines3 where that is installed, and with the
floor: the update's matrix products, at the rate of the fastest product on this machine.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks import learner_process, release
from benchmarks.learner_process import ACTIONS, OBS, ROWS, make_role
from benchmarks.report import report
from benchmarks.timing import cpu_timed, rates, repeat
from repertory import Config
from repertory.learner.recording.tape import Tape, find_target, record
from repertory.roles.messages import LearningOrder

ROOT = Path(__file__).parent.parent
SIDE = 256
WIDE, NARROW = {"hidden": [256, 256]}, {"hidden": [64, 64], "batch_size": 128}
CASES: list[dict[str, Any]] = [
    *({"name": name} for name in ("sac", "rainbow", "d4pg")),
    {"name": "sac", "layer_norm": True, "critic_layer_norm": True},
    *({"name": name, **sizes} for sizes in (WIDE, NARROW) for name in ("td3", "sac")),
]


@contextmanager
def learner(source: Path, algo: dict[str, Any]) -> Iterator[Callable[[int], float]]:
    """Makes updates with the code in `source`, and gives their CPU seconds."""
    command = [sys.executable, "-P", learner_process.__file__, json.dumps(algo)]
    environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:

        def update(count: int) -> float:
            print(count, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield update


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
    settings = Config(env="none", algo=algo).algorithm
    with ExitStack() as stack:
        contenders = {
            "ours": stack.enter_context(learner(ROOT, algo)),
            "release": stack.enter_context(learner(release.checkout(), algo)),
            "floor": cpu_timed(floor(algo, product)),
        }
        if find_spec("stable_baselines3") and "hidden" in algo:
            contenders["SB3"] = cpu_timed(peer(settings))
        found = rates(contenders)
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
