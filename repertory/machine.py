"""What the defaults may know of the machines that a run will use."""

import os
from pathlib import Path
from typing import NamedTuple

from repertory.replay_server.memory import available_bytes

# A sweep gives each of its runs the same number of bytes by this, so that their defaults agree.
MEMORY_SHARE_VARIABLE = "REPERTORY_MEMORY_SHARE"


class Machine(NamedTuple):
    has_gpu: bool = False
    # Unknown on a cluster, where replay is not on the driver's node.
    free_bytes: int | None = None


def this_machine() -> Machine:
    return Machine(_has_gpu(), int(os.environ.get(MEMORY_SHARE_VARIABLE) or available_bytes()))


def _has_gpu() -> bool:
    # Importing torch would cost the driver seconds on every machine that has no NVIDIA driver.
    if not any(Path(name).exists() for name in ("/dev/nvidiactl", "/dev/dxg")):
        return False
    import torch

    return torch.cuda.device_count() > 0
