"""An environment's spaces, described without Gymnasium so that any role or file can hold them."""

import math
from collections.abc import Collection
from typing import Literal, NamedTuple

from pydantic import PositiveInt

from repertory.protos.actions import Actions, Frozen, Path, subscripts

VECTOR, MASK = "vector", "mask"
# Unit normal noise [N, A] on continuous actions, which an actor may give a policy to use.
NOISE = "noise"
# The state [N, S] that a policy with memory is handed.
STATE = "state"
# The code [N, 1] of the task that a transition is from, or 0. No network sees it.
TASK = "task"
# This many tasks get their own figures and reward scale, and any further ones share one more.
MAX_TASKS = 64
# Starts the names of the parts that only critics see.
CRITIC = "critic_"
# The keys of a goal environment's observation.
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"

AttributeKind = Literal["number", "text", "list", "other"]
GameKind = Literal["turns", "simultaneous"]
Shapes = dict[str, tuple[int, ...]]


class Leaf(Frozen):
    """One array in a possibly nested observation."""

    path: Path
    kind: Literal["real", "binary", "categorical", "image"]
    shape: tuple[PositiveInt, ...]
    is_critic_only: bool = False
    # A Box's bounds in words, to compare spaces by. Empty where they are unknown.
    bounds: str = ""
    # Of each categorical element: how many values it has, and the first.
    sizes: tuple[PositiveInt, ...] = ()
    starts: tuple[int, ...] = ()
    # Of an image: its layout, how it is stored, and its space's upper bound.
    channels_last: bool = False
    dtype: Literal["uint8", "float32"] = "float32"
    peak: float = 1.0
    # Whether convolutions are padded to reach every pixel, and the scale follows the values seen.
    is_fitted: bool = False

    @property
    def name(self) -> str:
        return subscripts("obs", self.path)

    @property
    def width(self) -> int:
        """How many columns of the vector it takes."""
        return sum(self.sizes) if self.kind == "categorical" else math.prod(self.shape)

    @property
    def planes(self) -> tuple[int, int, int]:
        """An image's channels, height and width."""
        height, width = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
        return math.prod(self.shape) // (height * width), height, width


class MaskSource(Frozen):
    """Where an environment says which actions are legal."""

    place: Literal["obs", "info", "method"]
    path: Path = ()

    @property
    def name(self) -> str:
        return "env.action_masks()" if self.place == "method" else subscripts(self.place, self.path)


class Layout(NamedTuple):
    """How leaves become parts.

    `vector` [D] holds every leaf that is not an image, flattened in the space's order, and
    `image0`, `image1`, ... [C, H, W] hold the images. Stacked frames lie along the first axis,
    oldest first. Each name starts with `prefix`.
    """

    leaves: tuple[Leaf, ...]
    frame_stack: int
    prefix: str = ""

    @property
    def vector(self) -> str:
        return self.prefix + VECTOR

    @property
    def vector_leaves(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.kind != "image"]

    @property
    def images(self) -> dict[str, Leaf]:
        images = (leaf for leaf in self.leaves if leaf.kind == "image")
        return {f"{self.prefix}image{index}": leaf for index, leaf in enumerate(images)}

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {}
        if width := sum(leaf.width for leaf in self.vector_leaves):
            shapes[self.vector] = (width,)
        shapes |= {name: leaf.planes for name, leaf in self.images.items()}
        return {name: (shape[0] * self.frame_stack, *shape[1:]) for name, shape in shapes.items()}


