"""The interface of a batch source."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from repertory.protos.data import Arrays

# A batch of transitions as tensors: the columns of their `Schema` by name, each [N, ...].
Columns = dict[str, Tensor]


class Draw(NamedTuple):
    rows: Columns
    # [B] in proportion to each transition's sampling probability. None where all have the same.
    chances: Tensor | None


class Survey(NamedTuple):
    """A sample of what is about to be drawn, for the running statistics."""

    rows: Columns
    stands_for: int  # how many drawn transitions
    largest_rewards: np.ndarray  # their sizes over all transitions so far, the largest first
    # The `ObservationPeaks` of new transitions, where `rows` does not hold all that will be drawn.
    peaks: Arrays | None = None


class BatchSource(ABC):
    """Gives the learner batches on its device, and takes their priorities back.

        updates = source.ready(wanted)
        if survey := source.take_survey(generator):
            ...
        for _ in range(updates):
            rows, chances = source.draw(generator)
            source.report(priorities)

    `draw` and `report` are recorded with the update. So they change only tensors, in place,
    never read a tensor's value in Python, and give blank transitions before any have come.
    """

    device: torch.device
    # Rises when `draw` moves to other memory, so that updates must be recorded again.
    layout = 0

    @abstractmethod
    def ready(self, wanted: int) -> int:
        """Takes in what has arrived. Returns how many batches the caller must now draw."""

    @abstractmethod
    def take_survey(self, generator: torch.Generator) -> Survey | None:
        """There is one with the first batch, and then at most a few hundred apart."""

    @abstractmethod
    def draw(self, generator: torch.Generator) -> Draw: ...

    @abstractmethod
    def report(self, priorities: Tensor) -> None:
        """Takes the priorities [B] of the batch last drawn."""

    @abstractmethod
    def poll(self) -> None:
        """Keeps up with the shards while no batch is wanted. It does not wait."""

    @abstractmethod
    def return_priorities(self) -> bool:
        """Sends the shards those that they lack. Returns whether none is left to send."""

    @property
    def is_behind(self) -> bool:
        """Whether `poll` would bring transitions from the shards that cannot be drawn yet."""
        return False


def importance_weights(chances: Tensor, beta: Tensor) -> Tensor:
    """[B] → [B], with 1 for the least likely transition."""
    chances = chances.clamp(min=torch.finfo(chances.dtype).tiny)
    return (chances.amin() / chances) ** beta


def empty(shape: tuple[int, ...], dtype: np.dtype, device: torch.device) -> Tensor:
    """Room for transitions, of which the first is blank. A CPU gives it pages only as they fill."""
    if device.type == "cpu":
        # NumPy asks for huge pages, which spare a random draw most of its page-table walks.
        tensor = torch.from_numpy(np.empty(shape, dtype))
    else:
        tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), device=device)
    tensor[:1].zero_()
    return tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """On a GPU the copy queues behind the work already launched, and the host goes on."""
    tensor = torch.from_numpy(np.require(array, requirements=("C", "W")))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
