"""`repertory gpu`, on the emulated card. Rates mean nothing there, so some tests make them up."""

import json
import subprocess
import sys
import time

import pytest
import yaml

from repertory.config.loading import load_config
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.tuning import command, trials
from repertory.learner.tuning.trials import Finding, Trial
from repertory.protos.support.errors import RunFailedError
from tests.card import emulated_card
from tests.card.runtime import NAME, Graph

SMALL = Trial("ddpg", hidden=(8,), batch_size=8, capacity=64, timed_s=0)


@pytest.fixture
def card(monkeypatch):
    """With the trials in this process."""
    monkeypatch.setattr(command, "_answers", lambda request, deadline: trials.answers(request))
    monkeypatch.setattr("repertory.learner.learner.GPU_LAUNCH_UPDATES", 1)
    with emulated_card() as card:
        yield card


@pytest.mark.parametrize("options", [{}, {"fuse": True}, {"critic_width": 64, "bf16": True}])
def test_a_sound_trial_is_timed(card, options):
    finding = trials.run(SMALL._replace(**options))
    assert finding.fault is None and finding.rate > 0 and finding.eager_rate > 0
    assert bool(card.driver.sources) == ("fuse" in options)


def test_a_trial_finds_kernels_and_graphs_that_do_nothing(card, monkeypatch):
    card.driver.cuLaunchKernel = lambda *_: 0
    assert trials.run(SMALL._replace(fuse=True)).fault == "its updates run as CUDA graphs"

    def only_the_first_time(graph, replay=Graph.replay):
        replay(graph)
        graph._calls.clear()

    monkeypatch.setattr(Graph, "replay", only_the_first_time)
    assert "differs from eager torch" in trials.run(SMALL).fault


@pytest.mark.parametrize(
    ("gain", "fails", "settings"),
    [
        (2.0, None, {"fuse": True, "bf16": True}),
        (1.05, None, {"fuse": False, "bf16": False}),
        (2.0, "dqn", {"fuse": False, "bf16": True}),
    ],
)
def test_it_recommends_what_pays(card, monkeypatch, tmp_path, capsys, gain, fails, settings):
    def run(trial):
        if trial.fuse and trial.algorithm == fails:
            raise RuntimeError("CUDA error: an illegal memory access\nCompile with more")
        return Finding(
            (100 if trial.critic_width == 1024 else 1000) * gain ** (trial.fuse + trial.bf16)
        )

    monkeypatch.setattr(trials, "run", run)
    command.tune(tmp_path / "gpu.yaml", 60)
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed) == {"learner": settings}
    assert all(
        word in printed for word in (NAME, "[512, 512]", *(f"# {name}, " for name in ALGORITHMS))
    )
    config = load_config(tmp_path / "gpu.yaml", env={"id": "CartPole-v1"})
    assert config.learner.model_dump(include=set(settings)) == settings


def test_it_fails_when_a_graph_does(card, monkeypatch):
    monkeypatch.setattr(trials, "run", lambda t: Finding(1, 1, "wrong" * (t.algorithm == "td3")))
    with pytest.raises(RunFailedError, match=r"1 of 12 checks .* td3, HalfCheetah.*: wrong"):
        command.tune(None, 60)


@pytest.mark.parametrize(
    ("ending", "limit_s", "cause"),
    [("time.sleep(200)", 2, "time limit"), ("exit(1)", 60, "crashed")],
)
def test_trials_that_hang_or_crash_lose_no_earlier_finding(monkeypatch, ending, limit_s, cause):
    script = f"import time; print('hello\\n' + {json.dumps({'rate': 5})!r}); {ending}"
    monkeypatch.setattr(command, "_PROGRAM", (sys.executable, "-uSc", script))
    first, second = command._run_all([SMALL, Trial()], time.monotonic() + limit_s).values()
    assert first == Finding(5) and cause in second.fault


@pytest.mark.slow
def test_without_a_card_it_says_so():
    arguments = [sys.executable, "-m", "repertory", "gpu"]
    ended = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert ended.stderr.startswith("error: there is no GPU to try: torch ")
