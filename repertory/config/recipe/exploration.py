"""Defaults for exploration: noise, ε, entropy, and the variety of a game's play."""

from typing import Any

from repertory.config.kinds import (
    Inputs,
    for_its_copies,
    is_actor_critic,
    plays_from_images,
)
from repertory.config.recipe.formula import always, tuned
from repertory.learner.settings import (
    CloningSettings,
    DQNSettings,
    EntropySettings,
    SACSettings,
)

FINAL_EPSILON, FINAL_EPSILON_IN_GAMES, FINAL_EPSILON_AGAINST_RIVALS = 0.05, 0.01, 0.2
RESTART_UPDATES = 12_000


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
    return None if s.exploration.final_scale is None else for_its_copies(s, s.default)


@tuned("exploration.hold_steps")
def _(s: Inputs) -> Any:
    """Independent noise in a few actions averages out before it has moved anything."""
    return max(1, round(16 / s.task.actions)) if is_actor_critic(s) else None


@tuned("exploration.restart_updates")
def _(s: Inputs) -> Any:
    """A gait is settled early. Copies that differ must all finish episodes."""
    do_copies_differ = s.task.numbered or s.env.task_key
    return RESTART_UPDATES if is_actor_critic(s) and not do_copies_differ else None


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
    if not (s.algo.learn_temperature and s.algo.scale_rewards):
        return None
    is_our_target = s.algo.target_entropy == -s.task.actions / 2
    return max(0.1, s.algo.temperature) if is_our_target else None


@always("selfplay.opening_moves")
def _(s: Inputs) -> Any:
    """Where moves are simultaneous, the policy's own randomness varies the games."""
    return 0 if s.task.game == "simultaneous" else None


@always("algo.softmax_temperature")
def _(s: Inputs) -> Any:
    """Where moves are simultaneous, any fixed choice has a reply that beats it."""
    return 0.3 if s.task.game == "simultaneous" else None
