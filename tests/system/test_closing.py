"""Every copy of an environment is closed, whatever goes wrong, as long as its process lives."""

import signal
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

from benchmarks.runs import eventually, summary
from repertory.store.checkpoints import latest_checkpoint
from tests.envs import Counter
from tests.system.support import SMALL, start, train_inline


class Licensed(Counter):
    """Holds a file that no other copy can. `faults` are such as "step 3", for copy 3's step."""

    def __init__(self, folder, copy_index, faults=(), once=False):
        super().__init__()
        self._folder, self._copy, self._faults, self._once = Path(folder), copy_index, faults, once
        self.fail_in("build")
        (self._folder / f"licence-{copy_index}").touch(exist_ok=False)

    def fail_in(self, place):
        mark = self._folder / (fault := f"{place} {self._copy}")
        if fault in self._faults and not (self._once and mark.exists()):
            mark.touch()
            raise ZeroDivisionError(fault)

    def reset(self, **arguments):
        self.fail_in("reset")
        return super().reset(**arguments)

    def step(self, action):
        self.fail_in("step")
        return super().step(action)

    def close(self):
        (self._folder / f"licence-{self._copy}").unlink(missing_ok=True)
        self.fail_in("close")


class Wrapped(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        env.fail_in("wrap")


def licences(folder):
    return sorted(file.name for file in folder.glob("licence-*"))


# The evaluator has copies 0 and 1, and the two actors have 3 to 10 and 11 to 18.
@pytest.mark.parametrize("fault", ["build 1", "build 13", "wrap 5", "reset 13", "step 5", "step 1"])
def test_an_inline_run_closes_every_copy_though_one_close_fails(tmp_path, caplog, fault):
    kwargs = {"folder": str(tmp_path), "faults": [fault, "close 0", "close 4"]}
    env = {"id": f"{__name__}:Licensed", "kwargs": kwargs, "wrappers": [f"{__name__}:Wrapped"]}
    with pytest.raises(Exception, match=fault):
        train_inline(tmp_path / "run", env=env, actors={"count": 2, "envs": 8}, eval={"envs": 2})
    assert licences(tmp_path) == []
    assert "close raised ZeroDivisionError('close 0')" in caplog.text


@pytest.mark.ray
@pytest.mark.slow
def test_workers_close_their_copies_after_errors_and_after_a_warning_to_every_process(tmp_path):
    faults = ["reset 4", "step 5", "step 1", "close 3"]
    arguments = (
        f"--env {__name__}:Licensed {SMALL} --actors 1 --time-limit 200 --set eval.envs=2 "
        "--set eval.every_env_steps=500 --set checkpoint.every_s=999"
    )
    kwargs = f"env.kwargs={{folder: {tmp_path}, once: true, faults: {faults}}}"
    with start(tmp_path / "run", arguments, "--set", kwargs) as run:
        eventually(lambda: all((tmp_path / fault).exists() for fault in faults))
        updates = run.until(lambda status: status["eval_return"] and status["updates"])["updates"]
        assert len(licences(tmp_path)) == 10
        for process in run.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR1)
        assert run.process.wait(30) == 128 + signal.SIGUSR1
        assert not run.processes()
    ended = summary(run.dir)
    assert (ended["reason"], licences(tmp_path)) == ("received SIGUSR1", [])
    assert ended["restarts"] == {"actor": 2, "evaluator": 1, "learner": 0, "shard": 0}
    assert latest_checkpoint(run.dir / "checkpoints").totals.updates >= updates
