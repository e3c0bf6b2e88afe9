"""Finds settings that were changed from their defaults, but that others leave without effect."""

from collections.abc import Iterator

from repertory.config.schema import Config


def idle_settings(config: Config) -> Iterator[str]:
    """A line for each. `config` has its algorithm chosen."""
    algo, noise = config.algorithm, config.exploration
    has_critic = hasattr(algo, "critic")
    own_policy, own_critic = algo.policy is not None, getattr(algo, "critic", None) is not None
    all_own = own_policy and own_critic and algo.name != "hybrid-sac"
    # Each condition, with the settings that it leaves idle.
    conditions = {
        "replay.prioritized is false": (
            not config.replay.prioritized,
            ["algo.beta", "algo.beta_updates", "replay.alpha"],
        ),
        "replay.prioritized is true": (config.replay.prioritized, ["replay.recent_rows"]),
        "replay.recent_rows is 0": (not config.replay.recent_rows, ["replay.recent_share"]),
        "algo.normalize_obs is false": (
            not algo.normalize_obs,
            ["algo.sparse_obs", "algo.center_images"],
        ),
        "env.id is remote": (config.is_remote, ["actors.count"]),
        "replay.demos is empty": (not config.replay.demos, ["replay.demo_share"]),
        "algo.memory is none": (
            not algo.has_memory,
            ["algo.memory_size", "algo.sequence_length", "algo.burn_in"],
        ),
        "algo.atoms is set": (getattr(algo, "atoms", 0), ["algo.loss"]),
        "algo.noisy is false": (not getattr(algo, "noisy", False), ["algo.noisy_sigma"]),
        "algo.munchausen is 0": (
            not getattr(algo, "munchausen", 0),
            ["algo.munchausen_temperature"],
        ),
        "algo.learn_temperature is false": (
            not getattr(algo, "learn_temperature", True),
            [
                "algo.temperature_lr",
                "algo.target_entropy",
                "algo.choice_entropy",
                "algo.min_temperature",
            ],
        ),
        "algo.critic is your own": (
            own_critic,
            ["algo.critic_hidden", "algo.critic_layer_norm", "algo.critic_residual"],
        ),
        "algo.policy is your own": (
            own_policy and has_critic and algo.name != "hybrid-sac",
            ["algo.layer_norm", "algo.residual"],
        ),
        "all networks are your own": (
            all_own,
            ["algo.hidden", "algo.activation", "algo.initializer"],
        ),
        "exploration.kind is not ou": (noise.kind != "ou", ["exploration.ou_theta"]),
        "exploration.final_scale is unset": (
            noise.final_scale is None,
            ["exploration.decay_env_steps"],
        ),
        "exploration.scale_range is set": (
            noise.scale_range,
            ["exploration.scale", "exploration.final_scale"],
        ),
        "eval.video_every_s is unset": (not config.eval.video_every_s, ["eval.video_steps"]),
    }
    required = {key for key, field in type(algo).model_fields.items() if field.is_required()}
    defaults = Config(env=config.env.id, algo=algo.model_dump(include={"name", *required}))
    for condition, (holds, keys) in conditions.items():
        for key in keys if holds else ():
            section, name = key.split(".")
            value, default = (getattr(getattr(c, section), name, None) for c in (config, defaults))
            if value != default:
                yield f"{key} has no effect, since {condition}"
