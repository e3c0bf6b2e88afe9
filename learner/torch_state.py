"""Keeps torch's global state, which users' modules may change, apart from Repertory's networks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Float32 tensors on the CPU, with gradients. The user's own defaults come back afterwards."""
    with ExitStack() as stack:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            torch.set_default_dtype(torch.float32)
            stack.callback(torch.set_default_dtype, dtype)
        if torch.empty(0).device.type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


@contextmanager
def seeded_initializers(seed: int) -> Iterator[None]:
    """Modules draw their first weights from torch's global generator. This only borrows it."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield
