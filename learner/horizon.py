"""The discount's horizon, 1 / (1 − γ), which under `algo.gamma: auto` grows as values settle."""

import math

import torch
from torch import Tensor

from repertory.learner.settings import AlgorithmSettings

SHORTEST, FIRST = 10.0, 50.0
# γ 0.99. It is the limit until an episode has ended, and so for a task that has no episodes.
USUAL = 100.0
# A value's error grows with its horizon, and falls with the root of the updates. So the square of
# the horizon grows by this for each env step that values have been backed up.
GROWTH = 16.0
# Behind a faster Polyak target, values travel sooner, but their errors fall no sooner.
FASTEST_TAU = 0.005
# The horizon stretches while the critics' doubt is under this, and shrinks back while it is over:
# by their ratio, in this many updates.
AGREEMENT, STRETCH_UPDATES = 0.5, 25_000


class Horizon:
    """Shortens the discounts of stored transitions to those of the present horizon.

    It grows slowly with the updates, and beyond that it stretches while twin critics agree: a task
    whose values are easy to fit can afford to look far ahead.

    Actors store them for the longest, so the replay buffer stays valid as it moves. `shortening` is
    how many times larger 1 − discount becomes.
    """

    def __init__(self, settings: AlgorithmSettings, device: torch.device) -> None:
        self._is_fixed, self._n_step = settings.gamma != "auto", settings.n_step
        self._stored_loss = 1 - settings.stored_gamma**settings.n_step
        self._longest = 1 / (1 - settings.stored_gamma) if settings.stored_gamma < 1 else math.inf
        tau = 1 if settings.tau == 1 else min(settings.tau, FASTEST_TAU)
        updates_per_backup = getattr(settings, "policy_period", 1) * settings.target_period / tau
        self._growth = GROWTH * settings.n_step / updates_per_backup
        self._limit: float | None = None
        self._steps = torch.full((), self._longest if self._is_fixed else FIRST, device=device)
        self._stretch, self.shortening = (torch.ones((), device=device) for _ in range(2))
        self.grow(0)

    def __call__(self, discount: Tensor) -> Tensor:
        """A termination stays one, and an environment's own discount is not multiplied."""
        if self._is_fixed:
            return discount
        loss = (1 - discount).clamp_(max=self._stored_loss)
        return torch.addcmul(discount, 1 - self.shortening, loss).clamp_(min=0)

    @property
    def gamma(self) -> float:
        """Waits for the device."""
        return 1 - 1 / float(self._steps)

    @property
    def backups(self) -> Tensor:
        """How many transitions of `n_step` steps it spans."""
        return 1 / (self._stored_loss * self.shortening)

    def limit_to(self, steps: float) -> None:
        """Takes how far ahead the task's episodes make it worth looking."""
        self._limit = min(max(steps, SHORTEST), self._longest)

    def heed_terminations(self, discounts: Tensor) -> None:
        """Where an episode can terminate, a short horizon makes it pay to rush and fall. So one
        termination among these stored discounts lifts it to the usual one."""
        if not self._is_fixed:
            self._steps.clamp_(min=USUAL * self._stretch * (discounts == 0).any())

    def grow(self, updates: float, doubt: Tensor | None = None) -> None:
        """`doubt` is how far twin critics differ, against how far rewards do."""
        if self._is_fixed:
            return
        steps, stretch = self._steps, self._stretch
        limit = steps.clamp(min=USUAL) if self._limit is None else self._limit
        plain = ((steps / stretch).square() + self._growth * updates).sqrt().clamp(max=limit)
        if doubt is not None:
            stretch *= (AGREEMENT / doubt).clamp(0.1, 10) ** (updates / STRETCH_UPDATES)
        stretch.clamp_(min=1).clamp_(max=limit / plain)
        steps.copy_(plain * stretch)
        self.shortening.copy_((1 - (1 - 1 / steps) ** self._n_step) / self._stored_loss)

    def tensors(self) -> dict[str, Tensor]:
        own = {"steps": self._steps, "stretch": self._stretch, "shortening": self.shortening}
        return {} if self._is_fixed else own
