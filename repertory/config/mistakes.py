"""Messages for bad settings, which lead from a slip or from another library's name to ours."""

import reprlib
from collections.abc import Iterable

from pydantic import ValidationError

from repertory.actors.settings import Wrapper
from repertory.config.sections import SECTIONS
from repertory.learner.algorithms import ALGORITHMS, find_entry
from repertory.protos.support.errors import InputError, nearest

# What Stable-Baselines3, its Zoo, CleanRL and RLlib call a setting.
_ELSEWHERE = {
    "run.dir": "tensorboard_log storage_path",
    "run.env_steps": "total_timesteps n_timesteps timesteps_total num_env_steps_sampled_lifetime",
    "run.stop_return": "reward_threshold episode_return_mean",
    "env.id": "env_id",
    "env.kwargs": "env_kwargs env_config",
    "env.wrappers": "env_wrapper wrapper_class",
    "env.frame_stack": "n_stack",
    "algo.batch_size": "train_batch_size train_batch_size_per_learner",
    "algo.hidden": "net_arch policy_kwargs fcnet_hiddens hiddens model_config policy_model_config",
    "algo.critic_hidden": "q_model_config",
    "algo.activation": "activation_fn fcnet_activation",
    "algo.policy": "features_extractor_class custom_model rl_module_spec",
    "algo.shared_encoder": "share_features_extractor",
    "algo.lr": "learning_rate actor_lr policy_lr",
    "algo.critic_lr": "q_lr qf_learning_rate",
    "algo.final_lr": "lr_schedule anneal_lr",
    "algo.optimizer": "optimizer_class",
    "algo.optimizer_kwargs": "adam_epsilon",
    "algo.max_grad_norm": "grad_clip",
    "algo.loss": "td_error_loss_fn",
    "algo.n_step": "n_steps",
    "algo.target_period": "target_update_interval target_network_frequency "
    "target_network_update_freq",
    "algo.policy_period": "policy_delay policy_frequency",
    "algo.target_noise": "target_policy_noise policy_noise",
    "algo.target_noise_clip": "noise_clip",
    "algo.temperature": "ent_coef initial_alpha alpha",
    "algo.learn_temperature": "autotune",
    "algo.temperature_lr": "alpha_lr",
    "algo.critics": "n_critics twin_q",
    "algo.atoms": "num_atoms n_atoms",
    "algo.double": "double_q",
    "algo.noisy_sigma": "sigma0",
    "algo.beta": "prioritized_replay_beta",
    "algo.normalize_obs": "normalize norm_obs",
    "algo.scale_rewards": "norm_reward",
    "algo.memory": "use_lstm",
    "algo.memory_size": "lstm_cell_size",
    "algo.sequence_length": "max_seq_len",
    "algo.burn_in": "burn_in_len",
    "exploration.kind": "action_noise noise_type use_sde",
    "exploration.scale": "noise_std exploration_noise exploration_initial_eps start_e epsilon",
    "exploration.final_scale": "exploration_final_eps end_e",
    "exploration.decay_env_steps": "exploration_fraction",
    "exploration.hold_steps": "sde_sample_freq",
    "actors.count": "num_env_runners num_rollout_workers num_workers",
    "actors.envs": "n_envs num_envs num_envs_per_env_runner num_envs_per_worker",
    "actors.cpus": "num_cpus_per_env_runner",
    "replay.capacity": "buffer_size replay_buffer_size replay_buffer_config",
    "replay.warmup_rows": "learning_starts num_steps_sampled_before_learning_starts",
    "replay.prioritized": "prioritized_replay",
    "replay.alpha": "prioritized_replay_alpha",
    "replay.hindsight": "n_sampled_goal goal_selection_strategy replay_buffer_class "
    "replay_buffer_kwargs",
    "replay.save": "save_replay_buffer store_buffer_in_checkpoints",
    "pacing.samples_per_insert": "train_freq gradient_steps train_frequency training_intensity",
    "learner.device": "cuda",
    "learner.gpus": "num_gpus num_gpus_per_learner",
    "eval.episodes": "n_eval_episodes eval_episodes evaluation_duration",
    "eval.every_env_steps": "eval_freq evaluation_interval",
    "eval.video_every_s": "capture_video",
    "checkpoint.every_s": "save_freq checkpoint_freq checkpoint_frequency",
    "checkpoint.keep": "num_to_keep",
    "metrics.trackers": "track",
}
PEERS_NAMES = {theirs: ours for ours, names in _ELSEWHERE.items() for theirs in names.split()}
# Where their value cannot be carried over as it is.
_OUR_UNITS = {
    "pacing.samples_per_insert": "batch_size × gradient steps ÷ env steps",
    "env.kwargs": "or env.kwargs.NAME for one of them",
    "algo.target_period": "in policy updates",
    "algo.temperature": "against scaled rewards",
    "exploration.decay_env_steps": "in env steps",
    "eval.every_env_steps": "in env steps over all environments",
    "checkpoint.every_s": "in seconds",
}


