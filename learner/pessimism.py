"""How far the lower of two critics counts over their mean, which can follow the critics' bias."""

import torch
from torch import Tensor

from repertory.learner.settings import AlgorithmSettings

# From one end to the other. Values take some thousands of updates to show a change.
SWING_UPDATES = 20_000


class Pessimism:
    """`share` is 1 for clipped double Q-learning, and 0 for the critics' mean.

    The lower value holds back overestimates, but at each step of the horizon it also takes value
    from what has seldom been tried. So under `algo.pessimism: auto` the share starts at 1, falls
    while Q is below the returns that really followed, and rises while it is above.
    """

    def __init__(self, settings: AlgorithmSettings, device: torch.device) -> None:
        given = getattr(settings, "pessimism", 1)
        self.adapts = given == "auto"
        self.share = torch.full((), 1.0 if self.adapts else float(given), device=device)

    def follow(self, bias: Tensor, updates: int) -> None:
        """Only the sign of Q − returns counts, so their units play no part. An endless horizon
        gives no finite bias, and the share then stays."""
        self.share.add_(bias.nan_to_num(0, 0, 0).sign(), alpha=updates / SWING_UPDATES).clamp_(0, 1)

    def tensors(self) -> dict[str, Tensor]:
        return {"share": self.share}
