"""Kills the driver at random moments, and checks that each `--resume` continues from the last
complete checkpoint with no process left over. Every other kill lands inside a checkpoint."""

import argparse
import random
import re
import time
from pathlib import Path
from typing import Any

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun, eventually
from repertory.store.checkpoints import latest_checkpoint

ARGUMENTS = (
    "--env Pendulum-v1 --algo td3 --actors 1 --time-limit 300 --resume "
    "--set checkpoint.every_s=0.3 --set checkpoint.replay_every_s=1"
)


def kill_during_checkpoint(run: LiveRun) -> None:
    folder, deadline = run.dir / "checkpoints", time.monotonic() + 30
    known = set(folder.glob("*.partial"))
    # No sleep: the file exists for about a millisecond.
    while not (now := set(folder.glob("*.partial"))) - known and time.monotonic() < deadline:
        known &= now
    run.process.kill()


def kill_and_resume(run_dir: Path, kills: int, seed: int) -> dict[str, Any]:
    rng, torn, cleanup_s = random.Random(seed), 0, []
    for kill in range(kills + 1):
        checkpoint = latest_checkpoint(run_dir / "checkpoints")
        with LiveRun(ARGUMENTS.split(), run_dir) as run:
            if kill == kills:
                run.until_learning()
                summary = run.stop()
            else:
                if kill % 4 == 3:
                    time.sleep(rng.uniform(3, 9))  # While Ray or the workers are starting.
                else:
                    run.until_learning()
                    time.sleep(rng.uniform(0.5, 2))
                kill_during_checkpoint(run) if kill % 2 == 0 else run.process.kill()
                killed_at = time.monotonic()
                eventually(lambda run=run: not run.processes(), 90)
                cleanup_s.append(time.monotonic() - killed_at)
                torn += kill % 2 == 0 and any((run_dir / "checkpoints").glob("*.partial"))
                if kill % 4 != 3 and run.status()["status"] != "lost":
                    raise AssertionError("the dead run is not reported as lost")
            if checkpoint and kill % 4 != 3:
                said = re.search(r"Resuming at ([\d,]+) env steps", run.output)
                if not said or said[1] != f"{checkpoint.totals.env_steps:,}":
                    raise AssertionError(f"it did not resume at {checkpoint.totals.env_steps}")
    return {
        "kills": kills,
        "inside a checkpoint": torn,
        "slowest clean-up, s": max(cleanup_s),
        "env steps": summary["env_steps"],
        "eval return": summary["eval_return"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    run_dir = scratch_run("driver-kills")
    report("driver-kills", [kill_and_resume(run_dir, args.kills, args.seed)])


if __name__ == "__main__":
    main()
