"""Fills the replay buffer, and then measures its saves: the bytes that each writes, the learner's
rate during them and between them, and the transitions that a resume has after SIGKILL."""

import argparse
import itertools
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.noise_env import ROW_BYTES
from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun, eventually, source_of
from repertory.protos.transport import Access
from repertory.replay_server.client.links import RemoteLink
from repertory.store.replay_files import count, newest, read_batches, read_manifest

ARGUMENTS = (
    "--env benchmarks.noise_env:Noise --algo td3 --actors 1 --shards 2 --resume "
    "--set algo.hidden=64,64 --set replay.prioritized=true --set pacing.samples_per_insert=null "
    "--set eval.episodes=1 --set eval.every_env_steps=1000000000"
)
# During saves, the actor keeps a core busy and makes at most 1,000 transitions a second.
STEP_S = 0.001
POLL_S = 0.1


class Save(NamedTuple):
    started_at: float
    ended_at: float
    rows: int
    sizes: dict[str, int]


def start(run_dir: Path, *arguments: str) -> LiveRun:
    return LiveRun([*ARGUMENTS.split(), *" ".join(arguments).split()], run_dir, **source_of())


def last_save(folder: Path) -> Save:
    ended_at, manifest = (folder / "replay/manifest.json").stat().st_mtime, read_manifest(folder)
    started_at = min(part.saved_at_unix_s for part in manifest.parts)
    sizes = {name: (folder / name).stat().st_size for name in manifest.files()}
    return Save(started_at, ended_at, sum(count(part.segments) for part in manifest.parts), sizes)


def watch_saves(run: LiveRun, wanted: int, timeout_s: float) -> dict[str, Any]:
    folder, deadline = run.dir / "checkpoints", time.monotonic() + timeout_s
    saves, times, updates = [last_save(folder)], [], []
    # The first only settles the run, and the rest after the last is not measured.
    while len(saves) < wanted + 2:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {len(saves) - 1} saves in {timeout_s} s")
        has_ended = (folder / "replay/manifest.json").stat().st_mtime != saves[-1].ended_at
        updates.append(run.status()["updates"])
        times.append(time.time())
        if has_ended:
            saves.append(last_save(folder))
        time.sleep(POLL_S)

    def seconds_and_rate(spans: list[tuple[float, float]]) -> tuple[float, float]:
        seconds = float(np.diff(spans).sum())
        return seconds, float(np.diff(np.interp(spans, times, updates)).sum()) / seconds

    pairs = list(itertools.pairwise(saves[1:]))
    saving_s, during = seconds_and_rate([(new.started_at, new.ended_at) for _, new in pairs])
    _, between = seconds_and_rate([(old.ended_at, new.started_at) for old, new in pairs])
    # The save that follows the resume counts here too.
    written = sum(
        size
        for old, new in itertools.pairwise(saves)
        for name, size in new.sizes.items()
        if name not in old.sizes
    )
    new_bytes = (saves[-1].rows - saves[0].rows) * ROW_BYTES
    return {
        "replay, MB": saves[-1].rows * ROW_BYTES / 1e6,
        "new transitions a save, MB": new_bytes / (len(saves) - 1) / 1e6,
        "written / new transitions": written / new_bytes,
        "a save, s": saving_s / len(pairs),
        "updates/s between": between,
        "during / between": during / between,
    }


def kill_during_a_save(run: LiveRun) -> None:
    folder = run.dir / "checkpoints" / "replay"
    known = set(folder.iterdir())
    eventually(lambda: set(folder.iterdir()) - known, 120)
    run.process.kill()


def check_resume(run_dir: Path, settings: str) -> dict[str, Any]:
    """Each shard must hold its part's first and last transitions, under their saved numbers."""
    folder = run_dir / "checkpoints"
    parts, started = read_manifest(folder).parts, time.monotonic()
    with start(run_dir, settings, "--set checkpoint.replay_every_s=3600") as run:
        status = run.until(lambda status: len(status["shard_addresses"]) == len(parts), 600)
        resume_s, access = time.monotonic() - started, Access((run_dir / "token").read_text())
        for part, address in zip(parts, status["shard_addresses"], strict=True):
            first, last = part.segments[0].cut(0, 1), newest(part.segments, 1)[0]
            numbers = 0, count(part.segments) - 1
            with closing(RemoteLink(address, access)) as link:
                for number, saved in zip(numbers, read_batches(folder, [first, last]), strict=True):
                    rows = link.export(number, 1).result().rows
                    if not all(np.array_equal(rows.get(n), saved.rows[n]) for n in saved.rows):
                        raise AssertionError(
                            f"transition {number} of shard {address} is not the saved one"
                        )
    return {
        "transitions after SIGKILL": sum(count(p.segments) for p in parts),
        "resume, s": resume_s,
    }


def measure(run_dir: Path, megabytes: float, saves: int, every_s: float) -> dict[str, Any]:
    rows, timeout_s = round(megabytes * 1e6 / ROW_BYTES), 2 * (saves + 2) * every_s
    # The ring must not wrap, so that the transitions of two saves differ by the new ones.
    capacity = f"--set replay.capacity={rows + round(timeout_s / STEP_S)}"
    filling = f"--env-steps {rows} --set replay.warmup_rows={rows} --set actors.envs=256"
    with start(run_dir, capacity, filling, "--set learner.resident=false") as run:
        run.finish(1800)
    settings = (
        f"--env-steps 1000000000 --set env.kwargs.step_s={STEP_S} --set actors.envs=8 "
        f"--set learner.resident=auto --set checkpoint.replay_every_s={every_s}"
    )
    with start(run_dir, settings) as run:
        run.until(lambda status: status["shard_addresses"], 600)
        run.until_learning()
        figures = watch_saves(run, saves, timeout_s)
        kill_during_a_save(run)
    return figures | check_resume(run_dir, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=2000, help="of replay at the start")
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--every-s", type=float, default=10)
    args = parser.parse_args()
    run_dir = scratch_run("replay-saves").absolute()
    report("replay-saves", [measure(run_dir, args.megabytes, args.saves, args.every_s)])
    shutil.rmtree(run_dir)  # It is gigabytes.


if __name__ == "__main__":
    main()
