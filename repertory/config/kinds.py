"""What the recipe knows of a task, and the kinds of run that it tells apart."""

from typing import Any

from repertory.learner.algorithms import find_entry
from repertory.learner.settings import (
    CriticSettings,
)
from repertory.learner.sizes import MIN_NATURE_SIDE
from repertory.protos.spec import VECTOR, Leaf, Task

# What a formula is given: `s.algo.lr` and every other setting, `s.task` with its `facts`,
# `s.has_task`, `s.machine`, `s.spec`, the algorithm's `s.family` and class `s.Settings`, and
# `s.default`.
Inputs = Any

MIN_CAMERA_SIDE = 48
# The other defaults suit an actor with up to this many copies of the environment.
FEW_COPIES = 128


def facts(task: Task) -> dict[str, Any]:
    """All that formulas know of a task."""
    spec = task.spec
    images = spec.images.values()
    return {
        "actions": spec.actions.size,
        "observed_numbers": spec.critic_shapes.get(VECTOR, (0,))[0],
        "images": len(images),
        "policy_images": len(spec.seen.images),
        "image_side": min((min(leaf.planes[1:]) for leaf in images), default=0),
        "camera": all(map(_is_from_a_camera, images)),
        "goals": not task.goals.obstacle,
        "game": spec.game,
        "copies": task.copies,
        "privileged": list(task.privileged),
        "on_gpu": task.is_on_gpu,
        "numbered": task.is_numbered,
    }


def _is_from_a_camera(image: Leaf) -> bool:
    """Boards, grids and windows of time are smaller, or are not bytes in three colours."""
    channels, *sides = image.planes
    is_rgb = (channels, image.dtype, image.peak) == (3, "uint8", 255)
    return is_rgb and min(sides) >= MIN_CAMERA_SIDE


def has_critic(s: Inputs) -> bool:
    return issubclass(s.Settings, CriticSettings)


def has_own_networks(s: Inputs) -> bool:
    return bool(s.algo.policy or (has_critic(s) and s.algo.critic))


def reads_images_itself(s: Inputs) -> bool:
    """Whether images reach a network of the user's, and not one of our encoders."""
    policy = find_entry(s.algo.name).algorithm.Policy if ":" in s.algo.name else None
    is_theirs = has_own_networks(s) or (policy and not policy.__module__.startswith("repertory."))
    return bool(is_theirs and not (s.algo.has_memory or (has_critic(s) and s.algo.shared_encoder)))


def has_logged_data(s: Inputs) -> bool:
    return bool(s.replay.demos or s.offline.datasets)


def on_gpu(s: Inputs) -> bool:
    return bool(s.machine.has_gpu and s.learner.device != "cpu")


def is_widened(s: Inputs) -> bool:
    """A GPU has time for wider networks. With few transitions, a CPU's defaults are as wide."""
    return on_gpu(s) and not is_sample_efficient(s)


def crowding(s: Inputs) -> float:
    """How many times an actor has more than few copies. The more there are, the less of each
    one's episode a number of env steps covers."""
    return max(1, (s.task.copies or s.actors.envs) / FEW_COPIES)


def for_its_copies(s: Inputs, usual: int) -> int | None:
    return round(usual * crowding(s)) if crowding(s) > 1 else None


def is_sample_efficient(s: Inputs) -> bool:
    return bool(s.run.defaults == "sample-efficient")


def is_thrifty_sac(s: Inputs) -> bool:
    """SAC that is to learn all that it can from few vectors."""
    return s.family == "sac" and is_sample_efficient(s) and not s.task.images


def is_built_in(s: Inputs) -> bool:
    """A user's algorithm may read `gamma`, or place values in the environment's units."""
    return ":" not in s.algo.name


def is_actor_critic(s: Inputs) -> bool:
    return s.family in ("sac", "td3", "ddpg", "d3pg", "d4pg")


def learns_q_in_turns(s: Inputs) -> bool:
    return bool(s.task.game == "turns" and s.family == "dqn")


def plays_on_a_board(s: Inputs) -> bool:
    return bool(s.task.game and 0 < s.task.image_side < MIN_NATURE_SIDE)


def sees_pictures(s: Inputs) -> bool:
    """Images whose convolutions are most of an update's cost."""
    return bool(s.task.images and not plays_on_a_board(s))


def plays_from_images(s: Inputs) -> bool:
    """Fresh transitions are then a better buy than old ones."""
    return bool(s.family == "dqn" and sees_pictures(s) and not is_sample_efficient(s))


def plays_from_a_screen(s: Inputs) -> bool:
    """Unlike a board, it changes little in a step, and rewards come long after their cause."""
    return plays_from_images(s) and s.task.image_side >= MIN_NATURE_SIDE


def hindsight_obstacle(s: Inputs) -> str | None:
    if s.algo.standardize_rewards:
        return "it cannot go with algo.standardize_rewards"
    if s.algo.has_memory:
        return "it cannot go with algo.memory, whose stored states are of the real goal"
    return None
