"""The learner, with its replay reader."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from learner.feed import batches_per_sample
from learner.learner import Learner
from protos.data import Arrays, blank_rows
from repertory.runtime.messages import LearningOrder, LearningReport
from repertory.runtime.plan import Plan
from repertory.runtime.roles.connections import POLL_S, Connections
from repertory.runtime.roles.devices import has_usable_gpu
from replay_server.links import Link
from replay_server.reader import ReplayReader


class LearnerRole:
    """It continues from `snapshot`, or else starts from the networks in `donor`, if given."""

    def __init__(
        self,
        plan: Plan,
        use_gpu: bool,
        snapshot: Arrays | None,
        donor: Arrays | None,
        life: int = 0,
        links: dict[int, Link] | None = None,
    ) -> None:
        config, algo, rng = plan.config, plan.config.algorithm, plan.rng("learner", life=life)
        use_gpu = use_gpu and has_usable_gpu(required=config.learner.device == "cuda")
        self._connections = Connections(plan.access, links)
        rows = algo.batch_size * batches_per_sample(blank_rows(plan.spec, algo.batch_size))
        reader = ReplayReader(self._connections.links, rows, config.replay.warmup_rows, rng)
        self._learner = Learner(
            plan.spec,
            algo,
            reader,
            seed=int(rng.integers(2**62)),
            prioritized=config.replay.prioritized,
            device="cuda" if use_gpu else "cpu",
            graphs=config.learner.graphs,
        )
        if snapshot is not None:
            self._learner.restore(snapshot)
        elif donor is not None:
            self._learner.adopt_networks(donor)

    def run(self, order: LearningOrder) -> LearningReport:
        self._connections.follow(order.shards)
        learner, updates, waited_s = self._learner, 0, 0.0
        started = time.monotonic()
        with _denormals_flushed():
            while (
                updates < order.max_updates
                and (now := time.monotonic()) - started < order.duration_s
            ):
                if learner.step():
                    updates += 1
                else:
                    time.sleep(POLL_S)
                    waited_s += time.monotonic() - now
        return LearningReport(
            updates=updates,
            metrics=learner.metrics(),
            elapsed_s=time.monotonic() - started,
            waited_s=waited_s,
            device=learner.device.type,
            gpu=_gpu_use() if learner.device.type == "cuda" else {},
            weights=learner.weights() if updates or order.snapshot else None,
            snapshot=learner.state() if order.snapshot else None,
            latencies=self._connections.take_latencies(),
        )


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """The optimiser's moments of idle units decay into denormals, which are slow on a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _gpu_use() -> dict[str, float]:
    use = {"memory_bytes": float(torch.cuda.memory_reserved())}
    with suppress(Exception):  # It needs the optional nvidia-ml-py, and a driver that answers.
        use["utilization"] = torch.cuda.utilization() / 100
    return use
