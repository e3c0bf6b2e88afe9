"""Whole inline runs: what they store, and how they end."""

import json
import signal

import numpy as np
import pytest

import repertory
from repertory import InputError, RunFailedError
from repertory.learner.algorithms import ALGORITHMS
from repertory.store.checkpoints import latest_checkpoint
from repertory.store.journal import read_journal
from tests.system.support import (
    COUNTER,
    LIVE_ALGORITHMS,
    assert_counters_are_whole,
    cli,
    saved_rows,
    start,
    train_inline,
)


@pytest.mark.parametrize("name", LIVE_ALGORITHMS)
def test_one_seed_gives_the_same_bits(tmp_path, name):
    discrete = ALGORITHMS[name].algorithm.actions != "continuous"
    env = {"id": "CartPole-v1" if discrete else "Pendulum-v1"}
    for folder, seed in ("a", 0), ("b", 0), ("c", 1):
        train_inline(
            tmp_path / folder,
            run={"seed": seed},
            env=env,
            algo={"name": name},
            replay={"shards": 2},
        )
    for file in "policy.safetensors", "best.safetensors":
        a, b, c = ((tmp_path / folder / file).read_bytes() for folder in "abc")
        assert a == b != c


def test_every_env_and_every_resume_has_a_stream_of_its_own(tmp_path):
    def identities(folder, **run):
        train_inline(tmp_path / folder, run=run, actors={"count": 2, "envs": 2})
        return set(assert_counters_are_whole(saved_rows(tmp_path / folder)))

    first, again, other = identities("a"), identities("b"), identities("c", seed=1)
    assert first == again
    assert len(first | other) == 8
    assert len(identities("a", resume=True, env_steps=2048)) == 8


def test_the_run_directory_holds_what_the_docs_say(tmp_path):
    result = train_inline(tmp_path)
    names = {path.name.split(".tfevents")[0] for path in tmp_path.iterdir()}
    assert names == {
        *("config.yaml", "metrics.jsonl", "events.out", "checkpoints", "summary.json"),
        "episodes.jsonl",
        *("policy.safetensors", "best.safetensors", "token", "lock", "repertory-run.json"),
    }
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["status"], summary["algo"], summary["device"]) == ("finished", "sac", "cpu")
    assert summary["env_steps"] == summary["replay_size"] == result.env_steps == 1024
    assert summary["eval_return"] == result.eval_return == 5
    assert result.updates * 32 / (1024 - 200) == pytest.approx(2, rel=0.06)
    assert (tmp_path / "token").stat().st_mode & 0o777 == 0o600
    assert read_journal(tmp_path / "metrics.jsonl")[-1]["env_steps"] == 1024


BASE = {
    # Long enough to learn from rows that the policy chose, in episodes longer than a window.
    "run": {"env_steps": 3072},
    "env": {"kwargs": {"length": 7}},
    "algo": {"name": "d3pg"},
    "exploration": {"kind": "ou", "final_scale": 0.1},
    "replay": {"prioritized": True},
}


def weights_of(run_dir, **sections):
    train_inline(run_dir, **BASE | sections)
    return repertory.load_policy(run_dir).stored.weights.arrays


