"""Captures a function as a CUDA graph, and leaves the process usable if that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

from repertory.protos.support.interpreter import collector_paused

T = TypeVar("T")

REHEARSALS = 2


def capture(function: Callable[[], T], generator: torch.Generator) -> tuple[Callable[[], None], T]:
    """Returns what launches the graph, and the result whose tensors each launch overwrites.

    `function` also runs a few times for real, and the caller undoes that.
    """
    stream, home = torch.cuda.Stream(), torch.cuda.current_stream()
    stream.wait_stream(home)
    try:
        # Not `torch.cuda.graph`, which stays on its own stream after a capture that breaks off.
        with torch.cuda.stream(stream):
            _rehearse(function)
            torch.cuda.synchronize()
            graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
            graph.register_generator_state(generator)
            # Collecting an old graph calls CUDA, which breaks a capture that is under way.
            with collector_paused(), _repaired_on_failure(generator, pool):
                # Other threads, such as those of a user's script, may go on using CUDA.
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    result = function()
                except BaseException:
                    with suppress(RuntimeError):  # It would only say that something went wrong.
                        graph.capture_end()
                    raise
                graph.capture_end()
    finally:
        home.wait_stream(stream)
    return graph.replay, result


def _rehearse(function: Callable[[], object]) -> None:
    """Warms up the libraries on this stream, and finds most calls that would break a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(REHEARSALS):
            function()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _repaired_on_failure(generator: torch.Generator, pool: tuple[int, int]) -> Iterator[None]:
    """A broken capture leaves generators, and the allocator, believing that it goes on."""
    device = torch.cuda.current_device()
    generators = generator, torch.cuda.default_generators[device]
    clones = [each.clone_state() for each in generators]
    try:
        yield
    except BaseException:
        # That belief is part of the state object, so `set_state` would leave it there.
        for each, clone in zip(generators, clones, strict=True):
            each.graphsafe_set_state(clone)
        with suppress(AttributeError, RuntimeError):  # It raises where torch has seen to it.
            torch._C._cuda_endAllocateToPool(device, pool)
        raise
