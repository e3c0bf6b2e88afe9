"""What the learner reports beside its losses, so that a run can tell why it does not learn."""

from typing import Any

import torch
from torch import Tensor

from repertory.learner.algorithm import Metrics
from repertory.learner.parts import Parts
from repertory.learner.trainable import Trainable
from repertory.protos.spec import EnvSpec


class Vitals:
    """Gradient norms, how far the published policy has moved, and whether observations change."""

    def __init__(self, spec: EnvSpec, parts: Parts) -> None:
        self._parts, self._seen = parts, spec.shapes
        self._first_weights: Tensor | None = None
        self._obs_changes: Tensor | None = None

    def observe(self, fields: dict[str, Any]) -> None:
        """Takes a sample of transitions, the first of them before this learner's first update."""
        weights = self._parts.average.weights.values
        if self._first_weights is None or self._first_weights.shape != weights.shape:
            self._first_weights = weights.clone()
        # Where every step is an episode's last, no observation has to follow from another.
        goes_on = fields["discount"] > 0
        changes = ~goes_on.any()
        for name in self._seen:
            obs = fields["obs"][name]
            later = fields["next_obs"][name] if "next_obs" in fields else obs.roll(1, 0)
            changes |= (obs != later).any()
        self._obs_changes = changes if self._obs_changes is None else changes | self._obs_changes

    def metrics(self) -> Metrics:
        first, algorithm = self._first_weights, self._parts.algorithm
        if first is None or self._obs_changes is None:
            return {}
        found = {"obs_changes": self._obs_changes}
        if (weights := self._parts.average.weights.values).shape == first.shape:
            size = torch.linalg.vector_norm(first).clamp(min=1e-12)
            found["weight_change"] = torch.dist(weights, first) / size
        for name in "policy", "critic":
            if isinstance(network := getattr(algorithm, name, None), Trainable):
                found[f"{name}_grad_norm"] = network.grad_norm()
        return found
