"""Moves samples to the learner's device as batches, and their priorities back."""

from collections import deque
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from protos.data import Rows, Sample, count_bytes, count_rows

SAMPLE_ROWS = 4096
SAMPLE_BYTES = 8 * 2**20


class Replay(Protocol):
    def poll(self) -> Sample | None: ...

    def update_priorities(self, keys: np.ndarray, priorities: np.ndarray) -> None: ...


class DivergedError(FloatingPointError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"training diverged: {what} is not finite. Try a lower algo.lr, or algo.max_grad_norm"
        )


def batches_per_sample(batch: Rows) -> int:
    """Enough to spread the cost of a call, and few enough to keep priorities fresh."""
    return max(1, min(SAMPLE_ROWS // count_rows(batch), SAMPLE_BYTES // count_bytes(batch), 32))


def importance_weights(probabilities: np.ndarray, beta: float) -> np.ndarray:
    """[..., B] → [..., B], with 1 for the least likely row of each batch."""
    return ((probabilities.min(-1, keepdims=True) / probabilities) ** beta).astype(np.float32)


class Feed:
    """`inputs` always holds the current batch, at the same addresses, as graphs need."""

    def __init__(
        self, replay: Replay, blank: Rows, prioritized: bool, device: torch.device
    ) -> None:
        self._replay = replay
        self._batch_size = count_rows(blank)
        self._prioritized = prioritized
        self._device = device
        self.inputs = {name: torch.tensor(column, device=device) for name, column in blank.items()}
        self.inputs["weight"] = torch.ones(self._batch_size, device=device)
        self._targets: list[Tensor] = []
        self._batches: deque[tuple[Tensor, ...]] = deque()
        self._keys = np.empty((0, 3), np.int64)
        self._priorities = torch.empty(0, self._batch_size)
        self._returning: deque[tuple[np.ndarray, Tensor, torch.cuda.Event | None]] = deque()

    def __bool__(self) -> bool:
        return bool(self._batches)

    def refill(self, beta: float) -> dict[str, Tensor] | None:
        """Takes the next sample, if there is one. Returns its columns, each [N, ...]."""
        self._send_priorities()
        sample = self._replay.poll()
        if sample is None or len(sample.keys) < self._batch_size:
            return None
        columns = {name: self._deal(column) for name, column in sample.rows.items()}
        if self._prioritized:
            columns["weight"] = importance_weights(self._deal(sample.probabilities), beta)
            self._keys = self._deal(sample.keys).reshape(-1, 3)
            self._priorities = torch.empty(columns["weight"].shape, device=self._device)
        tensors = {name: self._upload(column) for name, column in columns.items()}
        self._targets = [self.inputs[name] for name in tensors]
        self._batches.extend(zip(*(tensor.unbind() for tensor in tensors.values()), strict=True))
        return {name: tensor.flatten(0, 1) for name, tensor in tensors.items()}

    def advance(self) -> None:
        torch._foreach_copy_(self._targets, self._batches.popleft())

    def report(self, priorities: Tensor) -> None:
        """Takes the current batch's priorities [B]."""
        if not self._prioritized:
            return
        self._priorities[-1 - len(self._batches)] = priorities
        if not self._batches:
            host, copied = self._priorities.to("cpu", non_blocking=True), None
            if self._device.type == "cuda":
                copied = torch.cuda.Event()
                copied.record()
            self._returning.append((self._keys, host, copied))

    def _deal(self, column: np.ndarray) -> np.ndarray:
        """[N, ...] → [K, B, ...], dealt like cards, so that every batch has every shard's rows."""
        batches = len(column) // self._batch_size
        hands = column[: batches * self._batch_size].reshape(-1, batches, *column.shape[1:])
        return np.array(hands.swapaxes(0, 1), order="C")

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._device.type == "cuda":
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor

    def _send_priorities(self) -> None:
        while self._returning:
            keys, host, copied = self._returning[0]
            if copied is not None and not copied.query():
                return
            self._returning.popleft()
            priorities = host.numpy().ravel()
            if not np.isfinite(priorities).all():
                raise DivergedError("the critic's loss")
            self._replay.update_priorities(keys, priorities)
