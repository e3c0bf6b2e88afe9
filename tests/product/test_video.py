import subprocess
import sys
from unittest.mock import Mock

import av
import numpy as np
import pytest
from gymnasium.error import DependencyNotInstalled

import repertory
from repertory.actors.envs.environments import Environments, Expected
from repertory.actors.envs.factory import make_env
from repertory.actors.settings import EnvSettings
from repertory.actors.video import Camera
from tests.system.support import ROOT, require, train_inline


def frames(path):
    with av.open(path) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def assert_moves(film):
    assert film.std() > 5
    assert np.abs(film[0].astype(int) - film[-1]).max() > 50


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)


def untrained_run(run_dir, env_id, episode_steps):
    env = {"id": env_id, "max_episode_steps": episode_steps}
    train_inline(run_dir, env=env, run={"env_steps": 8}, learner={"graphs": False})
    return run_dir


@pytest.mark.parametrize("suffix", ["mp4", "webm", "gif"])
def test_an_episode_is_filmed_frame_by_frame(tmp_path, suffix):
    policy = repertory.load_policy(untrained_run(tmp_path, "Pendulum-v1", 8))
    repertory.record_video(policy, path := tmp_path / f"new/film.{suffix}")
    assert frames(path).shape == (8, 500, 500, 3)
    assert_moves(frames(path))


def test_minatar_is_filmed_with_no_display(tmp_path):
    policy = repertory.load_policy(untrained_run(tmp_path, "MinAtar/Breakout-v1", 10))
    repertory.record_video(policy, tmp_path / "film.mp4")
    assert_moves(frames(tmp_path / "film.mp4"))


@pytest.mark.slow
def test_mujoco_is_filmed_with_no_display(tmp_path, monkeypatch):
    """In a new process, since MuJoCo chooses how to draw when it is imported."""
    require(library="OSMesa")
    envs = "envpool/Hopper-v5", "dm_control/pendulum-swingup", "Hopper-v5"
    runs = [untrained_run(tmp_path / str(number), env, 4) for number, env in enumerate(envs)]
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    script = """
import sys
from repertory.cli import main
for run in sys.argv[1:]:
    try:
        main(["eval", run, "--episodes", "1", "--video", f"{run}/film.mp4"])
    except SystemExit as stop:
        assert stop.code == 0
"""
    command = [sys.executable, "-c", script, *runs]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    for run in runs:
        assert_moves(frames(run / "film.mp4"))


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (DependencyNotInstalled("pygame is not installed"), "Run: pip install"),
        (RuntimeError("no OpenGL library is loaded: see mujoco's docs"), "needs libosmesa6"),
        (ImportError("Unable to load EGL library"), "needs libosmesa6"),
        (ValueError("a single mujoco camera is missing"), "camera is missing$"),
    ],
)
def test_a_failure_to_draw_gets_the_advice_that_fits_it(error, advice, monkeypatch):
    monkeypatch.setattr(Environments, "render", Mock(side_effect=error))
    settings, rng = EnvSettings(id="Pendulum-v1"), np.random.default_rng(0)
    with pytest.raises(repertory.InputError, match=advice):
        Camera(settings, rng, 1, Expected(Environments(settings, 1, rng).spec, "the run"))


def test_the_camera_follows_a_mujoco_robot():
    env = make_env(EnvSettings(id="HalfCheetah-v5"), render_mode="rgb_array").unwrapped
    assert env.model.camera(env.mujoco_renderer.camera_id).name == "track"


def test_the_evaluator_films_the_observation_of_an_env_that_does_not_draw(tmp_path):
    env = {"id": "tests.envs:Film", "kwargs": {"side": 17, "length": 6}}
    filming = {"video_every_s": 1e-6, "video_steps": 4}
    result = train_inline(tmp_path, env=env, eval=filming, learner={"graphs": False})
    films = sorted((tmp_path / "videos").iterdir())
    assert [int(film.stem) for film in films] == result.curves.evaluations.env_steps.tolist()
    assert frames(films[0]).shape == (4, 272, 272, 3)


def test_an_env_with_nothing_to_show_is_refused_before_training(tmp_path):
    with pytest.raises(repertory.InputError, match=r"cannot film .* draws nothing"):
        train_inline(tmp_path / "run", eval={"video_every_s": 60})
    assert not (tmp_path / "run").exists()