class EnvSpec(Frozen):
    """An environment's observation and action spaces. Inside Repertory an observation is a dict of
    parts: those of the `seen` layout, those of the `critic_only` one, and with an action mask,
    `mask` [S]."""

    leaves: tuple[Leaf, ...]
    actions: Actions
    frame_stack: PositiveInt = 1
    mask: MaskSource | None = None
    # With many agents, the spaces are those of each.
    is_multi_agent: bool = False
    # Where they are rivals, and the policy learns in one seat at a time.
    game: GameKind | None = None
    # Whether transitions have the part `task`.
    has_tasks: bool = False

    @property
    def seen(self) -> Layout:
        """What the policy sees."""
        leaves = tuple(leaf for leaf in self.leaves if not leaf.is_critic_only)
        return Layout(leaves, self.frame_stack)

    @property
    def critic_only(self) -> Layout:
        leaves = tuple(leaf for leaf in self.leaves if leaf.is_critic_only)
        return Layout(leaves, self.frame_stack, CRITIC)

    @property
    def images(self) -> dict[str, Leaf]:
        return self.seen.images | self.critic_only.images

    @property
    def shapes(self) -> Shapes:
        """Of the policy's input."""
        return self.seen.shapes

    @property
    def critic_shapes(self) -> Shapes:
        """Of a critic's input, whose `vector` is both vectors end to end."""
        shapes = self.seen.shapes | self.critic_only.shapes
        width = sum(shapes.pop(name, (0,))[0] for name in (VECTOR, CRITIC + VECTOR))
        return {VECTOR: (width,), **shapes} if width else shapes

    @property
    def pads_images(self) -> bool:
        return any(leaf.is_fitted for leaf in self.leaves)

    def place_of(self, leaf: Leaf) -> tuple[str, slice]:
        """The part that holds a leaf, and its columns or channels in one frame of that part."""
        layout = self.critic_only if leaf.is_critic_only else self.seen
        if leaf.kind == "image":
            return next(name for name, each in layout.images.items() if each == leaf), slice(None)
        before = layout.vector_leaves[: layout.vector_leaves.index(leaf)]
        start = sum(each.width for each in before)
        return layout.vector, slice(start, start + leaf.width)

    def read_like(self, stored: "EnvSpec") -> "EnvSpec":
        """With each image that stored networks read without fitting, read as they do."""
        theirs = {(leaf.path, leaf.shape): leaf for leaf in stored.images.values()}
        leaves = list(self.leaves)
        for place, leaf in enumerate(leaves):
            if (like := theirs.get((leaf.path, leaf.shape))) and not like.is_fitted:
                reading = {"channels_last": like.channels_last, "is_fitted": False}
                leaves[place] = leaf.model_copy(update=reading)
        return self.model_copy(update={"leaves": tuple(leaves)})

    def hiding(self, critic_only: Collection[str], ignored: Collection[str] = ()) -> "EnvSpec":
        """With these top-level keys of the observation kept from the policy, or from everything."""
        leaves = []
        for leaf in self.leaves:
            if (key := leaf.path[0] if leaf.path else None) in critic_only:
                leaves.append(leaf.model_copy(update={"is_critic_only": True}))
            elif key not in ignored or leaf.is_critic_only:
                leaves.append(leaf)
        return self.model_copy(update={"leaves": tuple(leaves)})

    def for_policy(self) -> "EnvSpec":
        """Without the leaves that only critics see."""
        return self.model_copy(update={"leaves": self.seen.leaves})


class Goals(NamedTuple):
    """Whether a task has goals, and why they cannot be relabelled, if they cannot."""

    exist: bool
    obstacle: str = ""


class Task(NamedTuple):
    """What one look at an environment tells."""

    spec: EnvSpec
    # The most decisions in an episode, if the environment declares a limit.
    episode_steps: int | None = None
    goals: Goals = Goals(False, "the environment has no goals")
    # Of a batched simulator: its copies, unless we choose their number; the keys of its observation
    # that are meant for a critic; and whether it gives tensors on a GPU.
    copies: PositiveInt | None = None
    privileged: tuple[str, ...] = ()
    is_on_gpu: bool = False
    # Whether its factory may choose a task by the number of the actor or of the copy.
    is_numbered: bool = False
    # Those that can be set, where that is known.
    attributes: dict[str, AttributeKind] | None = None
