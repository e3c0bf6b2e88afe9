"""Runs that learn from logged data, alone and then live."""

import os
import shutil
import signal

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import repertory
from benchmarks.runs import summary
from repertory import InputError
from repertory.cli import main
from repertory.store.journal import read_journal
from tests.system.support import SMALL, start

pytestmark = pytest.mark.slow

STEPS = 6000


class Dial(gym.Env):
    """One step, which pays more the higher the dial is set. Past 0.5, or at choice 3, it breaks."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(4) if discrete else spaces.Box(-1, 1, (1,))
        self.unit = 4 if discrete else 1

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype("f"), {}

    def step(self, action):
        level = np.sum(action) / self.unit
        return np.zeros(2, "f"), float(level if level <= 0.5 else -5), True, False, {}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    return tmp_path / "store"


def logs(discrete=False, with_env=True):
    """They never show it break, so values rise without end beyond them. Twenty steps make an
    episode, since each takes Minari a while."""
    rng, env = np.random.default_rng(0), Dial(discrete)
    mostly_low = rng.choice(3, STEPS, p=[0.6, 0.3, 0.1])
    actions = mostly_low if discrete else rng.uniform(-0.3, 0.3, STEPS)
    steps = {
        "observation": rng.uniform(-1, 1, (STEPS, 2)),
        "action": actions,
        "reward": actions / env.unit,
        "terminated": np.arange(STEPS) % 20 == 19,
    }
    given = {"env": dial(discrete)} if with_env else {"action_space": env.action_space}
    repertory.create_dataset("dial-v0", steps, **given)
    return "dial-v0"


def train(run_dir, name, updates=1500, **sections):
    config = repertory.Config(
        offline={"datasets": name, "updates": updates},
        run={"dir": run_dir, "inline": True},
        algo={"hidden": 16, "batch_size": 64, "n_step": 1, "gamma": 0.1},
    )
    return repertory.train(config.replace(**sections), quiet=True)


def dial(discrete=False):
    return {"id": f"{__name__}:Dial", "kwargs": {"discrete": discrete}}


@pytest.mark.parametrize("name", ["sac", "td3", "d4pg"])
def test_it_beats_cloning_and_stays_where_the_logs_have_been(tmp_path, name):
    dataset, algo = logs(), {"name": name}
    result = train(tmp_path / "own", dataset, env=dial(), algo=algo)
    assert (result.env_steps, result.updates) == (0, 1500) and 0.1 < result.eval_return < 0.5
    if name == "sac":
        assert abs(train(tmp_path / "bc", dataset, env=dial(), algo="bc").eval_return) < 0.05
        free = train(tmp_path / "free", dataset, env=dial(), algo=algo | {"conservatism": 0})
        assert free.eval_return == -5


def test_with_discrete_actions_it_takes_the_best_logged_one_and_cloning_the_usual(tmp_path):
    dataset, env = logs(discrete=True), dial(discrete=True)
    assert train(tmp_path / "own", dataset, env=env).eval_return == 0.5
    assert train(tmp_path / "bc", dataset, env=env, algo="bc").eval_return == 0


def test_with_no_environment_it_reports_errors_and_resumes_and_exports(tmp_path, store, capsys):
    dataset, run_dir = logs(with_env=False), tmp_path / "run"
    given = [f"--run-dir={run_dir}", "--inline"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", "--dataset", dataset, "--updates", "600", *given, *SMALL.split()])
    assert "there is no return to report" in capsys.readouterr().out
    figures = summary(run_dir)
    assert figures["eval_return"] is None and figures["learning"]["held_out_td_error"] > 0
    # No policy can be nearer to uniform actions than their deviation.
    assert 0.16 < figures["learning"]["held_out_action_distance"] < 0.4
    shutil.rmtree(store)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", "--resume", "--updates", "900", *given])
    assert summary(run_dir)["updates"] == 900
    policy, obs = repertory.load_policy(run_dir), np.float32([[0.1, 0.2]])
    repertory.export_onnx(policy, path := tmp_path / "policy.onnx")
    (exported,) = onnxruntime.InferenceSession(path).run(None, {"obs": obs})
    np.testing.assert_allclose(exported, policy.act_batch(obs), atol=1e-5)
    with pytest.raises(InputError, match="--env"):
        repertory.evaluate(policy)
    assert repertory.evaluate(repertory.load_policy(run_dir, env=dial())).mean_return > 0


def test_it_goes_live_inline_on_the_environment_that_its_data_name(tmp_path):
    steps = {"observation": np.zeros((200, 3)), "action": np.zeros(200), "reward": np.ones(200)}
    repertory.create_dataset("still-v0", steps, env="Pendulum-v1", truncate=True)
    assert train(tmp_path / "run", "still-v0", 10, run={"env_steps": 64}).env_steps == 64


def test_a_resume_takes_it_live_from_the_offline_policy(tmp_path):
    offline = train(tmp_path / "run", logs(), env=dial())
    live = repertory.train(
        run={"dir": offline.run_dir, "resume": True, "inline": True, "env_steps": 8000}, quiet=True
    )
    assert live.env_steps == 8000 and live.updates > 1500
    assert live.curves.evaluations.returns[-4:].min() > 0.85 * offline.eval_return
    assert live.curves.episodes.returns[0] > -1  # Random play earns −1.4.


def test_a_sweep_compares_offline_runs(tmp_path, capsys):
    arguments = ["--dataset", logs(with_env=False), "--updates", "300", *SMALL.split()]
    varied = ["--env", dial()["id"], "--vary", "algo.conservatism=1,10", "--seeds", "0"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["sweep", *arguments, *varied, "--inline", "--run-dir", str(tmp_path / "sweep")])
    assert len(repertory.compare(tmp_path / "sweep")) == 2


def test_a_set_too_large_for_memory_is_refused_with_both_figures(tmp_path, monkeypatch):
    monkeypatch.setattr("repertory.logged.available_bytes", lambda: 100_000)
    with pytest.raises(InputError, match=r"dial-v0.* about 0.7 MB .* has 0.1 MB"):
        train(tmp_path / "run", logs(with_env=False))


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"offline": {"updates": None}}, "--dataset needs --updates"),
        ({"algo": "bc", "run": {"env_steps": 100}}, "bc only copies logged actions"),
        ({"replay": {"demos": "dial-v0"}}, "cannot go with --demos"),
        ({"run": {"env_steps": 100}}, "go live, which inline needs an --env"),
        ({"env": "Pendulum-v1"}, "its spaces differ"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, sections, words):
    with pytest.raises(InputError, match=words):
        train(tmp_path / "run", logs(with_env=False), **sections)


@pytest.mark.ray
def test_on_ray_it_outlives_its_learner_and_then_starts_actors(tmp_path):
    arguments = f"--dataset {logs()} --env {dial()['id']} --updates 1e9 --env-steps 3000 {SMALL}"
    with start(tmp_path / "run", f"{arguments} --set checkpoint.every_s=1") as run:
        status = run.until(lambda status: status["updates"] > 1000)
        assert not (status["env_steps"] or run.pids("actor"))
        os.kill(run.pids("learner")[0], signal.SIGKILL)
        run.until(lambda status: status["restarts"]["learner"])
        run.until_learning()
        updates = run.stop()["updates"] + 500
    with start(tmp_path / "run", f"--resume --updates {updates}") as run:
        assert 3000 <= run.finish()["env_steps"] < 3100 and "Going live" in run.output
    scored = [r for r in read_journal(tmp_path / "run/metrics.jsonl") if "eval_return" in r]
    assert (updates, 0) in [(r["updates"], r["env_steps"]) for r in scored]
