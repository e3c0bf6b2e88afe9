"""Finds out whether the learner's process can use a GPU."""

import logging
import os

import torch

from repertory.protos.support.errors import InputError

logger = logging.getLogger(__name__)


def has_usable_gpu(required: bool) -> bool:
    """Without one, raises if it is `required`, and warns if there is a card that goes unused."""
    if (problem := _problem()) is None:
        return True
    if required:
        raise InputError(f"--device cuda needs 1 GPU, and {problem}")
    # Ray names the cards that it has reserved for a worker in this variable.
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        logger.warning("Learning on the CPU: %s", problem)
    return False


def _problem() -> str | None:
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no usable GPU on the learner's machine"
    try:
        # A card that is too old for this build counts as available, and fails its first kernel.
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"torch {torch.__version__} cannot run on the learner's GPU: {cause}"
    return None
