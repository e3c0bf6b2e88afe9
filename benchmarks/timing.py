"""Compares rates within one run."""

import statistics
import time
from collections.abc import Callable

ROUNDS, ROUND_S = 9, 0.4


def repeat(function: Callable[[], object], times: int) -> None:
    for _ in range(times):
        function()


def cpu_timed(run: Callable[[int], object]) -> Callable[[int], float]:
    """A contender that counts its CPU time, and not the clock's."""

    def timed(units: int) -> float:
        started = time.process_time()
        run(units)
        return time.process_time() - started

    return timed


def rates(contenders: dict[str, Callable[[int], object]], warm_up: int = 32) -> dict[str, float]:
    """Each contender does as many units of work as it is told. Returns median units per second.

    They take turns, so that drift hits all alike. One that returns a float has timed itself.
    """

    def rate(run: Callable[[int], object], units: int) -> float:
        started = time.perf_counter()
        own_s = run(units)
        return units / (own_s if isinstance(own_s, float) else time.perf_counter() - started)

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
