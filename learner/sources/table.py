"""A table of transitions on the learner's device."""

import math

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.source import Columns, empty, upload
from repertory.protos.data import Rows
from repertory.protos.rows import Column, Schema


class Table:
    """Transitions by slot. Columns of one dtype lie side by side in one [capacity, width] tensor,
    since a random draw pays for each kernel and for each cache line that it touches."""

    def __init__(self, schema: Schema, capacity: int, device: torch.device) -> None:
        self._device = device
        self._blocks: list[tuple[Tensor, list[Column], list[int]]] = []
        for dtype in dict.fromkeys(column.dtype for column in schema):
            columns = [column for column in schema if column.dtype == dtype]
            widths = [math.prod(column.shape) for column in columns]
            self._blocks.append((empty((capacity, sum(widths)), dtype, device), columns, widths))

    def write(self, slots: slice, rows: Rows) -> None:
        for block, columns, _ in self._blocks:
            flat = [rows[column.name].reshape(slots.stop - slots.start, -1) for column in columns]
            block[slots] = upload(np.concatenate(flat, axis=1), self._device)

    def gather(self, slots: Tensor) -> Columns:
        """[N] → each column [N, ...], as a view of its block's rows."""
        return {
            column.name: values.view(len(slots), *column.shape)
            for block, columns, widths in self._blocks
            for column, values in zip(
                columns, block.index_select(0, slots).split(widths, dim=1), strict=True
            )
        }