@pytest.fixture(scope="module")
def base_weights(tmp_path_factory):
    return weights_of(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize(
    "sections",
    [
        {"algo": {"gamma": 0.5}},
        {"algo": {"n_step": 2}},
        {"algo": {"segments": True}},
        {"algo": {"standardize_rewards": True}},
        {"exploration": {"kind": "pink"}},
        {"exploration": {"scale": 0.5}},
        {"exploration": {"final_scale": 0.5}},
        {"exploration": {"scale_range": (0.1, 0.2)}},
        {"exploration": {"ou_theta": 0.5}},
        {"exploration": {"decay_env_steps": 10}},
        {"exploration": {"blend_env_steps": 10_000}},
        {"exploration": {"random_warmup": False}},
        {"replay": {"prioritized": False}},
        {"replay": {"alpha": 1}},
        {"pacing": {"samples_per_insert": None}},
    ],
    ids=str,
)
def test_settings_outside_the_learner_reach_the_run(tmp_path, base_weights, sections):
    changed = weights_of(tmp_path, **{k: BASE.get(k, {}) | v for k, v in sections.items()})
    assert any(not np.array_equal(base_weights[name], changed[name]) for name in changed)


def test_stop_return_needs_two_evaluations_of_the_same_weights(tmp_path):
    reports = []
    result = train_inline(tmp_path, reports.append, run={"env_steps": None, "stop_return": 5})
    assert (result.status, len(reports)) == ("finished", 2)
    assert reports[0].updates == reports[1].updates


def test_a_resume_in_a_changed_env_warns_and_keeps_the_earlier_best_beside_a_fresh_one(
    tmp_path, caplog
):
    train_inline(tmp_path, env={"kwargs": {"length": 9}})
    earlier = (tmp_path / "best.safetensors").read_bytes()
    train_inline(tmp_path, run={"resume": True, "env_steps": 1280})
    assert "no longer compare" not in caplog.text
    kept = (tmp_path / "best.safetensors").read_bytes()
    train_inline(tmp_path, run={"resume": True, "env_steps": 2048}, env={"kwargs": {"length": 3}})
    assert "With other env.kwargs, returns no longer compare" in caplog.text
    _, record = map(json.loads, (tmp_path / "changes.jsonl").read_text().splitlines())
    assert record["changes"]["env.kwargs"] == {"from": {"length": 9}, "to": {"length": 3}}
    assert (tmp_path / record["earlier_best"]).read_bytes() == kept != earlier
    assert repertory.load_policy(tmp_path, best=True).stored.eval_return == 3


def test_a_callback_can_stop_the_run(tmp_path):
    result = train_inline(
        tmp_path, lambda report: report.env_steps > 3000, run={"env_steps": 10**6}
    )
    assert result.status == "stopped"
    assert 3000 < result.env_steps < 6000


def test_an_endless_env_ends_on_its_budget_and_says_that_evaluation_was_cut(tmp_path, caplog):
    result = train_inline(tmp_path, env={"kwargs": {"length": -1}}, eval={"max_episode_steps": 30})
    assert (result.env_steps, result.eval_return) == (1024, 30)
    assert "cut at the cap of 30 steps" in caplog.text


def test_a_non_finite_value_is_logged_with_actor_step_and_field(tmp_path, caplog):
    kwargs = {"fault": "reward", "at": 20, "once": str(tmp_path / "once")}
    train_inline(tmp_path / "run", env={"id": "tests.envs:Faulty", "kwargs": kwargs})
    assert "Actor 0 dropped an episode: env 0, step 20: the reward is NaN" in caplog.text


def test_a_failing_env_fails_the_run_with_its_traceback_and_a_checkpoint(tmp_path):
    with pytest.raises(
        RunFailedError, match=r"(?s)envs\.py.*ZeroDivisionError: the simulator broke"
    ):
        train_inline(tmp_path, env={"id": "tests.envs:Faulty", "kwargs": {"fault": "raise"}})
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "failed"
    assert latest_checkpoint(tmp_path / "checkpoints").totals.updates > 0


def test_a_non_finite_loss_keeps_the_last_good_checkpoint_and_policy(tmp_path):
    train_inline(tmp_path, algo={"name": "td3", "optimizer": "sgd"})
    good = latest_checkpoint(tmp_path / "checkpoints").learner
    with pytest.raises(RunFailedError, match="diverged"):
        train_inline(tmp_path, run={"resume": True, "env_steps": 10**5}, algo={"lr": 1e30})
    kept = latest_checkpoint(tmp_path / "checkpoints").learner
    assert all(np.array_equal(good[name], kept[name]) for name in good)
    assert np.isfinite(repertory.load_policy(tmp_path).act(np.zeros(3))).all()


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (
            {"algo": {"name": "dqn"}},
            "dqn does not fit the continuous .* td3, sac, ddpg, d3pg, d4pg",
        ),
        ({"env": {"id": "CartPole-v1"}, "algo": {"name": "td3"}}, "These do: dqn, rainbow"),
        ({"env": {"id": "CartPole-v1"}, "exploration": {"kind": "ou"}}, "These do: epsilon"),
        (
            {
                "env": {"id": "tests.envs:Match", "kwargs": {"observation": "stacked"}},
                "replay": {"capacity": 1e9},
            },
            r"needs about 56\d{3}\.\d GB .* has [\d.]+ GB available: lower replay.capacity",
        ),
        ({"run": {"init_from": "/nowhere"}}, "holds no checkpoint"),
    ],
)
def test_refused_input_leaves_no_run_behind(tmp_path, sections, message):
    with pytest.raises(InputError, match=message):
        train_inline(tmp_path / "run", **sections)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_run_and_sets_the_exit_status(tmp_path, request, number):
    # Under nohup the run would inherit an ignored SIGHUP, and rightly keep it so.
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous))
    with start(tmp_path, f"{COUNTER} --inline --time-limit 100") as run:
        updates = run.until_learning()["updates"]
        if number == signal.SIGINT:
            refused = cli("train", *COUNTER.split(), "--inline", "--resume", "--run-dir", tmp_path)
            assert (refused.returncode, "in use by a live run" in refused.stderr) == (2, True)
        run.process.send_signal(number)
        assert run.process.wait(30) == 128 + number
        assert run.status()["reason"] == f"received {number.name}"
    assert latest_checkpoint(tmp_path / "checkpoints").totals.updates >= updates


@pytest.mark.parametrize(
    ("kernels", "graphs", "said"),
    [
        ("", True, "kernels compiled for"),
        ("torch", True, "torch's kernels, as REPERTORY_KERNELS asks"),
        ("", False, "eager torch"),
    ],
)
def test_a_run_says_how_its_updates_run(tmp_path, caplog, monkeypatch, kernels, graphs, said):
    monkeypatch.setenv("REPERTORY_KERNELS", kernels)
    with caplog.at_level("INFO", "repertory"):
        assert train_inline(tmp_path, learner={"graphs": graphs}).updates
    assert f"Updates run as {said}" in caplog.text


@pytest.mark.parametrize(("v_min", "falls"), [(-9000, True), (1000, False)])
def test_pessimism_falls_only_where_values_are_below_the_returns(tmp_path, v_min, falls):
    algo = {"name": "sac", "atoms": 11, "v_min": v_min, "v_max": v_min + 1000}
    train_inline(tmp_path, env={"id": "Pendulum-v1", "max_episode_steps": 10}, algo=algo)
    shares = [r["pessimism"] for r in read_journal(tmp_path / "metrics.jsonl") if "pessimism" in r]
    assert (shares[-1] < 1) == falls
