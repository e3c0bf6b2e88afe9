"""What `train` hands back, during a run and after it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EvaluationReport:
    env_steps: int
    updates: int
    wall_s: float
    mean_return: float
    std_return: float


@dataclass(frozen=True)
class Result:
    """`status` is `finished` or `stopped`. Totals count across resumes."""

    run_dir: Path
    status: str
    reason: str
    env_steps: int
    updates: int
    wall_s: float
    eval_return: float | None
