"""What `summary.json` means when no live driver is keeping it current."""

from typing import Any

LIVE_STATUSES = ("starting", "running")


def _at_rest() -> dict[str, Any]:
    return {
        "env_steps_per_s": 0.0,
        "updates_per_s": 0.0,
        "bottleneck": "none",
        "actors": 0,
        "pending_actors": 0,
        "workers": [],
        "outside_actors": [],
        "starting_workers": 0,
        "shard_addresses": [],
        "metrics_url": None,
        "control_address": None,
    }


def starting(earlier: dict[str, Any]) -> dict[str, Any]:
    """Of an invocation that has not written its own yet. The earlier one's totals still hold."""
    totals = {
        "algo": "auto",
        "env_steps": 0,
        "updates": 0,
        "wall_s": 0.0,
        "eval_return": None,
        "success_rate": None,
        "eval_info": {},
        "weights_version": 0,
        "restarts": dict.fromkeys(("actor", "shard", "learner", "evaluator"), 0),
    }
    return {
        "format": 1,
        "status": "starting",
        "reason": None,
        **{key: earlier.get(key, blank) for key, blank in totals.items()},
        "episode_return": None,
        "episode_success_rate": None,
        "episode_info": {},
        "replay_size": 0,
        "lost_rows": 0,
        "noise_multiplier": 1.0,
        "device": None,
        **_at_rest(),
    }


def ended(summary: dict[str, Any]) -> dict[str, Any]:
    """Without the rates, workers and addresses. A run that never wrote its ending is `lost`."""
    if summary["status"] in LIVE_STATUSES:
        summary = summary | {"status": "lost", "reason": "the driver died"}
    return summary | _at_rest()
