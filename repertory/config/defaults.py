"""The defaults that follow from the task and the machine. They never depend on an env's name.

They lie above those of the algorithm, and beneath whatever the user gave.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from repertory.learner.algorithms import find_entry
from repertory.learner.settings import AlgorithmSettings, CriticSettings, SACSettings
from repertory.machine import Machine
from repertory.protos.spec import VECTOR, Goals, Leaf, Task
from repertory.protos.support.errors import InputError
from repertory.protos.support.notices import warn_once

if TYPE_CHECKING:
    from repertory.config.schema import Config

# Settings by their whole names, such as `algo.lr`.
Choices = dict[str, Any]

# A default is dropped if the user gave one of these, whose meaning it would change.
_YIELDS_TO = {
    "algo.atoms": ("algo.loss", "algo.critic"),
    "algo.critic_hidden": ("algo.hidden", "algo.critic"),
    "algo.critic_layer_norm": ("algo.critic",),
    "algo.hidden": ("algo.policy",),
    "algo.layer_norm": ("algo.policy",),
    "algo.shared_encoder": ("algo.policy", "algo.critic"),
    "algo.final_lr": ("algo.lr", "algo.critic_lr", "algo.temperature_lr"),
    "algo.policy_period": ("algo.tau", "algo.target_period", "algo.average_rate"),
    "algo.gamma": ("algo.v_min", "algo.v_max"),
    "algo.temperature": ("algo.learn_temperature", "algo.scale_rewards"),
    "algo.min_temperature": (
        "algo.temperature",
        "algo.target_entropy",
        "algo.learn_temperature",
        "algo.scale_rewards",
    ),
    "algo.sparse_obs": ("algo.normalize_obs",),
    "algo.center_images": ("algo.normalize_obs", "algo.policy", "algo.critic"),
}
# Unless they are given, a warm start takes these from its source, whose networks they shaped.
SHAPING = (
    *("hidden", "layer_norm", "residual", "atoms", "critics", "shared_encoder"),
    *("critic_hidden", "critic_layer_norm", "critic_residual", "sparse_obs", "center_images"),
    *("memory", "memory_size"),
)
MIN_CAMERA_SIDE = 48
FINAL_LR_SHARE = 0.1
# An episode is this many times as long as the discount's horizon, 1 / (1 − γ).
HORIZONS = 5
MIN_GAMMA, MAX_GAMMA = 0.95, 0.995
FEW_AMOUNTS, LONG_EPISODE = 2, 500
HINDSIGHT_GOALS = 4
RECENT_ROWS = 15_000
NARROW_OBS = 32
GPU_BATCH = 1024

_DELAYED_POLICY = {"algo.batch_size": 128, "algo.policy_period": 2}
_CATEGORICAL_CRITIC = {"algo.atoms": 51, "algo.critic_layer_norm": True}
# One step of such a task changes little, so actions are explored and judged over several.
_SMALL_STEPS = {
    "algo.n_step": 8,
    "algo.gamma": 0.99,
    "algo.min_temperature": 0.02,
    "exploration.hold_steps": 16,
}
# With bounded critics or a low temperature, a body often settles for moving on its back.
_SMALL_BODY: Choices = {"algo.atoms": 0, "algo.critic_layer_norm": False, "algo.temperature": 0.2}
# Over a longer horizon, it settles for a slow gait.
_LARGE_BODY: Choices = {"algo.gamma": 0.99}
_BY_ALGORITHM: dict[str, Choices] = {
    "sac": _DELAYED_POLICY | _CATEGORICAL_CRITIC | {"algo.n_step": 2},
    "td3": _DELAYED_POLICY | _CATEGORICAL_CRITIC,
    "ddpg": _DELAYED_POLICY | _CATEGORICAL_CRITIC | {"algo.n_step": 3},
    "dqn": {"algo.layer_norm": True, "algo.double": True, "algo.n_step": 3},
}


def fitted_defaults(config: "Config", task: Task, machine: Machine) -> dict[str, dict[str, Any]]:
    """By section. `config` has its algorithm chosen."""
    given = {f"{name}.{key}" for name, section in config.given().items() for key in section}
    given |= {f"algo.{key}" for key in find_entry(config.algo.name).declared}
    layer: dict[str, dict[str, Any]] = {}
    for choices in _choose(config, task, machine):
        for key, value in choices.items():
            if given.isdisjoint((key, *_YIELDS_TO.get(key, ()))):
                section, _, name = key.partition(".")
                layer.setdefault(section, {})[name] = value
    return layer


def hindsight_goals(config: "Config", goals: Goals) -> int:
    """`replay.hindsight`: as given, or else on wherever it can work."""
    given, obstacle = config.replay.hindsight, goals.obstacle
    if not obstacle and config.algorithm.standardize_rewards:
        obstacle = "it cannot go with algo.standardize_rewards"
    if not obstacle and config.algorithm.has_memory:
        obstacle = "it cannot go with algo.memory, whose stored states are of the real goal"
    if given and obstacle:
        raise InputError(f"replay.hindsight is {given}, but {obstacle}")
    if given is None and goals.exist and obstacle:
        warn_once(f"Hindsight replay is off: {obstacle}")
    return (0 if obstacle else HINDSIGHT_GOALS) if given is None else given


def _choose(config: "Config", task: Task, machine: Machine) -> Iterator[Choices]:
    """Later choices win."""
    algo, on_gpu = config.algorithm, machine.has_gpu and config.learner.device != "cpu"
    if config.run.defaults == "plain":
        yield _for_sequences(config)
        return
    yield {"algo.final_lr": algo.lr * FINAL_LR_SHARE, "algo.sparse_obs": True}
    if task.episode_steps:
        yield {"algo.gamma": min(max(1 - HORIZONS / task.episode_steps, MIN_GAMMA), MAX_GAMMA)}
    yield _BY_ALGORITHM.get(_family(algo), {})
    if isinstance(algo, SACSettings):
        amounts = task.spec.actions.size
        yield {"algo.target_entropy": -amounts / 2}
        if (task.episode_steps or 0) >= LONG_EPISODE:
            yield _SMALL_STEPS if amounts <= FEW_AMOUNTS else _for_gaits(config, task, on_gpu)
    yield _for_images(config, task)
    if config.replay.hindsight:
        yield _for_goals(algo, task)
    if config.replay.demos:  # Without it, values run away on actions that they never show.
        owner = "critic_" if isinstance(algo, CriticSettings) else ""
        yield {f"algo.{owner}layer_norm": True}
    if config.run.defaults == "sample-efficient":
        yield _for_dear_steps(algo)
    if on_gpu:
        yield _for_a_gpu(config, task)
    yield (for_sequences := _for_sequences(config))
    capacity = for_sequences.get("replay.capacity", config.replay.capacity)
    yield _capacity_that_fits(config, task, machine, capacity)


def _family(algo: AlgorithmSettings) -> str:
    return find_entry(algo.name).family or algo.name


def _for_gaits(config: "Config", task: Task, on_gpu: bool) -> Choices:
    """Many amounts over long episodes, where rows are cheap and only the newest show the gait."""
    replay = config.replay
    has_own_draws = replay.prioritized or replay.hindsight or replay.demos
    has_dear_rows = config.run.defaults != "fitted" or task.spec.images
    if has_own_draws or has_dear_rows or config.algorithm.has_memory:
        return {}
    # A row stays among the newest for as many updates, whatever the batch.
    batches = GPU_BATCH // _DELAYED_POLICY["algo.batch_size"] if on_gpu else 1
    is_narrow = task.spec.critic_shapes[VECTOR][0] <= NARROW_OBS
    return {"replay.recent_rows": RECENT_ROWS * batches} | (
        _SMALL_BODY if is_narrow else _LARGE_BODY
    )


def _for_sequences(config: "Config") -> Choices:
    """A row is many steps, so fewer of them do."""
    if not config.algorithm.has_memory:
        return {}
    replay, share = config.replay, config.rows_per_env_step
    given = config.given().get("replay", {})
    warmup_rows = math.ceil(replay.warmup_rows * (1 if "warmup_rows" in given else share))
    return {
        "algo.batch_size": 16,
        "replay.warmup_rows": warmup_rows,
        "replay.capacity": max(math.ceil(replay.capacity * share), warmup_rows),
    }


def _for_goals(algo: AlgorithmSettings, task: Task) -> Choices:
    choices: Choices = {"algo.n_step": 1, "pacing.samples_per_insert": (4, 64)}
    if not task.episode_steps:  # Where each step costs, a long horizon makes a crash pay.
        choices["algo.gamma"] = MIN_GAMMA
    if isinstance(algo, CriticSettings):
        # Values turn on fine differences between a state and a goal.
        choices |= {"algo.hidden": (128, 128, 128), "algo.layer_norm": True}
    if _family(algo) in ("sac", "td3", "ddpg"):
        choices["algo.atoms"] = 0
    return choices


def _for_dear_steps(algo: AlgorithmSettings) -> Choices:
    choices: Choices = {"pacing.samples_per_insert": (256, 512), "replay.warmup_rows": 2000}
    if isinstance(algo, CriticSettings):
        choices |= {"algo.critic_hidden": (256, 256), "algo.critic_layer_norm": True}
    return choices


def _for_a_gpu(config: "Config", task: Task) -> Choices:
    """There an update's time goes to launching its kernels, almost whatever their size."""
    batch_size = 256 if task.spec.images else GPU_BATCH
    choices: Choices = {"algo.batch_size": batch_size, "algo.hidden": (256, 256)}
    if isinstance(config.algo, CriticSettings):
        choices["algo.critic_hidden"] = (512, 512)
    return choices


