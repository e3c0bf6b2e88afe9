"""Defaults for learning: returns, updates, and what steadies them offline and in games."""

import math
from typing import Any

from repertory.actors.settings import REMOTE
from repertory.config.kinds import (
    Inputs,
    crowding,
    has_logged_data,
    has_own_networks,
    is_actor_critic,
    is_built_in,
    is_sample_efficient,
    is_thrifty_sac,
    learns_q_in_turns,
    plays_from_a_screen,
    plays_from_images,
    sees_pictures,
)
from repertory.config.recipe.formula import always, tuned
from repertory.learner.settings import (
    DQNSettings,
)

FINAL_LR_SHARE = 0.1
BATCH, POLICY_DELAY = 128, 2
TAU_EACH_UPDATE = 0.05


# Returns.


@tuned("algo.gamma")
def _(s: Inputs) -> Any:
    """A short horizon is learned sooner, and a long one sees more."""
    return "auto" if is_built_in(s) and not (s.algo.has_own_support or s.env.atari) else None


@tuned("algo.center_rewards")
def _(s: Inputs) -> Any:
    """A constant would drown the differences between rewards."""
    return True if is_built_in(s) and s.algo.scale_rewards and not s.algo.has_own_support else None


@tuned("algo.pessimism")
def _(s: Inputs) -> Any:
    """Q can be held against the actors' returns if batches are a fair sample of their steps."""
    if s.family != "sac" or s.algo.critics == 1 or s.algo.standardize_rewards or s.env.task_key:
        return None
    return None if s.replay.hindsight or s.replay.prioritized or has_logged_data(s) else "auto"


@tuned("algo.n_step")
def _(s: Inputs) -> Any:
    """Longer returns carry values further, and gather the noise of every action on the way. With
    one step, DDPG stalls where falling ends the episode. Many updates carry values far enough."""
    if s.replay.hindsight or s.task.game:  # In a game, exploring moves would spoil longer ones.
        return 1
    if s.offline.updates and is_built_in(s):
        # Logged steps take the place of guessed values, but bring in the logging policy's mistakes.
        return 5 if issubclass(s.Settings, DQNSettings) else 2
    if plays_from_images(s) and not plays_from_a_screen(s):
        return 3
    if s.family == "sac" and is_sample_efficient(s):
        return 1
    if is_actor_critic(s):
        return max(round(4 / s.task.actions ** (1 / 3)), 2 if s.family == "sac" else 3)
    return 5 if s.family == "dqn" else None


# Updates.


@tuned("algo.lr")
def _(s: Inputs) -> Any:
    return 5e-4 if plays_from_a_screen(s) else None


@tuned("algo.optimizer_kwargs")
def _(s: Inputs) -> Any:
    """Weight decay, against learning few transitions by heart. It would wear away a user's
    pretrained network."""
    if not is_thrifty_sac(s) or s.algo.optimizer != "adam" or has_own_networks(s):
        return None
    return {"weight_decay": 0.1, "decoupled_weight_decay": True}


@tuned("algo.tau")
def _(s: Inputs) -> Any:
    """Values must travel far before a short-sighted gait has set in. But the more actions there
    are, the more errors the policy finds, and a fast target feeds them back."""
    has_dear_data = s.task.images or has_logged_data(s) or is_sample_efficient(s)
    if not is_actor_critic(s) or has_dear_data or s.replay.hindsight:
        return None
    return round(TAU_EACH_UPDATE * POLICY_DELAY / math.sqrt(s.task.actions), 4)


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
    return POLICY_DELAY if is_actor_critic(s) else None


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


# Offline, and in games.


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
    """The gaps between actions must be wider than Q's errors. Offline, no new transition corrects
    those, and in a game one wrong move loses."""
    return 0.9 if _learns_q_offline(s) or learns_q_in_turns(s) else None


@tuned("algo.average_share")
def _(s: Inputs) -> Any:
    """The same holds for a policy that wanders, as an argmax does the most. With many updates
    for each env step, it wanders far between two episodes."""
    if s.algo.average_rate == 1:  # That asks for the online weights.
        return None
    if _learns_q_offline(s):
        return 0.25
    if learns_q_in_turns(s) or (s.offline.updates and is_actor_critic(s)):
        return 0.1
    return 0.02 if is_actor_critic(s) and is_sample_efficient(s) else None
