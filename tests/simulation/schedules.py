"""Plays the fault schedule that a seed stands for."""

import logging
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.simulation.invariants import Violation
from tests.simulation.scenarios import draw, steered
from tests.simulation.world import World

_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def play_seed(seed, verbose=False, is_steered=True):
    """Returns the world of each invocation. A failure says how to play it again."""
    worlds = []
    with tempfile.TemporaryDirectory(dir=_IN_MEMORY) as folder:
        for scenario in steered(draw(seed), seed) if is_steered else draw(seed):
            worlds.append(world := World(scenario, Path(folder), worlds[-1] if worlds else None))
            try:
                with _narrated(world, verbose):
                    world.play()
            except (Violation, Exception) as error:
                raise AssertionError(
                    f"at {world.clock.time:.2f} s: {_first(error)!r}. "
                    f"To replay it: python -m tests.simulation --seed {seed}"
                ) from error
    return worlds


def _first(error):
    """A violation ends the run, and that ending may break other invariants."""
    return _first(error.__context__) if isinstance(error.__context__, Violation) else error


@contextmanager
def _narrated(world, verbose):
    """Puts the scenario before the log, and the simulated time before each of its lines."""

    def stamp(record):
        record.msg = f"{world.clock.time:7.2f} {record.msg}"
        return True

    handlers = logging.getLogger().handlers if verbose else []
    if verbose:
        print(world.scenario, flush=True)
    for handler in handlers:
        handler.addFilter(stamp)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(stamp)