def _for_images(config: "Config", task: Task) -> Choices:
    if not (images := task.spec.images.values()):
        return {}
    # Convolutions make a row dear to learn from, so fresh rows are the better buy.
    choices: Choices = {"algo.batch_size": 64, "pacing.samples_per_insert": (8, 256)}
    choices["algo.center_images"] = True
    if task.spec.seen.images and isinstance(config.algo, CriticSettings):
        choices["algo.shared_encoder"] = True
    if config.env.pixels or all(map(_is_from_a_camera, images)):
        choices["algo.random_shift"] = max(1, min(min(leaf.planes[1:]) for leaf in images) // 20)
    return choices


def _is_from_a_camera(image: Leaf) -> bool:
    """Boards, grids and windows of time are smaller, or are not bytes in three colours."""
    channels, *sides = image.planes
    is_rgb = (channels, image.dtype, image.peak) == (3, "uint8", 255)
    return is_rgb and min(sides) >= MIN_CAMERA_SIDE


def _capacity_that_fits(config: "Config", task: Task, machine: Machine, capacity: int) -> Choices:
    """The shards take at most a third of the free memory, and the learner's copy as much."""
    replay = config.replay
    if machine.free_bytes is None or replay.addresses:
        return {}
    rows = int(machine.free_bytes / 3 / config.stored_row_bytes(task.spec))
    if rows >= capacity:
        return {}
    # Rounded down to one digit, so that runs on one machine agree.
    return {"replay.capacity": max(rows - rows % 10 ** (len(str(rows)) - 1), replay.warmup_rows)}
