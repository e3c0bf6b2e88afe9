"""Trains on Pong for two minutes, and reports what a transition costs in the shard's process."""

import psutil

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun

SECONDS = 120


def main() -> None:
    arguments = f"pong-rainbow --time-limit {10 * SECONDS} --set replay.save=false"
    with LiveRun(arguments.split(), scratch_run("pong")) as run:
        first = run.until(lambda status: status["replay_size"] > 0)
        shard = psutil.Process(*run.pids("shard"))
        before = shard.memory_info().rss
        last = run.until(lambda status: status["wall_s"] > first["wall_s"] + SECONDS, 2 * SECONDS)
        growth = shard.memory_info().rss - before
        run.stop()
    kilobytes = growth / (last["replay_size"] - first["replay_size"]) / 1e3
    row = {"rows": last["replay_size"], "updates": last["updates"], "kB a row": kilobytes}
    report("atari-memory", [row])


if __name__ == "__main__":
    main()
