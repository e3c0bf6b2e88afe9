"""Updates per second of the learner alone, on rows of HalfCheetah's size.

On a CPU it compares with Stable-Baselines3, where that is installed, and with the time of the
update's matrix products. On a GPU it compares graphs with eager updates, for every algorithm.
It needs neither Ray nor Gymnasium.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.made_up import resident_replay
from benchmarks.report import report
from benchmarks.timing import rates
from learner.algorithms import ALGORITHMS
from learner.learner import Learner
from protos.spec import BoxActions, DiscreteActions, EnvSpec, Leaf

OBS, ACTIONS, REPLAY_ROWS = 17, 6, 100_000


def cheetah_spec(discrete: bool = False) -> EnvSpec:
    box = BoxActions(shape=(ACTIONS,), dtype="float32", low=(-1,) * ACTIONS, high=(1,) * ACTIONS)
    actions = DiscreteActions(size=ACTIONS) if discrete else box
    return EnvSpec(leaves=(Leaf(path=(), kind="real", shape=(OBS,)),), actions=actions)


def make_learner(
    name: str, width: int, batch_size: int, device: str = "cpu", **options: Any
) -> Learner:
    algorithm, defaults = ALGORITHMS[name]
    spec = cheetah_spec(algorithm.actions == "discrete")
    sizes = {"name": name, "hidden": (width, width), "batch_size": batch_size}
    settings = algorithm.Settings(**defaults.get("algo", {}) | sizes)
    source = resident_replay(spec, batch_size, REPLAY_ROWS, device=device)
    return Learner(spec, settings, source, seed=0, **options)


def ours(learner: Learner, updates: int) -> None:
    while updates:
        updates -= learner.step(updates)
    learner.metrics()  # Waits for the device.


def peer(name: str, width: int, batch_size: int) -> Callable[[int], None]:
    import gymnasium as gym
    import stable_baselines3 as sb3

    env = gym.Env()
    env.observation_space = gym.spaces.Box(-np.inf, np.inf, (OBS,))
    env.action_space = gym.spaces.Box(-1, 1, (ACTIONS,))
    kwargs = {"policy_kwargs": {"net_arch": [width, width]}, "buffer_size": REPLAY_ROWS}
    model = getattr(sb3, name.upper())("MlpPolicy", env, device="cpu", **kwargs)
    model.set_logger(sb3.common.logger.Logger(None, []))
    buffer, rng = model.replay_buffer, np.random.default_rng(0)
    for column in buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards:
        column[:] = rng.uniform(-1, 1, column.shape)
    buffer.full = True
    return partial(model.train, batch_size=batch_size)


class ProductCounter(TorchDispatchMode):
    multiplications = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm"):
            self.multiplications += result.numel() * args[-1].shape[-2]
        return result


def floor(name: str, width: int, batch_size: int) -> Callable[[int], None]:
    """As many operations as the update's products have, done as bare 256×256×256 products."""
    with ProductCounter() as counter:
        ours(make_learner(name, width, batch_size, graphs=False), 2)
    products = counter.multiplications / 2 / 256**3
    a, b, out = torch.randn(3, 256, 256)

    def run(updates: int) -> None:
        for _ in range(round(updates * products)):
            torch.mm(a, b, out=out)

    return run


def measure(name: str, width: int, batch_size: int, device: str) -> dict[str, Any]:
    size = name, width, batch_size
    graphed = make_learner(*size, device=device)
    contenders = {
        "ours": partial(ours, graphed),
        "eager": partial(ours, make_learner(*size, device=device, graphs=False)),
    }
    if device == "cpu":
        contenders["floor"] = floor(*size)
        if find_spec("stable_baselines3"):
            contenders["SB3"] = peer(*size)
    found = rates(contenders)
    if not graphed.update.enabled:
        raise SystemExit(f"{name} fell back to eager updates")
    ratios = {f"ours / {other}": found["ours"] / found[other] for other in list(found)[1:]}
    return {"algorithm": name, "network": f"2×{width}", "batch": batch_size, **found, **ratios}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    device = parser.parse_args().device
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    if device == "cuda":
        print(torch.cuda.get_device_name())
        cases = [(name, 256, 256) for name in ALGORITHMS]
    else:
        cases = [(name, *size) for size in [(256, 256), (64, 128)] for name in ("td3", "sac")]
    report(f"learner-updates-{device}", [measure(*case, device) for case in cases])


if __name__ == "__main__":
    main()
