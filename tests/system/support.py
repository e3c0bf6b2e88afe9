import os
import shutil
import signal
import subprocess
from ctypes.util import find_library
from pathlib import Path

import numpy as np
import pytest

import repertory
from benchmarks.runs import COMMAND, LiveRun
from repertory.learner.algorithms import ALGORITHMS
from repertory.protos.data import concatenate
from repertory.store.replay_files import read_batches, read_manifest

ROOT = Path(__file__).parents[2]
LIVE_ALGORITHMS = [name for name in ALGORITHMS if name != "bc"]
# So that `tests.envs` can be imported from any directory.
IMPORTS = {"PYTHONPATH": str(ROOT)}
SMALL = "--set algo.hidden=16 --set algo.batch_size=32 --set replay.warmup_rows=200"
COUNTER = f"--env tests.envs:Counter --algo td3 {SMALL}"
# For a run that only has to stay alive: it leaves the cores to others.
SLOW_COUNTER = f"{COUNTER} --set env.kwargs.sleep_s=0.01"


def cli(*arguments, env=None, **options):
    environment = os.environ | IMPORTS | (env or {})
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=environment, **options
    )


def start(run_dir, arguments, *more, env=None, **popen):
    # Only a test with that mark is held to a sealed network.
    assert "inline" in arguments or os.environ["TEST_IS_MARKED_RAY"], "give it pytest.mark.ray"
    return LiveRun([*arguments.split(), *more], run_dir, env=IMPORTS | (env or {}), **popen)


def train_inline(run_dir, on_evaluation=None, **sections):
    config = repertory.Config(
        run={"dir": run_dir, "inline": True, "env_steps": 1024},
        env={"id": "tests.envs:Counter"},
        algo={"hidden": (16,), "batch_size": 32},
        replay={"warmup_rows": 200},
        pacing={"samples_per_insert": 2},
        eval={"episodes": 2},
    )
    return repertory.train(config.replace(**sections), on_evaluation=on_evaluation, quiet=True)


def saved_rows(run_dir):
    """Those of the last save, shard by shard, with a column `priority` if they have any."""
    folder = run_dir / "checkpoints"
    segments = [segment for part in read_manifest(folder).parts for segment in part.segments]
    return concatenate(
        [
            batch.rows | ({} if batch.priorities is None else {"priority": batch.priorities})
            for batch in read_batches(folder, segments)
        ]
    )


def assert_counters_are_whole(rows, length=5):
    """Each counter env's steps are there from its first on, once each. Returns their counts."""
    obs, counts = rows["obs.vector"].astype(int), {}
    for identity in np.unique(obs[:, 2]):
        own = obs[obs[:, 2] == identity]
        np.testing.assert_array_equal(np.sort(own[:, 0] * length + own[:, 1]), np.arange(len(own)))
        counts[int(identity)] = len(own)
    np.testing.assert_array_equal(rows["next_obs.vector"][:, 1] - obs[:, 1] > 0, True)
    return counts


def _is_real_root():
    """Under scripts/sealed, any user looks like root, but owns just one user id."""
    return os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[2] != "1"


def require(*programs, root=False, library=None):
    """CI installs everything, so there a missing program is a failure."""
    missing = [
        name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    ]
    missing += ["root"] if root and not _is_real_root() else []
    missing += [f"lib{library}"] if library and not find_library(library) else []
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def survive_kills_and_resume(run_dir, arguments):
    """Kills an actor, a shard and the learner of a run on Ray. Returns both invocations' output."""
    arguments += " --actors 1 --time-limit 200 --set checkpoint.replay_every_s=1"
    with start(run_dir, arguments) as run:
        for role in "actor", "shard", "learner":
            run.until_learning()
            os.kill(run.pids(role)[0], signal.SIGKILL)
            run.until(lambda status, role=role: status["restarts"][role])
        rows = run.until_learning()["rows"]
        run.until(lambda status: status["rows"] > rows)
        stopped, output = run.stop(), run.output
    assert sum(stopped["restarts"].values()) == 3
    with start(run_dir, "--resume") as run:
        assert run.until_learning()["updates"] > stopped["updates"]
        assert run.stop()["replay_size"] >= stopped["replay_size"] > 0
        return output, run.output
