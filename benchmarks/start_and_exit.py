"""Seconds from the command to the first update, with a tiny warm-up, and from the last update to
the exit.

Both are seen from outside, by asking the run for its status. A run that ends on its time limit
makes a last evaluation, and one that is stopped does not.
"""

import argparse
import statistics
import time
from collections import defaultdict

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun, eventually
from repertory.control.client import RunClient

ARGUMENTS = "halfcheetah-sac --set replay.warmup_rows=256"
# Long enough for the evaluator to have started, or its start would count as the exit's.
TRAINING_S = 12
ASK_EVERY_S, DEADLINE_S = 0.02, 300


def measure(ending: str) -> tuple[float, float]:
    """Returns the seconds of the start and of the exit."""
    limit_s = TRAINING_S if ending == "time limit" else DEADLINE_S
    arguments = f"{ARGUMENTS} --time-limit {limit_s}".split()
    run_dir = scratch_run("start-and-exit")
    first_seen_at: dict[int, float] = {}  # By the number of updates.
    started = time.monotonic()
    with LiveRun(arguments, run_dir) as run:
        # The learner is built by then. Asking sooner would only slow the start.
        eventually((run_dir / "config.yaml").exists, DEADLINE_S)
        client, stop_at = RunClient(str(run_dir)), time.monotonic() + TRAINING_S
        while run.process.poll() is None and (now := time.monotonic()) < started + DEADLINE_S:
            if updates := client.status()["updates"]:
                first_seen_at.setdefault(updates, time.monotonic())
            if ending == "stop" and now > stop_at:
                client.stop()
                stop_at += DEADLINE_S
            time.sleep(ASK_EVERY_S)
        exited = time.monotonic()
        last_update_at = first_seen_at[run.finish(0)["updates"]]
    return min(first_seen_at.values()) - started, exited - last_update_at


def main(rounds: int) -> None:
    seconds: dict[str, list[float]] = defaultdict(list)
    for ending in ["time limit", "stop"] * rounds:
        start_s, exit_s = measure(ending)
        seconds["command to first update"].append(start_s)
        seconds[f"last update to exit ({ending})"].append(exit_s)
    rows = [
        {"from": span, "seconds": found, "median": statistics.median(found)}
        for span, found in seconds.items()
    ]
    report("start-and-exit", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    main(**vars(parser.parse_args()))
