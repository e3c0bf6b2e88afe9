"""A column of byte images whose equal frames are one object, from the actor to the shard.

A transition of four stacked frames shows eight, and brings one that is new.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_intdigest

# Smaller frames are cheaper to copy than to look up.
MIN_FRAME_BYTES = 1024


@dataclass(frozen=True)
class Stacks:
    """It stands for an array [N, C, H, W] of uint8, which `np.asarray` makes of it."""

    frames: np.ndarray  # [N, C] of `bytes`
    sides: tuple[int, ...]

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.frames.shape, *self.sides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.frames)

    def __getitem__(self, rows: slice) -> "Stacks":
        return Stacks(self.frames[rows], self.sides)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.frombuffer(b"".join(self.frames.flat), self.dtype).reshape(self.shape)


def frames_of(images: np.ndarray | Stacks) -> np.ndarray:
    """[N, C, H, W] → [N, C] of `bytes`."""
    if isinstance(images, Stacks):
        return images.frames
    return _objects([frame.tobytes() for image in images for frame in image], images)


class FrameSharer:
    """Knows the frames of this step and of the one before."""

    def __init__(self) -> None:
        self._known: dict[int, bytes] = {}
        self._earlier: dict[int, bytes] = {}

    def begin_step(self) -> None:
        self._known, self._earlier = {}, self._known

    def share(self, part: np.ndarray) -> Any:
        """`Stacks` for large byte images. Any other part of an observation stays as it is."""
        if part.ndim != 4 or part.dtype != np.uint8 or part[0, 0].size < MIN_FRAME_BYTES:
            return part
        known, frames = self._known, []
        for frame in np.ascontiguousarray(part).reshape(-1, part[0, 0].size):
            if (key := xxh3_128_intdigest(frame)) not in known:
                known[key] = self._earlier.get(key) or frame.tobytes()
            frames.append(known[key])
        return Stacks(_objects(frames, part), part.shape[2:])


def _objects(frames: list[bytes], images: np.ndarray) -> np.ndarray:
    return np.array(frames, object).reshape(images.shape[:2])
