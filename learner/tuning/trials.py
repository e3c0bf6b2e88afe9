"""A trial: one learner on made-up transitions, compared with eager torch and timed.

As a program, it takes a list of trials in JSON, and prints a line of JSON for each as it ends.
"""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.learner import Learner
from repertory.learner.probe import gpu_problem
from repertory.learner.recording.recorded import TOLERANCE
from repertory.learner.tuning import made_up

TASKS = {"HalfCheetah": made_up.HALF_CHEETAH, "Humanoid": made_up.HUMANOID, "frames": made_up.ATARI}


class Trial(NamedTuple):
    algorithm: str = "sac"
    task: str = "HalfCheetah"  # whose shapes the transitions have
    hidden: Sequence[int] = (256, 256)
    batch_size: int = 256
    critic_width: int | None = None
    bf16: bool = False
    fuse: bool = False
    capacity: int = 100_000
    timed_s: float = 1.0

    def __str__(self) -> str:
        extras = [f"critics {self.critic_width} wide"] * bool(self.critic_width)
        extras += ["bf16"] * self.bf16 + ["fused"] * self.fuse
        sizes = "×".join(map(str, self.hidden)), f"batch {self.batch_size}"
        return ", ".join([self.algorithm, self.task, *sizes, *extras])


class Finding(NamedTuple):
    """Updates a second, with their sampling, from a recording and eagerly. Or else a fault."""

    rate: float = 0.0
    eager_rate: float = 0.0
    fault: str | None = None


def make_learner(trial: Trial, device: str, graphs: bool = True) -> Learner:
    entry = ALGORITHMS[trial.algorithm]
    spec = made_up.with_actions(TASKS[trial.task], entry.actions)
    sizes = {"name": trial.algorithm, "hidden": trial.hidden, "batch_size": trial.batch_size}
    if trial.critic_width:
        sizes["critic_hidden"] = (trial.critic_width,) * len(trial.hidden)
    settings = entry.Settings(**entry.defaults.get("algo", {}) | sizes)
    alpha = 0.5 if entry.defaults.get("replay", {}).get("prioritized") else 0.0
    source = made_up.resident_replay(spec, trial.batch_size, trial.capacity, alpha, device)
    return Learner(spec, settings, source, seed=0, graphs=graphs, bf16=trial.bf16, fuse=trial.fuse)


def train(learner: Learner, updates: int) -> None:
    while updates:
        updates -= learner.step(updates)
    learner.metrics()  # Waits for the device.


def run(trial: Trial) -> Finding:
    recorded, eager = (make_learner(trial, "cuda", graphs) for graphs in (True, False))
    before = _policy(eager)
    for learner in recorded, eager:
        # Long launches, and then each kind of single update.
        for updates in 2 * learner.launch_updates, 1, 1:
            train(learner, updates)
    if not recorded.update.enabled or recorded.update.is_fused != trial.fuse:
        return Finding(fault=f"its updates run as {recorded.update.method}")
    error, change = (abs(each - _policy(eager)).sum() for each in (_policy(recorded), before))
    if not error <= TOLERANCE * change:
        return Finding(fault=f"it differs from eager torch by {error / change:.0%} of the change")
    return Finding(_rate(recorded, trial.timed_s), _rate(eager, trial.timed_s))


def _policy(learner: Learner) -> np.ndarray:
    return learner.algorithm.policy.flat.to("cpu", copy=True).numpy()


def _rate(learner: Learner, duration_s: float) -> float:
    """Each round is twice the last, so that the waits between them hardly count."""
    first, started, updates = learner.updates, time.perf_counter(), learner.launch_updates
    while learner.updates == first or time.perf_counter() - started < duration_s:
        train(learner, updates)
        updates *= 2
    return (learner.updates - first) / (time.perf_counter() - started)


def answers(request: str) -> Iterator[str]:
    """The card's name or its problem, and then each trial's finding."""
    if problem := gpu_problem():
        yield json.dumps({"problem": problem})
        return
    yield json.dumps({"card": f"{torch.cuda.get_device_name()}, torch {torch.__version__}"})
    for fields in json.loads(request):
        try:
            finding = run(Trial(*fields))
        except Exception as error:
            finding = Finding(fault=f"{type(error).__name__}: {error}".partition("\n")[0])
        yield json.dumps(finding._asdict())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for answer in answers(sys.argv[1]):
        print(answer, flush=True)
