"""Identifies a tape by what its compiled code depends on, which is not its memory or its values."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from learner.recording.operations import Operation, address


class Signature(NamedTuple):
    """Tapes with one digest can share code. `storages` has the address of each storage that the
    tape uses, in the order of first use, which is the same for all of them."""

    digest: bytes
    storages: list[int]


def signature(operations: Sequence[Operation], results: Sequence[Tensor]) -> Signature:
    numbers: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, Tensor):
            storage = numbers.setdefault(address(value), len(numbers))
            layout = value.storage_offset(), tuple(value.shape), value.stride()
            return storage, value.untyped_storage().nbytes(), value.dtype, value.is_cpu, layout
        if isinstance(value, dict):
            return {name: describe(item) for name, item in value.items()}
        if isinstance(value, tuple | list):
            return [describe(item) for item in value]
        # Only torch's own steps take these objects, and each tape makes those steps anew.
        return type(value) if isinstance(value, torch.Generator | torch.ScriptObject) else value

    # The number of threads decides which products are left to BLAS.
    # The text tells 1 from 1.0, and 0.0 from -0.0, which equality would not.
    text = repr(describe([torch.get_num_threads(), operations, results]))
    return Signature(hashlib.sha256(text.encode()).digest(), list(numbers))
