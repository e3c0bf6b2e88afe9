"""Lifts the settings in files of earlier formats to today's."""

from typing import Any

CONFIG_FORMAT = 3
# The `preset` of a run from before it was recorded.
ANY_PRESET = "unknown"

Sections = dict[str, dict[str, Any]]


def lift_config(
    version: int, sections: Sections, preset: Any, fitted: Any
) -> tuple[Sections, Any, Any]:
    """Returns the sections, the preset and the record of what was fitted."""
    if version == CONFIG_FORMAT:
        return sections, preset, fitted
    if version == 1:
        sections["run"] = {"defaults": "plain"} | sections.get("run", {})
        sections["replay"] = {"hindsight": 0} | sections.get("replay", {})
    sections["env"] = _lift_env(sections.get("env", {}), is_format_1=version == 1)
    algo, noise, fitted = sections.get("algo", {}), sections.get("exploration", {}), {}
    was_fitted = sections.get("run", {}).get("defaults") != "plain"
    if was_fitted and isinstance(lr := algo.get("lr"), float) and algo.get("final_lr") == lr * 0.1:
        fitted["algo.final_lr"] = {"value": algo["final_lr"], "from": {"algo.lr": lr}}
    if sections.get("eval", {}).get("max_episode_steps") == 10_000:
        sections["eval"]["max_episode_steps"] = None  # It was the default, whatever the task.
    if noise.get("kind") == "none":
        noise.pop("scale", None)  # It had no effect.
        fitted["exploration.scale"] = {"value": 0.0, "from": {"exploration.kind": "none"}}
    return sections, ANY_PRESET, fitted


def lift_policy_env(env: dict[str, Any]) -> dict[str, Any]:
    return _lift_env(env, is_format_1="action_masks" not in env)


def _lift_env(env: dict[str, Any], is_format_1: bool) -> dict[str, Any]:
    """Format 1 had no masks, and took a `VectorEnv` that declared no mode for a next-step one.
    Format 2 said so with `legacy_reading`. How its images are read is in its stored spec."""
    env = ({"action_masks": False, "legacy_reading": True} if is_format_1 else {}) | env
    return env | {"autoreset_mode": "next_step"} if env.pop("legacy_reading", False) else env
