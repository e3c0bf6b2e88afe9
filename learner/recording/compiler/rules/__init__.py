"""What each torch operation computes, as expressions. Any other operation runs through torch."""

from repertory.learner.recording.compiler.rules import (
    arithmetic,
    convolutions,
    layers,
    movement,
    pooling,
    reductions,
)
from repertory.learner.recording.compiler.rules.registry import Assignment, find_rule

__all__ = [
    "Assignment",
    "arithmetic",
    "convolutions",
    "find_rule",
    "layers",
    "movement",
    "pooling",
    "reductions",
]
