"""What steering costs: how soon a change reaches a fleet, the CPU of a pause, and the episode
log."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import repertory
from benchmarks import runs
from benchmarks.report import report, scratch_run
from repertory.actors.envs.episodes import Episodes
from repertory.backends.clock import SystemClock
from repertory.config.loading import load_request
from repertory.config.resolver import resolve_setup
from repertory.driver import episode_recorder
from repertory.driver.state import RunState
from repertory.store.checkpoints import Totals
from repertory.store.directory import RunDirectory
from repertory.store.episode_log import EpisodeLog

TRAIN = "--env Pendulum-v1 --time-limit 600 --set env.wrappers=benchmarks.tasks.broken:Witness"
PAUSE_S, CHANGES = 10, 5
EPISODES, EPISODES_IN_A_REPORT = 10_000_000, 1000


def fleet(actors: int) -> dict[str, Any]:
    arguments = f"{TRAIN} --actors {actors} --set actors.envs=1 --set eval.every_env_steps=1e9"
    with runs.LiveRun(arguments.split(), scratch_run("steering"), **runs.source_of()) as run:
        run.until(lambda status: status["actors"] == actors and status["updates"], 300)
        handle = repertory.connect(run.dir)
        delays_s = [seconds_to_reach(handle, actors) for _ in range(CHANGES)]
        handle.pause()
        time.sleep(3)
        processes = run.processes()
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(PAUSE_S)
        cores = (sum(sum(each.cpu_times()[:2]) for each in processes) - before) / PAUSE_S
    return {"actors": actors, "slowest change, s": max(delays_s), "cores when paused": cores}


def seconds_to_reach(handle: repertory.RunHandle, actors: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        asked_at = time.time()
        handle.set(env={"attributes": {"mark": folder}})
        runs.eventually(lambda: len(list(Path(folder).iterdir())) >= actors)
        time.sleep(0.1)
        return max(float(each.read_text()) for each in Path(folder).iterdir()) - asked_at


def episode_log() -> dict[str, Any]:
    """In blocks as large as they get."""
    (directory := RunDirectory(scratch_run("episodes"))).path.mkdir(parents=True)
    directory.record(id="episodes")
    state = RunState(resolve_setup(load_request(env="Pendulum-v1")), Totals(), SystemClock())
    log, rng = EpisodeLog(directory.episodes), np.random.default_rng(0)
    recorder = episode_recorder.EpisodeRecorder(state, log.add)
    most = episode_recorder.MAX_EPISODES_PER_S
    began_s = time.process_time()
    for count in range(EPISODES_IN_A_REPORT, EPISODES + 1, EPISODES_IN_A_REPORT):
        returns = rng.normal(size=EPISODES_IN_A_REPORT)
        lengths = rng.integers(200, size=EPISODES_IN_A_REPORT)
        recorder.add_training(Episodes.of(returns, lengths))
        if count % (most * episode_recorder.BLOCK_S) == 0:
            recorder.flush()
            log.write()
    cores, began_at = (time.process_time() - began_s) / (EPISODES / most), time.monotonic()
    loaded = len(repertory.load_episodes(directory.path)["return"])
    figures = {"load, s": time.monotonic() - began_at, "cores to record, at the most": cores}
    return {"episodes": loaded, **figures, "MB": directory.episodes.stat().st_size / 1e6}


if __name__ == "__main__":
    report("steering", [fleet(2), fleet(64), episode_log()])
