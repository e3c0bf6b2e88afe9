"""Distributed actor-learner training for off-policy reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from protos.errors import InputError
    from repertory.config.layers import load_config
    from repertory.config.schema import Config
    from repertory.errors import RunFailedError
    from repertory.policy import Policy, evaluate, load_policy
    from repertory.result import Result
    from repertory.training import train

__all__ = [
    "Config",
    "InputError",
    "Policy",
    "Result",
    "RunFailedError",
    "evaluate",
    "load_config",
    "load_policy",
    "train",
]

# Imported on first use, so that commands which need neither torch nor Ray answer at once.
_HOMES = {
    "Config": "repertory.config.schema",
    "InputError": "protos.errors",
    "Policy": "repertory.policy",
    "Result": "repertory.result",
    "RunFailedError": "repertory.errors",
    "evaluate": "repertory.policy",
    "load_config": "repertory.config.layers",
    "load_policy": "repertory.policy",
    "train": "repertory.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'repertory' has no attribute {name!r}")
    from repertory.shadowing import find_shadow

    if problem := find_shadow():
        raise ImportError(problem)
    return getattr(import_module(_HOMES[name]), name)
