"""An emulated CUDA card with real values, which are kept in the CPU's memory.

    with emulated_card() as card:
        total = torch.ones(3, device="cuda").sum().item()
        assert len(card.waits) == 1

It keeps CUDA's rules about devices, waits, generators and graphs, in the thread that enters it. It
has none of CUDA's kernels, rounding or timing, and all its work is done at once.
"""

from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import torch

from repertory.learner.recording import cuda, reach
from repertory.learner.recording.gpu import driver as kernel_driver
from tests.card.driver import Driver
from tests.card.memory import CUDA, Card, PythonCalls
from tests.card.runtime import Runtime


@contextmanager
def emulated_card(total_bytes=16 * 2**30):
    card = Card()
    runtime = Runtime(card, total_bytes)
    card.driver = Driver(card)
    kernels = {
        "_library": lambda: card.driver,
        "to_ptx": str,
        "_load": cache(kernel_driver._load.__wrapped__),
    }
    real_device = torch._C.TensorBase.device.__get__
    properties = {
        "device": lambda tensor: CUDA if card.holds(tensor) else real_device(tensor),
        "is_cuda": lambda tensor: card.holds(tensor),
        "is_cpu": lambda tensor: tensor.device.type == "cpu",
    }
    with ExitStack() as stack:
        patch = partial(mock.patch.object, create=True)
        for name, getter in properties.items():
            stack.enter_context(patch(torch.Tensor, name, property(getter)))
        for owner, name, value in runtime.replacements():
            stack.enter_context(patch(owner, name, value))
        # Streams and graphs are one card's.
        stack.enter_context(patch(cuda, "_shared", cuda._Shared()))
        stack.enter_context(patch(reach, "module_author", partial(_author, reach.module_author)))
        stack.enter_context(mock.patch.multiple(kernel_driver, **kernels))
        stack.enter_context(card)
        stack.enter_context(PythonCalls(card))
        yield card


def _author(module_author, module):
    """The watch on users' code must not take the card for a part of it."""
    return "us" if module.startswith(__name__) else module_author(module)
