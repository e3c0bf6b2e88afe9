"""Image frames on the learner's device, each held once."""

import math

import numpy as np
import torch
from torch import Tensor

from repertory.learner.sources.source import empty, upload
from repertory.protos.rows import Column
from repertory.protos.support.errors import InputError

# On the host: an entry in a dict, a digest and a count of uses.
_BOOKKEEPING_BYTES = 128


class FramePool:
    """The frames of one part of the observation, found by digest and counted by use.

    `shown` [capacity, K] has the place of each frame that a transition shows, in any of its
    columns. A frame's place is freed with the last transition that shows it.
    """

    def __init__(self, columns: list[Column], rows: int, room: int, device: torch.device) -> None:
        self.columns = columns
        self._frames = empty((room, *columns[0].shape[1:]), columns[0].dtype, device)
        self._shown = np.empty((rows, sum(column.shape[0] for column in columns)), np.int32)
        self._places: dict[int, int] = {}
        self._digests = np.zeros(room, np.int64)
        self._uses = np.zeros(room, np.int64)
        self._freed: list[int] = []

    @staticmethod
    def size_bytes(columns: list[Column], rows: int, room: int) -> int:
        frame_bytes = columns[0].row_bytes // columns[0].shape[0]
        return room * (frame_bytes + _BOOKKEEPING_BYTES) + 4 * rows * sum(
            c.shape[0] for c in columns
        )

    @property
    def room(self) -> int:
        return len(self._frames)

    def __len__(self) -> int:
        return len(self._places)

    def missing(self, digests: np.ndarray) -> list[int]:
        return [digest for digest in np.unique(digests).tolist() if digest not in self._places]

    def release(self, slots: np.ndarray, spared: np.ndarray) -> None:
        """Frees the frames that only these slots [N] show, unless their digest is `spared`."""
        places, uses = np.unique(self._shown[slots], return_counts=True)
        self._uses[places] -= uses
        places = places[(self._uses[places] == 0) & ~np.isin(self._digests[places], spared)]
        self._freed += map(self._places.pop, self._digests[places].tolist())

    def grow(self, room: int) -> None:
        old, more = self._frames, room - self.room
        self._frames = empty((room, *old.shape[1:]), self.columns[0].dtype, old.device)
        self._frames[: len(old)] = old
        self._digests, self._uses = np.pad(self._digests, (0, more)), np.pad(self._uses, (0, more))

    def add(self, frames: dict[int, bytes]) -> None:
        """Takes frames that it lacks and has room for, by digest."""
        shape, dtype = self._frames.shape[1:], self.columns[0].dtype
        if any(len(frame) != math.prod(shape) * dtype.itemsize for frame in frames.values()):
            raise InputError(
                f"the replay buffer holds other images than this run's {self.columns[0]}"
            )
        for digest in frames:
            self._places[digest] = self._freed.pop() if self._freed else len(self._places)
        places = np.array([self._places[digest] for digest in frames], np.int64)
        self._digests[places] = list(frames)
        pixels = np.frombuffer(bytearray().join(frames.values()), dtype).reshape(-1, *shape)
        device = self._frames.device
        self._frames.index_copy_(0, upload(places, device), upload(pixels, device))

    def show(self, slots: slice, digests: np.ndarray) -> np.ndarray:
        """Gives these slots the frames with these digests [N, K]. Returns their places [N, K]."""
        places = np.array([self._places[digest] for digest in digests.ravel().tolist()], np.int64)
        np.add.at(self._uses, places, 1)
        self._shown[slots] = places = places.reshape(digests.shape)
        return places

    def gather(self, places: Tensor) -> Tensor:
        """[N, C] → [N, C, H, W]."""
        return self._frames.index_select(0, places.flatten()).unflatten(0, places.shape)
