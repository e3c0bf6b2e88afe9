"""The CPU's counterpart of a CUDA graph.

A tape records the operations that a function runs, those of its backward passes and optimiser
steps included. Replaying it leaves out the Python of the modules, autograd, views and allocation,
and runs compiled kernels in place of most operations.
"""

import math
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from repertory.learner.recording.compiler.targets import Target, host_targets
from repertory.learner.recording.draws import DrawQueue
from repertory.learner.recording.operations import Operation, address, addresses, tensors
from repertory.learner.recording.torch_calls import Call, in_sequence, torch_steps
from repertory.protos.support.errors import InputError

T = TypeVar("T")

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostSyncError(RuntimeError):
    """The function made Python wait for a tensor's value, so it cannot be replayed."""


class TapeFullError(MemoryError):
    """The function's intermediate results take more memory than the tape may keep."""


class Tape(TorchDispatchMode):
    """Collects `operations` while it is entered. It keeps all that they make, up to a limit."""

    def __init__(self, max_bytes: float = math.inf) -> None:
        super().__init__()
        self._bytes_left = max_bytes
        self.operations: list[Operation] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Importing torch's own compiler takes seconds.

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if op.is_view:
            return op(*args, **(kwargs or {}))
        if _reads_values(op, args):
            raise HostSyncError(f"{op} depends on the values in a tensor")
        inputs = _aliases(args), {name: _aliases(value) for name, value in (kwargs or {}).items()}
        result = op(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple | list) else [result]
        self.operations.append(Operation(op, *inputs, list(_aliases(outputs))))
        known = addresses(inputs)
        made = (t.untyped_storage() for t in tensors(outputs) if address(t) not in known)
        self._bytes_left -= sum(storage.nbytes() for storage in made)
        if self._bytes_left < 0:
            raise TapeFullError
        return result


class Replay(Generic[T]):
    """Repeats a recorded function on the same memory. The tensors of its result are the same
    objects each time, with new values."""

    def __init__(self, steps: list[Call], result: T, draws: DrawQueue | None = None) -> None:
        self.steps = steps
        self.result = result
        self.draws = draws

    def __call__(self) -> T:
        if self.draws:
            self.draws.pop()
        for step in self.steps:
            step()
        return self.result


def record(
    function: Callable[[], T], target: Target | None, max_bytes: float = math.inf
) -> Replay[T]:
    """Runs the function once. With no target, torch repeats every operation, to the bit."""
    with Tape(max_bytes) as tape:
        result = function()
    if target is None:
        return Replay([in_sequence(torch_steps(tape.operations))], result)
    from repertory.learner.recording.compiler.program import compile_steps

    draws = DrawQueue(tape.operations) if DrawQueue.suits(tape.operations) else None
    operations = draws.operations if draws else tape.operations
    return Replay(compile_steps(operations, tensors(result), target), result, draws)


def find_target() -> tuple[Target | None, str]:
    """What this process can compile for, if anything, and a phrase that tells the user."""
    wanted = os.environ.get("REPERTORY_KERNELS", "").strip().lower()
    if wanted == "torch":
        return None, "torch's kernels, as REPERTORY_KERNELS asks"
    try:
        import llvmlite.binding as llvm

        llvm.check_jit_execution()
        targets = host_targets()
    except (ImportError, OSError, RuntimeError) as error:
        return None, f"torch's kernels, which are slower: LLVM is not usable here ({error})"
    for target in targets:
        if wanted in ("", target.name.lower()):
            return target, f"kernels compiled for {target.name}"
    choices = ", ".join(target.name for target in targets)
    raise InputError(f"REPERTORY_KERNELS is {wanted!r}. On this CPU it can be {choices} or torch")


def _reads_values(op: OpOverload, args: tuple[Any, ...]) -> bool:
    if op is torch.ops.aten.index.Tensor:  # Only a mask decides the result's shape.
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors(args[1]))
    return not _READS_VALUES.isdisjoint(op.tags)


def _aliases(value: Any) -> Any:
    """A later operation may change a tensor's own shape in place."""
    if isinstance(value, tuple | list):
        return type(value)(map(_aliases, value))
    return value.detach() if isinstance(value, Tensor) else value
