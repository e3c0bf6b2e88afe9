"""A resident replay buffer full of made-up transitions, for a learner that runs with no shard."""

import numpy as np
import torch

from repertory.learner.sources.device_copy import CopyPlan, DeviceCopy
from repertory.learner.sources.resident import ResidentReplay
from repertory.protos.actions import BoxActions, DiscreteActions, NestedActions
from repertory.protos.data import Recency, ReplayCopy, Rows, Tail
from repertory.protos.rows import Schema
from repertory.protos.spec import EnvSpec, Leaf


def _robot(observations: int, actions: int) -> EnvSpec:
    box = BoxActions(shape=(actions,), dtype="float32", low=(-1,) * actions, high=(1,) * actions)
    return EnvSpec(leaves=(Leaf(path=(), kind="real", shape=(observations,)),), actions=box)


HALF_CHEETAH, HUMANOID = _robot(17, 6), _robot(348, 17)
ATARI = EnvSpec(
    leaves=(Leaf(path=(), kind="image", shape=(84, 84), dtype="uint8", peak=255),),
    actions=DiscreteActions(size=6),
    frame_stack=4,
)


def with_actions(robot: EnvSpec, kind: str) -> EnvSpec:
    """For a discrete algorithm, it has an option for each of its joints. For a mixed one, both."""
    choice = DiscreteActions(size=robot.actions.size)
    mixed = NestedActions(container="tuple", children=((0, choice), (1, robot.actions)))
    actions = {"continuous": robot.actions, "discrete": choice, "mixed": mixed}
    return robot.model_copy(update={"actions": actions[kind]})


def random_actions(spec: EnvSpec, count: int, rng: np.random.Generator) -> np.ndarray:
    actions = spec.actions
    choices = rng.integers(actions.choices or 1, size=(count, len(actions.choices)))
    amounts = 2 * rng.random((count, actions.amounts), np.float32) - 1
    if actions.amounts:
        return np.concatenate([amounts, choices], axis=1, dtype=np.float32)
    return choices[:, 0] if isinstance(actions, DiscreteActions) else choices


def made_up_tail(spec: EnvSpec, count: int) -> Tail:
    """Random numbers, and frames that move through the stacks as those of one episode do."""
    rng, schema = np.random.default_rng(0), Schema.for_env(spec)
    rows: Rows = {}
    frames: dict[int, bytes] = {}
    for column in schema:
        shape = count, *column.shape
        if column.is_image:
            step = column.shape[0] // spec.frame_stack
            times = np.arange(count)[:, None] + (column.role == "next_obs")
            part_digests = list(spec.images).index(column.part) << 32
            rows[column.name] = part_digests + step * times + np.arange(column.shape[0])
            for digest in set(np.unique(rows[column.name]).tolist()) - frames.keys():
                pixels = rng.integers(256, size=column.shape[1:], dtype=np.uint8)
                frames[digest] = pixels.astype(column.dtype).tobytes()
        elif column.role == "action":
            rows[column.name] = random_actions(spec, count, rng)
        else:
            rows[column.name] = 2 * rng.random(shape, np.float32) - 1
    rows["discount"][:] = 0.99
    return Tail(0, 0, rows, frames, np.empty(0))


class OneTail:
    """Stands for a shard that holds these transitions, and never gets more."""

    is_warm, is_behind, is_sending = True, False, False

    def __init__(self, tail: Tail) -> None:
        self._tails = [tail]

    def poll(self, copy: ReplayCopy) -> None:
        if self._tails:
            copy.append(0, self._tails.pop())

    def can_send(self, shard: int) -> bool:
        return False

    def send(self, shard: int, numbers: np.ndarray, priorities: np.ndarray, highest: float) -> None:
        """There is no shard to take them."""


def resident_replay(
    spec: EnvSpec,
    batch_size: int,
    rows: int,
    alpha: float = 0.0,
    device: str = "cpu",
    recency: Recency | None = None,
) -> ResidentReplay:
    plan = CopyPlan(Schema.for_env(spec), [rows], alpha, spec.frame_stack, recency=recency)
    copy = DeviceCopy(plan, torch.device(device))
    return ResidentReplay(OneTail(made_up_tail(spec, rows)), copy, batch_size)
