import os
import subprocess
import sys

import pytest

SCRIPT = """
from repertory.roles.worker import Worker
Worker("actor", []).prepare(2)
import threadpoolctl, torch
print(*{torch.get_num_threads(), *(p["num_threads"] for p in threadpoolctl.threadpool_info())})
"""


@pytest.mark.slow
@pytest.mark.parametrize("inherited", [{}, {"OMP_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "64"}])
def test_a_worker_sets_its_own_thread_count_whatever_it_inherits(inherited):
    env = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    command = [sys.executable, "-c", SCRIPT]
    assert subprocess.check_output(command, env=env | inherited, text=True, timeout=100) == "2\n"
