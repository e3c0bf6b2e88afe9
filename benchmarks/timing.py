"""Compares rates within one run."""

import statistics
import time
from collections.abc import Callable

ROUNDS, ROUND_S = 9, 0.4


def rates(contenders: dict[str, Callable[[int], object]], warm_up: int = 32) -> dict[str, float]:
    """Each contender does as many units of work as it is told. Returns median units per second.

    They take turns, so that drift hits all alike.
    """

    def rate(run: Callable[[int], object], units: int) -> float:
        started = time.perf_counter()
        run(units)
        return units / (time.perf_counter() - started)

    for run in contenders.values():
        run(4 * warm_up)
    sizes = {
        name: 2 * max(1, round(rate(run, warm_up) * ROUND_S / 2))
        for name, run in contenders.items()
    }
    rounds = [
        {name: rate(run, sizes[name]) for name, run in contenders.items()} for _ in range(ROUNDS)
    ]
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}
