"""`torch.cuda` for the emulated card: its streams, events, generators and graphs."""

import ctypes
import weakref
from contextlib import contextmanager
from functools import partial
from itertools import count

import torch
from torch.utils._python_dispatch import _disable_current_modes

from repertory.learner.recording.tape import SavedState
from tests.card.memory import CUDA

NAME = "Emulated Card"
_SYNC_MODES = {"default": 0, "warn": 1, "error": 2}


class Generator(torch._C.Generator):
    """A broken capture leaves it `is_captured`, and useless until it is given another state."""

    device = CUDA
    is_captured = False

    def clone_state(self):
        clone = Generator()
        clone.set_state(self.get_state())
        return clone

    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())
        self.is_captured = other.is_captured


class Stream:
    """Also an event. Work is done as it is launched, so neither ever has any left."""

    def __init__(self, card, *args, **kwargs):
        self._card, self.cuda_stream = card, id(self)

    def query(self):
        return True

    def synchronize(self):
        self._card.wait("synchronize")

    def record(self, stream=None):
        pass

    wait_stream = wait_event = record


class Graph:
    """Keeps the books as torch 2.11 does: a `capture_end` that fails closes none of them.

    What it makes holds NaN until it is replayed, and again once an earlier graph of its pool has
    been, whose temporaries may lie in the same memory.
    """

    def __init__(self, runtime):
        self._runtime, self._card = runtime, runtime.card
        self._generators = [runtime.card.default_generator]
        self._calls, self._made, self._before = [], {}, SavedState()
        self.is_broken, self._has_values = False, True

    def register_generator_state(self, generator):
        self._generators.append(generator)

    def pool(self):
        return self._pool

    def capture_begin(self, pool=None, capture_error_mode="global"):
        runtime = self._runtime
        if runtime.stream is runtime.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        self._pool = pool or runtime.new_pool()
        if self._pool in runtime.pools and not any(each() for each in runtime.pools[self._pool]):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: the pool has been released")
        runtime.pools.setdefault(self._pool, []).append(weakref.ref(self))
        runtime.open_pools.add(self._pool)
        self.stream, self._card.capture = runtime.stream, self
        for generator in self._generators:
            generator.is_captured = True

    def add(self, call, written, generator):
        if generator and not any(generator is each for each in self._generators):
            if not self._runtime.registers_lazily:
                raise RuntimeError("a generator that is not registered was used during capture")
            self._generators.append(generator)
        for tensor in written:
            if tensor.untyped_storage()._cdata not in self._made:
                self._before.add(tensor)
        if generator:
            self._before.add(generator)
        self._calls.append(call)

    def note_made(self, tensors):
        self._made |= {each.untyped_storage()._cdata: each.untyped_storage() for each in tensors}

    def capture_end(self):
        self._card.capture = None
        with _unwatched():
            self._before.restore()
        self._before = SavedState()
        self._spoil()
        if self.is_broken:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        self._runtime.open_pools.remove(self._pool)
        for generator in self._generators:
            generator.is_captured = False

    def replay(self):
        with _unwatched():
            for call in self._calls:
                call()
        self._card.launches += len(self._calls)
        self._has_values = True
        graphs = [each() for each in self._runtime.pools[self._pool]]
        for later in filter(None, graphs[graphs.index(self) + 1 :]):
            later._spoil()

    def _spoil(self):
        for storage in self._made.values() if self._has_values else ():
            ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
        self._has_values = False


@contextmanager
def _unwatched():
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
        yield


class Runtime:
    """With `registers_lazily`, graphs find their generators themselves, as from torch 2.14."""

    def __init__(self, card, total_bytes):
        self.card, self._total_bytes, card.runtime = card, total_bytes, self
        self.stream = self.default_stream = Stream(card)
        self.pools, self.open_pools, self._pool_numbers = {}, set(), count(1)
        self.registers_lazily = False
        card.default_generator = self._new_generator()

    def new_pool(self):
        return 0, next(self._pool_numbers)

    def replacements(self):
        """Each as an owner, an attribute's name, and what takes its place."""
        card, runtime = self.card, self

        class AnyGenerator(type):
            def __call__(cls, device="cpu"):
                is_cuda = torch.device(device).type == "cuda"
                return runtime._new_generator() if is_cuda else torch._C.Generator(device)

            def __instancecheck__(cls, value):
                return isinstance(value, torch._C.Generator)

        answers = {
            "is_available": True,
            "is_initialized": True,
            "is_bf16_supported": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_name": NAME,
            "default_stream": self.default_stream,
            **dict.fromkeys(["init", "_lazy_init", "empty_cache"]),
        }
        functions = {name: partial(_answer, value) for name, value in answers.items()} | {
            "default_generators": (card.default_generator,),
            "manual_seed_all": card.default_generator.manual_seed,
            "Stream": partial(Stream, card),
            "Event": partial(Stream, card),
            "CUDAGraph": partial(Graph, self),
            "graph_pool_handle": self.new_pool,
            "stream": self._on_stream,
            "current_stream": lambda device=None: self.stream,
            "synchronize": lambda device=None: card.wait("synchronize"),
            "is_current_stream_capturing": lambda: bool(card.capture),
            "get_sync_debug_mode": lambda: card.sync_mode,
            "set_sync_debug_mode": self._set_sync_mode,
            "memory_allocated": self._used_bytes,
            "memory_reserved": self._used_bytes,
            "mem_get_info": self._free_and_total_bytes,
        }
        yield from ((torch.cuda, name, function) for name, function in functions.items())
        yield torch, "Generator", AnyGenerator("Generator", (), {})
        yield torch._C, "_cuda_endAllocateToPool", lambda _, pool: self.open_pools.discard(pool)

    def _new_generator(self):
        generator = Generator()
        self.card.generators[generator._cdata] = generator
        return generator

    def _set_sync_mode(self, mode):
        self.card.sync_mode = _SYNC_MODES.get(mode, mode)

    def _free_and_total_bytes(self, device=None):
        return self._total_bytes - self._used_bytes(), self._total_bytes

    def _used_bytes(self, device=None):
        return sum(storage.nbytes() for storage in self.card.storages)

    @contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before


def _answer(value, *args, **kwargs):
    return value
