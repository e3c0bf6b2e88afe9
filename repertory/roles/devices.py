"""Whether the learner gets a GPU. Plans and sweeps ask here too, so that they agree with it.

As a program, it prints the free bytes of each of the first N cards, or 0 for one that is unusable.
"""

import sys

import torch

from repertory.learner.probe import gpu_problem
from repertory.machine import has_card
from repertory.protos.support.errors import InputError, warn_once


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
    return gpu_problem(device)


def main(most: int) -> None:
    devices = [f"cuda:{index}" for index in range(min(most, torch.cuda.device_count()))]
    print(*(0 if _problem(each) else torch.cuda.mem_get_info(each)[0] for each in devices))


if __name__ == "__main__":
    main(int(sys.argv[1]))
