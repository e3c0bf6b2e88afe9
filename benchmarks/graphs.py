"""Checks every algorithm's recorded update against its eager one, and prints updates per second.

Sampling is included. It takes a GPU if there is one, and needs only torch, NumPy and pydantic.
It exits with an error if any recording fails or differs.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.made_up import ATARI, HALF_CHEETAH, HUMANOID, resident_replay, with_actions
from benchmarks.report import report
from benchmarks.timing import rates
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.learner import GPU_LAUNCH_UPDATES, Learner
from repertory.learner.recording.recorded import TOLERANCE
from repertory.protos.spec import EnvSpec

# A long launch, and then each kind of single update.
CHECKED_UPDATES = GPU_LAUNCH_UPDATES + 2


class Case(NamedTuple):
    algorithm: str
    rows: str
    spec: EnvSpec
    hidden: tuple[int, ...] = (256, 256)
    batch_size: int = 256
    capacity: int = 100_000


CHEETAH_SAC = Case("sac", "HalfCheetah", HALF_CHEETAH)


def cases() -> Iterator[Case]:
    for name, entry in ALGORITHMS.items():
        yield Case(name, "HalfCheetah", with_actions(HALF_CHEETAH, entry.actions))
    for name in "td3", "sac":
        yield Case(name, "Humanoid", HUMANOID, batch_size=2048)
    for batch_size in 32, 256:
        yield Case("rainbow", "frames", ATARI, (512,), batch_size, capacity=20_000)


def make_learner(case: Case, device: str, **options: Any) -> Learner:
    entry = ALGORITHMS[case.algorithm]
    sizes = {"name": case.algorithm, "hidden": case.hidden, "batch_size": case.batch_size}
    settings = entry.Settings(**entry.defaults.get("algo", {}) | sizes)
    alpha = 0.5 if entry.defaults.get("replay", {}).get("prioritized") else 0.0
    source = resident_replay(case.spec, case.batch_size, case.capacity, alpha, device)
    return Learner(case.spec, settings, source, seed=0, **options)


def train(learner: Learner, updates: int) -> None:
    while updates:
        updates -= learner.step(updates)
    learner.metrics()  # Waits for the device.


def difference(recorded: Learner, eager: Learner) -> float:
    """How far apart the two policies end, as a share of how far the eager one moves (in L1)."""

    def policy(learner: Learner) -> np.ndarray:
        return learner.algorithm.policy.flat.to("cpu", copy=True).numpy()

    before = policy(eager)
    for learner in recorded, eager:
        train(learner, CHECKED_UPDATES)
    return float(abs(policy(recorded) - policy(eager)).sum() / abs(policy(eager) - before).sum())


def measure(case: Case, device: str, bf16: bool, timed: bool) -> dict[str, Any]:
    recorded, eager = (make_learner(case, device, graphs=on, bf16=bf16) for on in (True, False))
    row: dict[str, Any] = {"algorithm": case.algorithm, "rows": case.rows, "batch": case.batch_size}
    row["difference"] = difference(recorded, eager)
    if timed:
        found = rates({"recorded": partial(train, recorded), "eager": partial(train, eager)})
        row |= {f"{name}, updates/s": rate for name, rate in found.items()}
    return row | {"equal": recorded.update.enabled and row["difference"] <= TOLERANCE}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    parser.add_argument("--bf16", action="store_true", help="as learner.bf16")
    parser.add_argument("--check", action="store_true", help="check only, and time nothing")
    parser.add_argument("--only", nargs="+", default=[], metavar="ALGORITHM_OR_ROWS")
    args = parser.parse_args(arguments)
    chosen = [case for case in cases() if set(args.only) <= {case.algorithm, case.rows}]
    if not chosen:
        parser.error(f"no case has {' and '.join(args.only)}")
    if args.device == "cuda":
        if not torch.cuda.is_available():
            parser.error(f"--device cuda: torch {torch.__version__} finds no GPU")
        print(torch.cuda.get_device_name())
    torch.set_num_threads(1)
    rows = [measure(case, args.device, args.bf16, not args.check) for case in chosen]
    report(f"graphs-{args.device}", rows)
    if failed := [f"{row['algorithm']} on {row['rows']}" for row in rows if not row["equal"]]:
        raise SystemExit(f"recorded updates fail or differ from eager ones: {', '.join(failed)}")


if __name__ == "__main__":
    main()
