"""The interquartile mean and its bootstrap interval (Agarwal et al., 2021)."""

from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95
RESAMPLES = 50_000
_VALUES_AT_ONCE = 2**22


def interquartile_mean(scores: Sequence[float] | np.ndarray) -> np.ndarray:
    """[..., N] → [...], without the lowest and the highest quarter, each rounded down."""
    ordered = np.sort(scores, axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float]:
    """Of the interquartile mean, by percentiles. The same scores always give the same interval."""
    rng, ordered = np.random.default_rng(0), np.sort(scores)
    parts = -(-RESAMPLES * len(scores) // _VALUES_AT_ONCE)
    shape = RESAMPLES // parts, len(scores)
    means = [interquartile_mean(rng.choice(ordered, shape)) for _ in range(parts)]
    low, high = np.quantile(means, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)
