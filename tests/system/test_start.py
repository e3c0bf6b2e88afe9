"""What keeps the start and the end of a run short."""

import os
import subprocess
import sys

import pytest

from learner.algorithms import ALGORITHMS
from tests.system.support import IMPORTS, SMALL


def imports_torch(code):
    script = f"import sys\ntry:\n  {code}\nfinally:\n  print('torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | IMPORTS,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, result.stderr
    return {"True": True, "False": False}[result.stdout.split()[-1]]


def command(arguments):
    return f"from repertory.cli import main; main({arguments.split()})"


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "import repertory, repertory.settings as s; repertory.Config(env='a', algo=s.TD3(lr=0.1))",
        command("config --env CartPole-v1"),
    ],
)
def test_settings_import_no_torch(code):
    assert not imports_torch(code)


@pytest.mark.ray
@pytest.mark.slow
def test_the_driver_of_a_ray_run_imports_no_torch(tmp_path):
    train = f"train --env Pendulum-v1 {SMALL} --env-steps 600 --run-dir {tmp_path}"
    assert not imports_torch(command(train))
    assert (tmp_path / "best.safetensors").exists()


@pytest.mark.parametrize("entry", ALGORITHMS.values(), ids=ALGORITHMS)
def test_the_registry_says_of_each_algorithm_what_its_class_does(entry):
    assert (entry.Settings, entry.actions) == (entry.algorithm.Settings, entry.algorithm.actions)
