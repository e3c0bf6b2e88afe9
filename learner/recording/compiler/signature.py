"""Identifies tapes and kernels by what their code depends on, which is not their memory.

Each is described as text, which tells 1 from 1.0 and 0.0 from -0.0, as equality would not.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repertory.learner.recording.compiler.expressions import Statement
from repertory.learner.recording.compiler.fusion import Kernel
from repertory.learner.recording.compiler.views import View
from repertory.learner.recording.operations import Operation, address


def tape_signature(
    operations: Sequence[Operation], results: Sequence[Tensor]
) -> tuple[bytes, list[int]]:
    """A digest, and the address of each storage that the tape uses. Tapes with one digest can
    share code, with each storage in the place of the same number."""
    numbers: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            storage = numbers.setdefault(address(value), len(numbers))
            layout = value.storage_offset(), tuple(value.shape), value.stride(), value.is_neg()
            return storage, value.untyped_storage().nbytes(), value.dtype, value.is_cpu, layout
        if isinstance(value, dict):
            return {name: describe(item) for name, item in value.items()}
        if isinstance(value, tuple | list):
            return [describe(item) for item in value]
        # Only torch's own steps take these objects, and each tape makes those steps anew.
        return type(value) if isinstance(value, torch.Generator | torch.ScriptObject) else value

    # The number of threads decides which products are left to BLAS.
    return _digest(describe([torch.get_num_threads(), operations, results])), list(numbers)


def kernel_signature(kernel: Kernel) -> tuple[bytes, list[View]]:
    """A digest, and the start of each view that the kernel uses. Kernels with one digest can
    share code, with each start in the place of the same number."""
    numbers: dict[View, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, View):
            start = numbers.setdefault(value.start, len(numbers))
            reach = value.buffer.is_small if value.buffer else value.offset
            return start, reach, value.dtype, value.shape, value.strides, describe(value.lookup)
        return [describe(item) for item in value] if isinstance(value, tuple) else value

    def describe_statement(statement: Statement) -> Any:
        places = {node: place for place, node in enumerate(statement.nodes)}
        nodes = [
            (node.op, node.dtype, [places[arg] for arg in node.args], describe(node.detail))
            for node in statement.nodes
        ]
        target = describe(statement.target), statement.target in kernel.stored
        prologue = [*map(describe_statement, statement.prologue)]
        return nodes, target, statement.combine, sorted(statement.reduced), prologue

    return _digest([*map(describe_statement, kernel.statements)]), list(numbers)


def _digest(description: Any) -> bytes:
    return hashlib.sha256(repr(description).encode()).digest()
