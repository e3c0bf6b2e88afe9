"""Turns LLVM IR into PTX, and loads and launches that through CUDA's driver."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_uint, c_void_p
from functools import cache

import llvmlite.binding as llvm
import torch

# The driver compiles PTX for the card that is there, so this is the oldest that torch supports.
_TRIPLE, _ARCHITECTURE = "nvptx64-nvidia-cuda", "sm_50"


class Launch:
    """One kernel with its arguments. A call queues it on torch's stream, or adds it to the graph
    that is being captured there."""

    def __init__(self, source: str, blocks: int, threads: int, addresses: Sequence[int]) -> None:
        self._function = _load(source, torch.cuda.current_device())
        # The grid, the block, and the bytes of shared memory.
        self._sizes = [c_uint(size) for size in (blocks, 1, 1, threads, 1, 1, 0)]
        self._values = [c_void_p(address) for address in addresses]
        self._arguments = (c_void_p * len(addresses))(*map(ctypes.addressof, self._values))

    def __call__(self) -> None:
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        _call("cuLaunchKernel", self._function, *self._sizes, stream, self._arguments, None)


def to_ptx(source: str) -> str:
    """The target's own passes put variables in registers."""
    machine, module = _machine(), llvm.parse_assembly(source)
    module.triple, module.data_layout = _TRIPLE, str(machine.target_data)
    module.verify()
    return machine.emit_assembly(module)


@cache
def _load(source: str, device: int) -> c_void_p:
    """Into the context that torch has made current, for the life of the process."""
    module, function = c_void_p(), c_void_p()
    _call("cuModuleLoadData", byref(module), to_ptx(source).encode())
    _call("cuModuleGetFunction", byref(function), module, b"kernel")
    return function


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        cause = c_char_p()
        _library().cuGetErrorString(status, byref(cause))
        raise RuntimeError(f"{name}: {cause.value.decode() if cause.value else status}")


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(_ARCHITECTURE, opt=2)
