"""The defaults that follow from other settings, the task and the machine: a formula for each.

A formula reads values, never whether they were given, so giving a default's own value changes
nothing. None leaves the algorithm's default. No formula knows an environment's name.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from repertory.actors.settings import ATARI_ID, REMOTE
from repertory.config.kinds import (
    Inputs,
    crowding,
    has_critic,
    has_logged_data,
    has_own_networks,
    hindsight_obstacle,
    is_actor_critic,
    is_built_in,
    is_sample_efficient,
    is_widened,
    on_gpu,
    plays_from_a_screen,
    plays_from_images,
    plays_on_a_board,
    reads_images_itself,
    sees_pictures,
    tunes_its_temperature,
)
from repertory.config.plan import transition_bytes
from repertory.config.sections import DEFAULT_ENV_STEPS
from repertory.learner.settings import (
    CloningSettings,
    DQNSettings,
    EntropySettings,
    SACSettings,
)
from repertory.protos.rows import stride_of

FINAL_LR_SHARE = 0.1
MAX_WARMUP_SHARE, MIN_WARMUP_ROWS = 0.2, 32
HINDSIGHT_GOALS = 4
RECENT_ROWS, RECENT_ROWS_IN_GAMES = 15_000, 100_000
BATCH = 128
MAX_FITTED_ROWS = 10_000_000
# Actors for each shard: free ones can each send an eighth of what it takes, and paced ones little.
FREE_ACTORS_EACH, PACED_ACTORS_EACH = 8, 128
# Together they pass more than one learner can read.
MAX_FITTED_SHARDS = 4
FINAL_EPSILON, FINAL_EPSILON_IN_GAMES, FINAL_EPSILON_AGAINST_RIVALS = 0.05, 0.01, 0.2


class Formula(NamedTuple):
    compute: Callable[[Inputs], Any]
    # Whether it is a choice for the task, which `run.defaults: plain` and a resume leave out.
    is_tuning: bool
    # Whether null asks for it, where otherwise null is a value like any other.
    fills_null: bool = False


FORMULAS: dict[str, Formula] = {}


def always(*keys: str, fills_null: bool = False) -> Callable[[Callable[[Inputs], Any]], None]:
    return lambda compute: FORMULAS.update(dict.fromkeys(keys, Formula(compute, False, fills_null)))


def tuned(key: str) -> Callable[[Callable[[Inputs], Any]], None]:
    return lambda compute: FORMULAS.update({key: Formula(compute, True)})


# Environments.


@always("env.atari")
def _(s: Inputs) -> Any:
    if not re.fullmatch(ATARI_ID, s.env.id) or s.env.wrappers or s.env.pixels:
        return None
    is_own_way = s.env.action_repeat > 1 or s.env.kwargs.keys() & {"obs_type", "continuous"}
    return None if is_own_way or not isinstance(s.env.kwargs.get("frameskip", 1), int) else True


@always("env.frame_stack")
def _(s: Inputs) -> Any:
    return 3 if s.env.pixels else 4 if s.env.atari else None


@always("eval.envs")
def _(s: Inputs) -> Any:
    """A batch of games would play on until its longest had ended."""
    return 1 if s.env.one_per_process or s.env.atari else None


@tuned("eval.episodes")
def _(s: Inputs) -> Any:
    """One of Atari takes thousands of steps. One against a rival only tells who won."""
    return 4 if s.env.atari else 100 if s.task.game else None


def _can_use_privileged(s: Inputs) -> bool:
    return has_critic(s) and not s.algo.has_memory


@always("env.critic_only")
def _(s: Inputs) -> Any:
    if not (s.task.privileged and _can_use_privileged(s)):
        return None
    return [key for key in s.task.privileged if key not in s.env.ignore] or None


@always("env.ignore")
def _(s: Inputs) -> Any:
    """A policy that had seen privileged observations could not be deployed."""
    return s.task.privileged if s.task.privileged and not _can_use_privileged(s) else None


# Workers.


@always("actors.count")
def _(s: Inputs) -> Any:
    is_fixed = s.run.inline or not s.pacing.samples_per_insert
    if s.has_task and s.task.on_gpu:  # One fills the card.
        return 1
    # Another number of actors might be another mix of tasks.
    if is_fixed or (s.has_task and s.task.numbered):
        is_batch = s.env.named_copies or (s.has_task and s.task.copies and not s.task.numbered)
        return 1 if is_batch and s.run.inline else 2
    return "auto"  # As a fitted value, it gives way when the run is resumed inline.


@always("actors.envs")
def _(s: Inputs) -> Any:
    if s.env.named_copies:
        return s.env.named_copies
    if s.env.one_per_process:
        return 1
    is_alone = s.is_tuned and s.actors.count == "auto" and not s.task.copies and s.env.id != REMOTE
    # The most that such an actor steps. It gets fewer if they are slow.
    return (16 if s.task.images else 32) if is_alone else None


@always("replay.shards")
def _(s: Inputs) -> Any:
    """A learner takes far less than one shard can pass, so `auto` actors never need a second."""
    each = PACED_ACTORS_EACH if s.pacing.samples_per_insert else FREE_ACTORS_EACH
    count = 1 if s.actors.count == "auto" or s.run.inline else s.actors.count
    return min(math.ceil(count / each), MAX_FITTED_SHARDS) if count > each else None


@tuned("run.env_steps")
def _(s: Inputs) -> Any:
    """Each copy gets as far as one of few would."""
    limits = s.run.time_limit_s, s.run.stop_return, s.run.stop_success, s.offline.updates
    if any(limit is not None for limit in limits):
        return None
    return _for_its_copies(s, DEFAULT_ENV_STEPS)


def _for_its_copies(s: Inputs, usual: int) -> int | None:
    return round(usual * crowding(s)) if crowding(s) > 1 else None


# Exploration.


@always("exploration.kind")
def _(s: Inputs) -> Any:
    if issubclass(s.Settings, DQNSettings):
        return "epsilon"
    return "none" if issubclass(s.Settings, EntropySettings | CloningSettings) else None


@always("exploration.scale")
def _(s: Inputs) -> Any:
    if s.exploration.kind == "none":
        return 0
    if not issubclass(s.Settings, DQNSettings):
        return s.default
    if s.algo.noisy:
        return 0
    # Trained networks are past the part of the schedule that is for random ones.
    final = s.exploration.final_scale if s.run.init_from or s.offline.updates else None
    return 1 if final is None else final


@always("exploration.final_scale")
def _(s: Inputs) -> Any:
    is_decaying = issubclass(s.Settings, DQNSettings) and not s.algo.noisy
    if not is_decaying or s.exploration.kind == "none":
        return None
    if s.is_tuned and s.task.game:  # A rival may lead anywhere, so every move needs its value.
        return FINAL_EPSILON_AGAINST_RIVALS
    return FINAL_EPSILON_IN_GAMES if s.is_tuned and plays_from_images(s) else FINAL_EPSILON


@tuned("exploration.decay_env_steps")
def _(s: Inputs) -> Any:
    return None if s.exploration.final_scale is None else _for_its_copies(s, s.default)


@tuned("exploration.hold_steps")
def _(s: Inputs) -> Any:
    """Independent noise in a few actions averages out before it has moved anything."""
    return max(1, round(16 / s.task.actions)) if is_actor_critic(s) else None


@tuned("algo.temperature")
def _(s: Inputs) -> Any:
    """A policy that narrows early keeps its first gait."""
    is_ours = issubclass(s.Settings, SACSettings) and s.algo.scale_rewards
    return 0.1 if is_ours and s.algo.learn_temperature else None


@tuned("algo.target_entropy")
def _(s: Inputs) -> Any:
    """Above the usual one, so that the policy keeps exploring."""
    return -s.task.actions / 2 if issubclass(s.Settings, SACSettings) else None


@tuned("algo.max_temperature")
def _(s: Inputs) -> Any:
    """Where actions must be precise, that entropy would cost the task itself."""
    return max(0.1, s.algo.temperature) if tunes_its_temperature(s) else None


@tuned("algo.min_temperature")
def _(s: Inputs) -> Any:
    """Under a sparse reward the temperature would fall, and exploration with it. Exploring costs
    about half the temperature for each action."""
    return (
        min(0.02 / s.task.actions, 0.4 * s.algo.temperature) if tunes_its_temperature(s) else None
    )


# Returns.


@tuned("algo.gamma")
def _(s: Inputs) -> Any:
    """A short horizon is learned sooner, and a long one sees more."""
    return "auto" if is_built_in(s) and not (s.algo.has_own_support or s.env.atari) else None


@tuned("algo.center_rewards")
def _(s: Inputs) -> Any:
    """A constant would drown the differences between rewards."""
    return True if is_built_in(s) and s.algo.scale_rewards and not s.algo.has_own_support else None


@tuned("algo.n_step")
def _(s: Inputs) -> Any:
    """Longer returns carry values further, and gather the noise of every action on the way. With
    one step, DDPG stalls where falling ends the episode."""
    if s.replay.hindsight or s.task.game:  # In a game, exploring moves would spoil longer ones.
        return 1
    if s.offline.updates and is_built_in(s):
        # Logged steps take the place of guessed values, but bring in the logging policy's mistakes.
        return 5 if issubclass(s.Settings, DQNSettings) else 2
    if plays_from_images(s) and not plays_from_a_screen(s):
        return 3
    if s.family in ("sac", "td3", "ddpg"):
        return max(round(4 / s.task.actions ** (1 / 3)), 2 if s.family == "sac" else 3)
    return 5 if s.family == "dqn" else None


# Networks.


@tuned("algo.hidden")
def _(s: Inputs) -> Any:
    if s.algo.policy:
        return None
    if plays_from_images(s):
        return (512 if on_gpu(s) else 128,)
    if is_widened(s):
        return 256, 256
    # Values turn on fine differences between a state and a goal.
    return (128, 128, 128) if has_critic(s) and s.replay.hindsight else None


@tuned("algo.encoder")
def _(s: Inputs) -> Any:
    """On a CPU, many cheap updates learn more than few dear ones."""
    if not s.task.images or reads_images_itself(s):
        return None
    return "board" if plays_on_a_board(s) else None if on_gpu(s) else "small"


@tuned("algo.critic_hidden")
def _(s: Inputs) -> Any:
    if s.algo.critic or not (on_gpu(s) or is_sample_efficient(s)):
        return None
    width = min(2 * max(s.algo.hidden), 512 if is_widened(s) else 256)
    return (width, width) if width > max(s.algo.hidden) else None


@tuned("algo.layer_norm")
def _(s: Inputs) -> Any:
    is_wanted = s.replay.hindsight if has_critic(s) else s.family == "dqn" or has_logged_data(s)
    return True if is_wanted and not s.algo.policy else None


@tuned("algo.critic_layer_norm")
def _(s: Inputs) -> Any:
    if s.algo.critic:
        return None
    # With demonstrations, values would run away on actions that they never show.
    return True if is_actor_critic(s) or is_sample_efficient(s) or has_logged_data(s) else None


@tuned("algo.atoms")
def _(s: Inputs) -> Any:
    """With LayerNorm, they learn more from each update than they cost, and values stay bounded."""
    if s.family not in ("sac", "td3", "ddpg") or s.algo.critic or s.algo.loss != "mse":
        return None
    return None if s.replay.hindsight else 51


@tuned("algo.double")
def _(s: Inputs) -> Any:
    """Without this, LayerNorm and longer returns, DQN solves CartPole and then falls back.
    With images, its third pass through the convolutions does not pay."""
    return True if s.family == "dqn" and not plays_from_images(s) else None


@tuned("algo.dueling")
def _(s: Inputs) -> Any:
    return True if s.family == "dqn" else None


# Observations.


@tuned("algo.sparse_obs")
def _(s: Inputs) -> Any:
    """Standardised, a rare contact force is ten deviations, and drowns the other inputs."""
    return s.algo.normalize_obs or None


@tuned("algo.center_images")
def _(s: Inputs) -> Any:
    """A bright background would drown a small detail."""
    is_ours = s.task.images and not (has_own_networks(s) or reads_images_itself(s))
    return True if is_ours and s.algo.normalize_obs else None


@always("algo.stretch_images")
def _(s: Inputs) -> Any:
    """A user's network may be pretrained, on images in [0, 1]."""
    return False if s.task.images and s.algo.normalize_obs and reads_images_itself(s) else None


