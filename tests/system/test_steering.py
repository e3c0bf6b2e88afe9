"""Real runs that are steered: from a callback, from another process, and across a resume."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import repertory
from benchmarks.runs import eventually, summary
from repertory.config.files import read_config
from repertory.store.journal import read_journal
from tests.outside.test_runs import join  # noqa: F401
from tests.system.support import SMALL, cli, start, train_inline

DIAL = "tests.steered_envs:Dial"
OFTEN = {"eval": {"every_env_steps": 256}, "run": {"env_steps": 2048}}


def returns(run_dir, phase):
    episodes = repertory.load_episodes(run_dir)
    return episodes["return"][episodes["phase"] == phase]


@pytest.mark.parametrize("env", [DIAL, "tests.steered_envs:dials"])
def test_a_callback_changes_the_task_and_the_same_command_resumes_with_it(tmp_path, env):
    def advance(report):
        assert pickle.loads(pickle.dumps(report)) == report
        assert "run" not in dataclasses.asdict(report)
        if report.env_steps > 700:
            report.run.set({"env.attributes.level": np.float32(3)}, algo={"lr": 1e-4})

    first = {"id": env, "attributes": {"level": 2}}
    assert train_inline(tmp_path, advance, env=first, **OFTEN).eval_return == 12
    played = returns(tmp_path, "training")
    assert (played[0], played[-1], (np.diff(played) < 0).sum() < 10) == (8, 12, True)
    (change,) = map(json.loads, (tmp_path / "changes.jsonl").read_text().splitlines())
    assert change["changes"]["env.attributes"] == {"from": {"level": 2}, "to": {"level": 3}}
    assert repertory.load_policy(tmp_path / change["earlier_best"]).stored.eval_return == 8
    assert summary(tmp_path)["learning"]["lr"] <= 1e-4
    marks = repertory.plot(tmp_path).axes[0].collections[-1].get_segments()
    assert [line[0, 0] for line in marks] == [change["env_steps"]]

    again = {"env_steps": 2560, "resume": True}
    assert train_inline(tmp_path, env=first, run=again).eval_return == 12
    other = {"id": env, "attributes": {"level": 5}}
    assert train_inline(tmp_path, env=other, run=again | {"env_steps": 3072}).eval_return == 20


def test_evaluation_is_held_at_the_final_task(tmp_path):
    def advance(report):
        report.run.set("env.attributes.level=2")

    held = {"attributes": {"level": 9}, "every_env_steps": 256}
    train_inline(tmp_path, advance, env=DIAL, eval=held)
    assert (set(returns(tmp_path, "evaluation")), returns(tmp_path, "training")[-1]) == ({36}, 8)
    assert not list(tmp_path.glob("best-*"))
    assert repertory.evaluate(repertory.load_policy(tmp_path)).mean_return == 36


def test_an_attribute_that_the_environment_lacks_is_refused_at_the_start(tmp_path):
    with pytest.raises(repertory.InputError, match=r"has no levle\. Did you mean level"):
        train_inline(tmp_path, env={"id": DIAL, "attributes": {"levle": 2}})


def test_a_steered_inline_run_repeats_exactly(tmp_path):
    def steer(report):
        report.run.set(exploration={"kind": "pink", "scale": 0.2}, algo={"tau": 0.5})
        report.run.set(pacing={"samples_per_insert": 6})

    for name, callback in ("a", steer), ("b", steer), ("c", None):
        train_inline(tmp_path / name, callback, env="Pendulum-v1", **OFTEN)
    a, b, c = (returns(tmp_path / name, "evaluation").tolist() for name in "abc")
    assert a == b != c


def test_each_task_is_learned_scored_and_shown_whatever_its_units(tmp_path):
    env = {"id": "tests.steered_envs:Chores", "task_key": "job"}
    sizes = {"run": {"env_steps": 4000}, "pacing": {"samples_per_insert": 32}}
    result = train_inline(tmp_path, env=env, **sizes)
    tasks = summary(tmp_path)["eval_tasks"]
    assert {name: own["success_rate"] for name, own in tasks.items()} == {"cheap": 1, "dear": 1}
    assert result.eval_return == pytest.approx(np.mean([t["return"] for t in tasks.values()]))
    assert repertory.evaluate(repertory.load_policy(tmp_path)).tasks.keys() == tasks.keys()
    assert len(repertory.load_task_curves(tmp_path)["task/cheap/return"].episodes.returns)
    assert "success by task" in [axes.get_ylabel() for axes in repertory.plot(tmp_path).axes]
    chunk = next(repertory.load_replay(tmp_path))
    assert (chunk["task"] == np.where(chunk["obs"][:, 0] > 0, "dear", "cheap")).all()


def test_the_figures_of_countless_tasks_are_bounded(tmp_path):
    train_inline(tmp_path, env={"id": "tests.steered_envs:Countless", "task_key": "job"})
    assert len(summary(tmp_path)["episode_tasks"]) == 65
    keys = {key for record in read_journal(tmp_path / "metrics.jsonl") for key in record}
    assert sum("_task/" in key for key in keys) <= 2 * 65


def steer_through_a_kill(run_dir, arguments, on_start=lambda: None):
    arguments += f" --env {DIAL} {SMALL} --time-limit 200 --set eval.every_env_steps=500"
    arguments += " --set env.attributes.level=2 --set env.info_sums=cost --resume"
    with start(run_dir, arguments) as run:
        run.until_learning()
        on_start()
        handle = repertory.connect(run_dir)
        assert cli("set", run_dir, "env.attributes.level=3").returncode == 0
        run.until(lambda s: s["episode_return"] == s["eval_return"] == 12)
        handle.pause()
        assert handle.status()["status"] == summary(run_dir)["status"] == "paused"
        handle.set(algo={"lr": 1e-4})
        assert read_config(run_dir / "config.yaml").values["algo.lr"] == 1e-4
        eventually(lambda: (run_dir / "policy.safetensors").exists())
        assert cli("continue", run_dir).returncode == 0
        assert run.until_learning()["episode_info"] == {"cost": 8}
    with start(run_dir, arguments) as run:
        status = run.until(lambda s: s["episode_return"] and s["learning"])
        assert (status["episode_return"], status["learning"]["lr"] <= 1e-4) == (12, True)
        repertory.connect(run_dir).stop()
        run.finish()


@pytest.mark.slow
def test_another_process_steers_an_inline_run(tmp_path):
    steer_through_a_kill(tmp_path, "--inline")


@pytest.mark.slow
@pytest.mark.ray
def test_another_process_steers_a_run_on_ray_and_its_outside_actors(tmp_path, join):  # noqa: F811
    def join_two():
        join(tmp_path), join(tmp_path, "--evaluate")
        eventually(lambda: len(repertory.connect(tmp_path).status()["outside_actors"]) == 2)

    steer_through_a_kill(tmp_path, "--actors 1", join_two)
