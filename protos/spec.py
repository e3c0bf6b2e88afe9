"""An environment's spaces, described without Gymnasium so that any role or file can hold them."""

import math
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

VECTOR = "vector"

Shapes = dict[str, tuple[int, ...]]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Leaf(_Frozen):
    """One array in a possibly nested observation."""

    path: tuple[str | int, ...]
    kind: Literal["real", "binary", "categorical", "image"]
    shape: tuple[PositiveInt, ...]
    # Of each categorical element: how many values it has, and the first.
    sizes: tuple[PositiveInt, ...] = ()
    starts: tuple[int, ...] = ()
    # Of an image: its layout, how it is stored, and the value that means full brightness.
    channels_last: bool = False
    dtype: Literal["uint8", "float32"] = "float32"
    peak: float = 1.0

    @property
    def width(self) -> int:
        """How many columns of the vector it takes."""
        return sum(self.sizes) if self.kind == "categorical" else math.prod(self.shape)

    @property
    def planes(self) -> tuple[int, int, int]:
        """An image's channels, height and width."""
        height, width = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
        return math.prod(self.shape) // (height * width), height, width


class BoxActions(_Frozen):
    kind: Literal["continuous"] = "continuous"
    shape: tuple[PositiveInt, ...]
    dtype: Literal["float16", "float32", "float64"]
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return len(self.low)


class DiscreteActions(_Frozen):
    kind: Literal["discrete"] = "discrete"
    size: PositiveInt
    start: int = 0


class EnvSpec(_Frozen):
    """Inside Repertory an observation is a dict of parts.

    `vector` [D] holds every leaf that is not an image, flattened in the space's order, and
    `image0`, `image1`, ... [C, H, W] hold the images. Stacked frames lie along the first axis,
    oldest first.
    """

    leaves: tuple[Leaf, ...]
    actions: BoxActions | DiscreteActions
    frame_stack: PositiveInt = 1

    @property
    def vector_leaves(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.kind != "image"]

    @property
    def images(self) -> dict[str, Leaf]:
        images = (leaf for leaf in self.leaves if leaf.kind == "image")
        return {f"image{index}": leaf for index, leaf in enumerate(images)}

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        if width := sum(leaf.width for leaf in self.vector_leaves):
            shapes[VECTOR] = (width,)
        shapes |= {name: leaf.planes for name, leaf in self.images.items()}
        return {name: (shape[0] * self.frame_stack, *shape[1:]) for name, shape in shapes.items()}