@tuned("algo.shared_encoder")
def _(s: Inputs) -> Any:
    """The critic's loss alone shapes the encoder, and it runs once in an update."""
    return True if s.task.policy_images and not has_own_networks(s) else None


@tuned("algo.random_shift")
def _(s: Inputs) -> Any:
    """It stops a network from learning pictures by heart. On a board, place is meaning."""
    is_a_picture = s.task.images and (s.env.pixels or s.task.camera)
    return max(1, s.task.image_side // 20) if is_a_picture else None


# Updates.


@tuned("algo.lr")
def _(s: Inputs) -> Any:
    return 5e-4 if plays_from_a_screen(s) else None


@tuned("algo.target_period")
def _(s: Inputs) -> Any:
    """Offline, each copy adds an error that no new transition corrects."""
    if s.algo.tau < 1:
        return None
    return 250 if s.offline.updates else 128 if plays_from_a_screen(s) else None


@tuned("algo.final_lr")
def _(s: Inputs) -> Any:
    """The last policy settles, and is then usually the best."""
    return s.algo.lr * FINAL_LR_SHARE


@tuned("algo.policy_period")
def _(s: Inputs) -> Any:
    """As the small batch does, this gives more critic updates in a second."""
    return 2 if s.family in ("sac", "td3", "ddpg") else None


@always("algo.batch_size")
def _(s: Inputs) -> Any:
    """The same on every machine: at one replay ratio, a larger batch means fewer updates."""
    if s.algo.has_memory:  # A sequence is many steps.
        return 16
    if not s.is_tuned:
        return None
    if sees_pictures(s):
        return 64
    usual = BATCH if is_actor_critic(s) else s.default
    # Many copies are a cheap simulator, whose steps are worth fewer updates each.
    size = usual * 2 ** (math.floor(math.log2(crowding(s))) // 2)
    return None if size == s.default else size


@tuned("pacing.samples_per_insert")
def _(s: Inputs) -> Any:
    if is_sample_efficient(s):
        return 256, 512
    if s.offline.updates and not s.task.images:  # Whoever starts from logs has dear env steps.
        return 128, 256
    if s.replay.hindsight:  # Each env step makes five transitions.
        return 4, 64
    # Convolutions make a transition expensive to learn from, so fresh ones are the better buy.
    return (4 if plays_from_images(s) else 8, 256) if sees_pictures(s) else None


# Offline.


@always("offline.held_out")
def _(s: Inputs) -> Any:
    """An evaluation tells more, and then all the data can be learned from."""
    return 0.05 if s.offline.updates and s.env.id == REMOTE else None


@always("algo.conservatism")
def _(s: Inputs) -> Any:
    return 1.0 if s.offline.updates else None


@tuned("replay.demo_share")
def _(s: Inputs) -> Any:
    """Unlike demonstrations, logs are soon worse than the policy's own transitions."""
    return 0.15 if s.offline.updates else None


def _learns_q_offline(s: Inputs) -> bool:
    return bool(s.offline.updates and issubclass(s.Settings, DQNSettings))


@tuned("algo.munchausen")
def _(s: Inputs) -> Any:
    """No new transition corrects a small error in Q, so the gaps between actions must be wide."""
    return 0.9 if _learns_q_offline(s) else None


@tuned("algo.average_share")
def _(s: Inputs) -> Any:
    """Nor does one correct a policy that wanders, as an argmax does the most."""
    if _learns_q_offline(s):
        return 0.25
    return 0.1 if s.offline.updates and is_actor_critic(s) else None


# Self-play.


@always("selfplay.opening_moves")
def _(s: Inputs) -> Any:
    """Where moves are simultaneous, the policy's own randomness varies the games."""
    return 0 if s.task.game == "simultaneous" else None


@always("algo.softmax_temperature")
def _(s: Inputs) -> Any:
    """Where moves are simultaneous, any fixed choice has a reply that beats it."""
    return 0.3 if s.task.game == "simultaneous" else None


# The replay buffer.


@always("replay.hindsight", fills_null=True)
def _(s: Inputs) -> Any:
    return HINDSIGHT_GOALS if s.task.goals and not hindsight_obstacle(s) else 0


@tuned("replay.recent_rows")
def _(s: Inputs) -> Any:
    """Cheap env steps soon fill the buffer with behaviour that the policy has left behind. The old
    transitions keep the critic from forgetting what went wrong. No weight undoes the bias."""
    is_a_game = plays_from_images(s) or s.task.game == "turns"
    if is_a_game and not (s.replay.prioritized or s.algo.has_memory):
        return round(RECENT_ROWS_IN_GAMES * crowding(s))
    is_expensive = is_sample_efficient(s) or s.task.images or s.algo.has_memory
    is_sorted = s.replay.prioritized or s.replay.hindsight or has_logged_data(s)
    is_wanted = is_actor_critic(s) and not (is_expensive or is_sorted)
    return round(RECENT_ROWS * crowding(s)) if is_wanted else None


@always("replay.warmup_rows")
def _(s: Inputs) -> Any:
    rows = 2000 if s.is_tuned and is_sample_efficient(s) and not s.algo.has_memory else s.default
    if s.is_tuned:
        rows = _for_its_copies(s, rows) or rows
        if s.run.env_steps:
            rows = min(rows, max(round(MAX_WARMUP_SHARE * s.run.env_steps), MIN_WARMUP_ROWS))
    if s.algo.has_memory:
        rows = math.ceil(rows / stride_of(s.algo.sequence_length))
    return None if rows == s.default else rows


@always("replay.capacity")
def _(s: Inputs) -> Any:
    rows = s.default
    if s.is_tuned and not s.task.images:
        rows = min(_for_its_copies(s, rows) or rows, MAX_FITTED_ROWS)
    if s.algo.has_memory:
        rows = max(math.ceil(rows / stride_of(s.algo.sequence_length)), s.replay.warmup_rows)
    if s.is_tuned and s.machine.free_bytes is not None and not s.replay.addresses:
        # The shards take at most a third of the free memory, and the learner's copy as much.
        each = transition_bytes(s.spec, s.algo, s.replay.prioritized)
        if (fitting := int(s.machine.free_bytes / 3 / each)) < rows:
            # Rounded down to one digit, so that runs on one machine agree.
            rows = max(fitting - fitting % 10 ** (len(str(fitting)) - 1), s.replay.warmup_rows)
    return None if rows == s.default else rows
