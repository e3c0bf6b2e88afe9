"""Real shards in processes of their own, and HalfCheetah-sized transitions to fill them."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import psutil

from benchmarks.runs import COMMAND
from repertory.learner.tuning.made_up import HALF_CHEETAH
from repertory.protos.data import Rows, blank_rows
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink

ACCESS = Access("benchmark")


def cheetah_rows(count: int) -> Rows:
    rng = np.random.default_rng(0)
    blank = blank_rows(HALF_CHEETAH, count)
    return {name: rng.random(column.shape, np.float32) for name, column in blank.items()}


@contextmanager
def served(command: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    """Runs a server whose first line ends with its address."""
    environment = os.environ | {"REPERTORY_TOKEN": ACCESS.token}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1], psutil.Process(server.pid)
        finally:
            server.kill()


@contextmanager
def shard(capacity: int, prioritized: bool = False) -> Iterator[tuple[RemoteLink, psutil.Process]]:
    command = [*COMMAND, "replay-server", "--port", "0", "--capacity", str(capacity)]
    with (
        served(command + ["--prioritized"] * prioritized) as (address, process),
        closing(RemoteLink(address, ACCESS)) as link,
    ):
        yield link, process
