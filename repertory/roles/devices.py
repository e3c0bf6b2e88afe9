"""The one probe of whether a GPU is usable: the learner's own.

As a program, it prints the free bytes of each of the first N cards, or 0 for one that is unusable.
"""

import sys
from contextlib import suppress
from pathlib import Path

import torch

from repertory.machine import has_card
from repertory.protos.support.errors import InputError, warn_once

_CARDS = Path("/proc/driver/nvidia/gpus")


def has_usable_gpu(required: bool) -> bool:
    """Without one, raises if it is `required`, and warns if there is a card that goes unused."""
    if (problem := _problem("cuda")) is None:
        return True
    if required:
        raise InputError(f"--device cuda needs 1 GPU, and {problem}")
    if has_card() or torch.cuda.is_available():
        warn_once(f"Learning on the CPU: {problem}")
    return False


def _problem(device: str) -> str | None:
    if not (has_card() or torch.cuda.is_available()):
        return f"torch {torch.__version__} finds no usable GPU on the learner's machine"
    try:
        # Only a kernel shows a card that is too old for this build. Its start also says what is
        # wrong with a driver, or that the build is for CPUs, which `is_available` keeps to itself.
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        return f"torch {torch.__version__} cannot run on the learner's {_card_name()}: {cause}"
    return None


def _card_name() -> str:
    """From the kernel's module, which answers where CUDA does not."""
    names = set()
    with suppress(OSError):
        for file in _CARDS.glob("*/information"):
            fields = (line.partition(":") for line in file.read_text().splitlines())
            names |= {value.strip() for key, _, value in fields if key == "Model"}
    return " or ".join(sorted(names)) or "GPU"


def main(most: int) -> None:
    devices = [f"cuda:{index}" for index in range(min(most, torch.cuda.device_count()))]
    print(*(0 if _problem(each) else torch.cuda.mem_get_info(each)[0] for each in devices))


if __name__ == "__main__":
    main(int(sys.argv[1]))