def all_keys(algorithm: str | None = None) -> list[str]:
    """Without `algorithm`, those of every built-in one."""
    entries = [find_entry(algorithm)] if algorithm else ALGORITHMS.values()
    kinds = [*SECTIONS.items(), *(("algo", entry.Settings) for entry in entries)]
    return list(dict.fromkeys(f"{name}.{key}" for name, kind in kinds for key in kind.model_fields))


def our_name(word: str, keys: Iterable[str]) -> str | None:
    """For a word that another library uses, or one of ours that lacks its section."""
    keys = list(keys)
    same = next((key for key in keys if key.partition(".")[2] == word), None)
    ours = PEERS_NAMES.get(word)
    if ours and (ours in keys or not same):
        return f"{ours} ({_OUR_UNITS[ours]})" if ours in _OUR_UNITS else ours
    return same


def suggest(word: str, section: str | None, keys: list[str]) -> str:
    """The end of a message about an unknown key in `section`, or about an unknown section."""
    if ours := our_name(word, keys):
        return f". Did you mean {ours}?"
    if section is None:
        near = nearest(word, [*SECTIONS, *keys])
        return f". The nearest is {near}" if near else f". Use {', '.join(SECTIONS)}"
    own = [key.partition(".")[2] for key in keys if key.startswith(f"{section}.")]
    if (near := nearest(word, [*own, *PEERS_NAMES])) and near not in own:
        return f". Did you mean {our_name(near, keys)}?"
    return f". The nearest is {section}.{near}" if near else f". {section} has: {', '.join(own)}"


def unknown_section(written: str, name: str, keys: Iterable[str]) -> InputError:
    """It may be one of another library's, such as the id that starts a file of SB3's Zoo."""
    opening = f"unknown section {written!r}"
    if name == "callback":
        return InputError(f"{opening}. Did you mean on_evaluation?")
    theirs = [key for key in keys if key in PEERS_NAMES and name not in PEERS_NAMES]
    if not theirs:
        return InputError(f"{opening}{suggest(name, None, all_keys())}")
    pairs = ", ".join(f"{our_name(key, all_keys())} for {key}" for key in theirs)
    return InputError(f"{opening}, whose keys are another library's. Did you mean {pairs}?")


def explain(error: ValidationError, algorithm: str | None, *within: str) -> InputError:
    """One line about the first bad setting. `within` is the section, or the setting, validated."""
    problem = error.errors()[0]
    place = [*within, *map(str, problem["loc"])]
    message = problem["msg"].removeprefix("Value error, ")
    if len(place) < 2:
        return InputError(message)
    key = ".".join(place[:2])
    if problem["type"] != "extra_forbidden":
        value = reprlib.repr(problem["input"])[:80]
        return InputError(f"{key}: {message[0].lower()}{message[1:]} (got {value})")
    if len(place) > 2:
        known = " and ".join(Wrapper.model_fields)
        return InputError(f"{key}: unknown key {place[-1]!r}. Use {known}")
    if owners := [name for name in ALGORITHMS if key in all_keys(name)]:
        return InputError(f"{key} is not a setting of {algorithm}, only of {', '.join(owners)}")
    return InputError(f"unknown setting {key}{suggest(place[1], place[0], all_keys(algorithm))}")
