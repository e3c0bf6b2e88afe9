"""What is installed, and that it lives beside a user's own modules of the same names."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.system.support import ROOT, SMALL, train_inline

pytestmark = pytest.mark.slow

USERS_FILES = {
    "learner.py": "TASK = 'Pendulum-v1'\n",
    "protos/names.py": "from learner import TASK\n",
    "actors.py": "import gymnasium\nfrom protos.names import TASK\n\n"
    "def make():\n    return gymnasium.make(TASK)\n",
}
SOURCE = ["pyproject.toml", "README.md", "CHANGELOG.md", "repertory"]
SOURCE += ["learner", "actors", "replay_server", "protos"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_users_files(folder):
    for name, text in USERS_FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def as_git_url(folder):
    folder.mkdir()
    run("cp", "-a", *SOURCE, folder, cwd=ROOT)
    shutil.copy(ROOT / ".gitignore", folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in ["init"], ["add", "."], ["commit", "-m", "source"]:
        run(*git, *step, cwd=folder)
    return f"git+file://{folder}"


def built(kind, folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", folder, cwd=ROOT)
    return next(folder.iterdir())


def install(source, site):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *options, "--target", site, source)
    return {path.relative_to(site): path.read_bytes() for path in site.glob("repertory/**/*.*")}


@pytest.mark.ray
def test_every_way_to_install_gives_one_package_that_trains_beside_a_users_modules(tmp_path):
    site = tmp_path / "site"
    files = install(built("wheel", tmp_path / "wheel"), site)
    assert {path.name for path in site.iterdir() if not path.suffix} == {"repertory", "bin"}
    assert Path("repertory/learner/algorithms/sac.py") in files
    assert install(built("sdist", tmp_path / "sdist"), tmp_path / "from-sdist") == files
    assert install(as_git_url(tmp_path / "clone"), tmp_path / "from-git") == files

    work, env = write_users_files(tmp_path / "work"), os.environ | {"PYTHONPATH": str(site)}
    arguments = f"train --env actors:make --env-steps 600 --actors 1 --run-dir run {SMALL}".split()
    run(site / "bin/repertory", *arguments, cwd=work, env=env)
    code = "import actors, repertory; "
    code += "print(repertory.__file__, repertory.load_policy('run').stored.weights.updates)"
    home, updates = run(sys.executable, "-c", code, cwd=work, env=env).split()
    assert Path(home).is_relative_to(site) and int(updates)


def test_an_editable_install_exports_no_other_name(tmp_path):
    code = "from importlib.util import find_spec as find; print(*filter(find, NAMES))"
    names = repr([*SOURCE[3:], "tests", "benchmarks"])
    assert (
        run(sys.executable, "-I", "-c", code.replace("NAMES", names), cwd=tmp_path) == "repertory\n"
    )


def distributions_of(requirement, found):
    """Adds those that installing it would bring, each with the extras asked of it."""
    name = canonicalize_name(requirement.name)
    for extra in {"", *requirement.extras} - found.setdefault(name, set()):
        found[name].add(extra)
        for each in map(Requirement, metadata.requires(name) or ()):
            if not each.marker or each.marker.evaluate({"extra": extra}):
                distributions_of(each, found)
    return found


def site_with_only(extra, folder):
    """Links to what `pip install "repertory[extra]"` would install, out of all that is here."""
    folder.mkdir()
    for name in distributions_of(Requirement(f"repertory[{extra}]"), {}):
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
    return folder


STEP = "envs('{}')"
USES = {
    "mujoco": STEP.format("Hopper-v5"),
    "box2d": STEP.format("LunarLander-v3") + "; " + STEP.format("BipedalWalker-v3"),
    "atari": "envs(load_config('pong-rainbow').env)",
    "minatar": STEP.format("MinAtar/Breakout-v1"),
    "dm-control": STEP.format("dm_control/cartpole-swingup"),
    "bsuite": STEP.format("bsuite/catch"),
    "envpool": STEP.format("envpool/CartPole-v1"),
    "gymnax": STEP.format("gymnax/CartPole-v1"),
    "pettingzoo": "import pettingzoo.utils; " + STEP.format("tests.users_envs:Relay"),
    "minari": "record_dataset(load_policy(RUN), 'mine-v0', 1); "
    "Dataset('mine-v0', (p := load_policy(RUN)).env, p.stored.spec)",
    "plot": "plot(RUN).savefig('returns.png')",
    "video": "record_video(load_policy(RUN), 'film.mp4', max_steps=3)",
    "onnx": "export_onnx(load_policy(RUN), 'policy.onnx')",
    "wandb": "import wandb; wandb.init(mode='offline').finish()",
    "mlflow": "import mlflow; mlflow.MlflowClient('sqlite:///mlflow.db').create_experiment('a')",
}
PRELUDE = """
import site, sys
sys.path.append(sys.argv[3]); site.addsitedir(sys.argv[1]); RUN = sys.argv[2]
import numpy, repertory
from repertory.actors.datasets.reading import Dataset
from repertory.actors.envs.environments import Environments
def envs(env):
    Environments(repertory.Config(env=env).env, 1, numpy.random.default_rng(0)).reset()
class Names(dict):
    def __missing__(self, name):
        return globals().get(name) or getattr(repertory, name)
exec(USE, {}, Names())
"""


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    train_inline(folder, env="Pendulum-v1", run={"env_steps": 256}, learner={"graphs": False})
    return folder


def test_each_extra_is_tried():
    # The S3 test uses `aws`. Playground is large, so its test runs only where it is installed.
    extras = metadata.metadata("repertory").get_all("Provides-Extra")
    assert {*USES, "dev", "aws", "playground"} == set(extras)


@pytest.mark.parametrize("extra", USES)
def test_an_extra_alone_does_what_the_manual_says(tmp_path, pendulum, extra):
    site, code = site_with_only(extra, tmp_path / "site"), f"USE = {USES[extra]!r}{PRELUDE}"
    env = os.environ | {"MINARI_DATASETS_PATH": str(tmp_path), "PYTHONPATH": ""}
    run(sys.executable, "-S", "-c", code, site, pendulum, ROOT, cwd=tmp_path, env=env)
