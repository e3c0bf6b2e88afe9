"""The learning rates and the Polyak rates, as tensors, so that a recorded update follows them."""

import torch
from torch import Tensor

from repertory.learner.settings import AlgorithmSettings
from repertory.learner.trainable import Follower, Trainable

# The setting that gives each of these parts its learning rate. Any other has `lr`.
_OWN_RATES = {"critic": "critic_lr", "encoder": "critic_lr", "log_temperature": "temperature_lr"}


class Rates:
    """Each optimiser keeps the learning rate that it was built with, and gets a factor on that."""

    def __init__(self, settings: AlgorithmSettings, device: torch.device) -> None:
        self._first = self._settings = settings
        self._factors = {key: torch.ones((), device=device) for key in ("lr", *_OWN_RATES.values())}
        self._tau = torch.full((), settings.tau, device=device)
        self.average = torch.full((), settings.average_rate, device=device)
        self.lr = settings.lr

    def govern(self, name: str, part: Trainable | Follower) -> None:
        if isinstance(part, Trainable):
            part.lr_factor = self._factors[_OWN_RATES.get(name, "lr")]
        elif not isinstance(part.rate, Tensor) and part.rate == self._first.tau:
            part.rate = self._tau

    def follow_settings(self, settings: AlgorithmSettings) -> None:
        """All but `tau` follow at the next `follow_run`."""
        self._settings = settings
        self._tau.fill_(settings.tau)

    def follow_run(self, share_left: float, policy_updates: float, caution: float) -> None:
        now = self._settings
        last = now.lr if now.final_lr is None else now.final_lr
        self.lr = last + (now.lr - last) * share_left
        for key, factor in self._factors.items():
            factor.fill_(self.lr / now.lr * _rate(now, key) / _rate(self._first, key))
        # Actors would otherwise trail the learner by ever more of their own transitions.
        share = now.average_share * (caution if getattr(now, "conservatism", 0) else 1)
        self.average.fill_(1 / max(share * policy_updates, 1 / now.average_rate))


def _rate(settings: AlgorithmSettings, key: str) -> float:
    return float(getattr(settings, key, None) or settings.lr)
