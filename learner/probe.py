"""Finds out whether torch can run on a GPU in this process."""

from contextlib import suppress
from pathlib import Path

import torch

_CARDS = Path("/proc/driver/nvidia/gpus")


def gpu_problem(device: str = "cuda") -> str | None:
    """Why it cannot, if it cannot."""
    try:
        # This says what is wrong with a driver or a build, which `is_available` keeps to itself.
        torch.cuda.init()
        # A card that is too old for this build starts well, and fails its first kernel.
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"torch {torch.__version__} cannot run on {_card_name()}: {cause}"
    return None


def _card_name() -> str:
    """From the kernel's module, which answers where CUDA does not."""
    names = set()
    with suppress(OSError):
        for file in _CARDS.glob("*/information"):
            fields = (line.partition(":") for line in file.read_text().splitlines())
            names |= {f"the {value.strip()}" for key, _, value in fields if key == "Model"}
    return " or ".join(sorted(names)) or "a GPU here"
