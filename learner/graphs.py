"""Replays updates from a recording: a CUDA graph on a GPU, a tape on the CPU."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from learner.algorithm import Due, Outcome
from learner.recording.tape import find_target, record

logger = logging.getLogger("repertory.learner")

# Of the size of the change that the update makes. GPU kernels need not repeat to the bit.
TOLERANCE = 1e-2

Step = Callable[[], Outcome]


class GraphedUpdate:
    """Runs `update`, which reads `inputs`, changes `state` and draws from `generator`.

    Each kind of update is recorded when it first comes up, and is then checked against an eager
    one from the same state. If that fails, all updates run eagerly. An outcome's tensors are
    overwritten by the next update of its kind.
    """

    def __init__(
        self,
        update: Callable[[Due], Outcome],
        inputs: list[Tensor],
        state: list[Tensor],
        generator: torch.Generator,
        enabled: bool,
    ) -> None:
        self.enabled = enabled
        self._update = update
        self._inputs = inputs
        self._state = state
        self._generator = generator
        self._device = inputs[0].device
        self._graphs: dict[Due, Step] = {}

    def __call__(self, due: Due) -> Outcome:
        if self.enabled and due not in self._graphs:
            try:
                self._graphs[due] = self._record_and_check(partial(self._update, due))
            except Exception as error:
                logger.warning("Updates run eagerly, and slower: cannot replay them (%s)", error)
                self.enabled = False
        return self._graphs[due]() if self.enabled else self._update(due)

    def _record_and_check(self, eager: Step) -> Step:
        expected = self._changes(eager)
        with self._undone():
            # Recording on other inputs exposes values that were baked in as constants.
            for tensor in self._inputs:
                tensor.zero_()
            replay = self._record_cuda(eager) if self._device.type == "cuda" else _record_cpu(eager)
        for want, got in zip(expected, self._changes(replay), strict=True):
            if want.isfinite().all() and not (got - want).norm() <= TOLERANCE * want.norm():
                raise RuntimeError("a replayed update differs from an eager one")
        return replay

    def _changes(self, step: Step) -> list[Tensor]:
        before = [tensor.double().clone() for tensor in self._state]
        with self._undone():
            priorities = step().priorities.double()
            return [priorities, *(t.double() - b for t, b in zip(self._state, before, strict=True))]

    @contextmanager
    def _undone(self) -> Iterator[None]:
        saved = [(tensor, tensor.clone()) for tensor in self._inputs + self._state]
        random_state = self._generator.get_state()
        # Users' modules may draw from torch's own generator, for dropout.
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            try:
                yield
            finally:
                self._generator.set_state(random_state)
                for tensor, copy in saved:
                    tensor.copy_(copy)

    def _record_cuda(self, eager: Step) -> Step:
        # A capture that breaks off can leave CUDA's generators unusable, so a rehearsal finds
        # synchronising calls first. It also warms up the libraries on the capture's stream.
        stream = torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream())
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                for _ in range(3):
                    eager()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self._generator)
        with torch.cuda.graph(graph, stream=stream):
            outcome = eager()
        return partial(_replay, graph.replay, outcome)


def _record_cpu(eager: Step) -> Step:
    return record(eager, find_target()[0])


def _replay(run: Callable[[], None], outcome: Outcome) -> Outcome:
    run()
    return outcome
