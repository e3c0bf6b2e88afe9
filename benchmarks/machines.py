"""What the default plan makes of 2 to 64 cores and a GPU, on the simulated driver.

The costs of a step and of an update are from real runs on one core of an EPYC. A GPU's is an aim.
"""

import logging

from benchmarks.report import report
from tests.simulation.machines import Costs, play_on

TASKS = {
    "HalfCheetah": Costs(28e-6, 330e-6, thread_gain=1.4),
    "Humanoid": Costs(260e-6, 900e-6, thread_gain=1.6),
    "2 ms a step": Costs(2e-3, 330e-6, thread_gain=1.4),
    "20 ms a step": Costs(20e-3, 330e-6, thread_gain=1.4),
    "sleeps 20 ms": Costs(20e-3, 330e-6, 0.01, 1.4),
}
GPU_UPDATE_S = 200e-6


def main() -> None:
    logging.disable()
    rows = [
        {"task": task, "cores": cores, "GPU": bool(gpu)} | play_on(cores, costs, gpu)._asdict()
        for task, costs in TASKS.items()
        for gpu in (None, GPU_UPDATE_S)
        for cores in (2, 8, 16, 64)
    ]
    report("machines", rows)


if __name__ == "__main__":
    main()
