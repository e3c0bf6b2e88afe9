"""Captures a function as a CUDA graph, and leaves the process usable if that fails."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from repertory.protos.support.interpreter import collector_paused

T = TypeVar("T")

REHEARSALS = 2
# From this version a graph finds its generators by itself, and warns each time that it is told.
_FINDS_GENERATORS = (2, 14)


class _Shared(threading.local):
    """One stream and one pool of memory for all of a thread's graphs, which never run at once.
    cuBLAS keeps a workspace for each stream, and a pool holds what its largest graph needs."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._streams: dict[int, torch.cuda.Stream] = {}

    def stream(self) -> torch.cuda.Stream:
        if (device := torch.cuda.current_device()) not in self._streams:
            self._streams[device] = torch.cuda.Stream()
        return self._streams[device]


_shared = _Shared()


def capture(function: Callable[[], T], generator: torch.Generator) -> tuple[Callable[[], None], T]:
    """Returns what launches the graph, and the result whose tensors each launch overwrites.

    `function` also runs a few times for real, and the caller undoes that.
    """
    stream, home = _shared.stream(), torch.cuda.current_stream()
    stream.wait_stream(home)
    try:
        # Not `torch.cuda.graph`, which stays on its own stream after a capture that breaks off.
        with torch.cuda.stream(stream):
            # In the pool, a result would be overwritten by the temporaries of an earlier graph.
            kept = tree_map_only(Tensor, torch.empty_like, _rehearse(function))
            graph = _graph_of(lambda: _copy(function(), kept), generator)
    finally:
        home.wait_stream(stream)
    return graph.replay, kept


def _rehearse(function: Callable[[], T]) -> T:
    """Warms up the libraries on this stream, and finds most calls that would break a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return [function() for _ in range(REHEARSALS)][-1]
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _graph_of(function: Callable[[], None], generator: torch.Generator) -> torch.cuda.CUDAGraph:
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    if tuple(map(int, torch.__version__.split(".")[:2])) < _FINDS_GENERATORS:
        graph.register_generator_state(generator)
    # A pool ends with its last graph, and cannot be used again. This one keeps it meanwhile.
    other = next(iter(_shared.graphs), None)
    pool = other.pool() if other else torch.cuda.graph_pool_handle()
    # Collecting an old graph calls CUDA, which breaks a capture that is under way.
    with collector_paused(), _repaired_on_failure(generator, pool):
        # Other threads, such as those of a user's script, may go on using CUDA.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            function()
        except BaseException:
            with suppress(RuntimeError):  # It would only say that something went wrong.
                graph.capture_end()
            raise
        graph.capture_end()
    _shared.graphs.add(graph)
    return graph


@torch.no_grad()
def _copy(result: Any, kept: Any) -> None:
    sources, targets = (
        [leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)] for each in (result, kept)
    )
    if sources or targets:
        torch._foreach_copy_(targets, sources)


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
        _shared.graphs.clear()  # The next graph gets a pool that is sure to be sound.
        with suppress(AttributeError, RuntimeError):  # It raises where torch has seen to it.
            torch._C._cuda_endAllocateToPool(device, pool)
        raise
