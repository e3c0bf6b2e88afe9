"""What each torch operation computes, as expressions. Any other operation runs through torch."""

from repertory.learner.recording.compiler.rules import (
    arithmetic,
    layers,
    movement,
    reductions,
    windows,
)
from repertory.learner.recording.compiler.rules.registry import Assignment, find_rule

__all__ = [
    "Assignment",
    "arithmetic",
    "find_rule",
    "layers",
    "movement",
    "reductions",
    "windows",
]
