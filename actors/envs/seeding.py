"""The global generators that users' code may draw from: Python's, NumPy's and torch's."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


def seed_global_generators(rng: np.random.Generator) -> None:
    """From a new child of `rng`, whose own draws stay as they would have been."""
    for_python, for_numpy, for_torch = rng.spawn(1)[0].integers(2**32, size=3).tolist()
    random.seed(for_python)
    np.random.seed(for_numpy)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(for_torch)


@contextmanager
def global_generators_restored() -> Iterator[None]:
    """For work in the caller's own process."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
