"""Defaults for gathering and keeping experience: environments, workers and the replay buffer."""

import math
import re
from typing import Any

from repertory.actors.settings import ATARI_ID, REMOTE
from repertory.config.kinds import (
    Inputs,
    crowding,
    for_its_copies,
    has_critic,
    has_logged_data,
    hindsight_obstacle,
    is_actor_critic,
    is_sample_efficient,
    plays_from_images,
)
from repertory.config.plan import transition_bytes
from repertory.config.recipe.formula import always, tuned
from repertory.config.sections import DEFAULT_ENV_STEPS
from repertory.protos.rows import stride_of

MAX_WARMUP_SHARE, MIN_WARMUP_ROWS = 0.2, 32
HINDSIGHT_GOALS = 4
RECENT_ROWS, RECENT_ROWS_IN_GAMES = 15_000, 100_000
MAX_FITTED_ROWS = 10_000_000
# Actors for each shard: free ones can each send an eighth of what it takes, and paced ones little.
FREE_ACTORS_EACH, PACED_ACTORS_EACH = 8, 128
# Together they pass more than one learner can read.
MAX_FITTED_SHARDS = 4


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
    return for_its_copies(s, DEFAULT_ENV_STEPS)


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
        rows = for_its_copies(s, rows) or rows
        if s.run.env_steps:
            rows = min(rows, max(round(MAX_WARMUP_SHARE * s.run.env_steps), MIN_WARMUP_ROWS))
    if s.algo.has_memory:
        rows = math.ceil(rows / stride_of(s.algo.sequence_length))
    return None if rows == s.default else rows


@always("replay.capacity")
def _(s: Inputs) -> Any:
    rows = s.default
    if s.is_tuned and not s.task.images:
        rows = min(for_its_copies(s, rows) or rows, MAX_FITTED_ROWS)
    if s.algo.has_memory:
        rows = max(math.ceil(rows / stride_of(s.algo.sequence_length)), s.replay.warmup_rows)
    if s.is_tuned and s.machine.free_bytes is not None and not s.replay.addresses:
        # The shards take at most a third of the free memory, and the learner's copy as much.
        each = transition_bytes(s.spec, s.algo, s.replay.prioritized)
        if (fitting := int(s.machine.free_bytes / 3 / each)) < rows:
            # Rounded down to one digit, so that runs on one machine agree.
            rows = max(fitting - fitting % 10 ** (len(str(fitting)) - 1), s.replay.warmup_rows)
    return None if rows == s.default else rows
