"""Distributed actor-learner training for off-policy reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repertory.actors.evaluator import Evaluation
    from repertory.config.loading import Config, load_config
    from repertory.datasets import create_dataset
    from repertory.diagnosis.case import Finding
    from repertory.diagnosis.findings import diagnose
    from repertory.experience import load_episodes, load_replay
    from repertory.export import export_onnx
    from repertory.handle import RunHandle, connect
    from repertory.plotting import plot
    from repertory.policy import Policy, load_policy
    from repertory.protos.support.errors import InputError, RunFailedError
    from repertory.result import (
        Curve,
        Curves,
        EvaluationReport,
        Result,
        load_curves,
        load_task_curves,
    )
    from repertory.scoring import evaluate, record_dataset, record_video
    from repertory.studies.comparison import Group, compare
    from repertory.training import train

__all__ = [
    "Config",
    "Curve",
    "Curves",
    "Evaluation",
    "EvaluationReport",
    "Finding",
    "Group",
    "InputError",
    "Policy",
    "Result",
    "RunFailedError",
    "RunHandle",
    "compare",
    "connect",
    "create_dataset",
    "diagnose",
    "evaluate",
    "export_onnx",
    "load_config",
    "load_curves",
    "load_episodes",
    "load_policy",
    "load_replay",
    "load_task_curves",
    "plot",
    "record_dataset",
    "record_video",
    "train",
]

# Imported on first use, so that commands which need neither torch nor Ray answer at once.
_HOMES = {
    "Config": "repertory.config.loading",
    "Curve": "repertory.result",
    "Curves": "repertory.result",
    "Evaluation": "repertory.actors.evaluator",
    "EvaluationReport": "repertory.result",
    "Finding": "repertory.diagnosis.case",
    "Group": "repertory.studies.comparison",
    "InputError": "repertory.protos.support.errors",
    "Policy": "repertory.policy",
    "Result": "repertory.result",
    "RunFailedError": "repertory.protos.support.errors",
    "RunHandle": "repertory.handle",
    "compare": "repertory.studies.comparison",
    "connect": "repertory.handle",
    "create_dataset": "repertory.datasets",
    "diagnose": "repertory.diagnosis.findings",
    "evaluate": "repertory.scoring",
    "export_onnx": "repertory.export",
    "load_config": "repertory.config.loading",
    "load_curves": "repertory.result",
    "load_episodes": "repertory.experience",
    "load_policy": "repertory.policy",
    "load_replay": "repertory.experience",
    "load_task_curves": "repertory.result",
    "plot": "repertory.plotting",
    "record_dataset": "repertory.scoring",
    "record_video": "repertory.scoring",
    "train": "repertory.training",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'repertory' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
