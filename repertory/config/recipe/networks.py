"""Defaults for the networks, and for how they read observations."""

from typing import Any

from repertory.config.kinds import (
    Inputs,
    has_critic,
    has_logged_data,
    has_own_networks,
    is_actor_critic,
    is_sample_efficient,
    is_thrifty_sac,
    is_widened,
    learns_q_in_turns,
    on_gpu,
    plays_from_images,
    plays_on_a_board,
    reads_images_itself,
)
from repertory.config.recipe.formula import always, tuned


@tuned("algo.hidden")
def _(s: Inputs) -> Any:
    if s.algo.policy:
        return None
    if plays_from_images(s):
        return (512 if on_gpu(s) else 128,)
    if is_widened(s) or (is_thrifty_sac(s) and not s.replay.hindsight):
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
    if learns_q_in_turns(s):  # A win or a loss is a class, more than a number.
        return 21 if s.algo.loss == "mse" and not s.algo.softmax_temperature else None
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
