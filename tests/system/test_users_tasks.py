"""Whole runs on users' own tasks."""

import json
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import repertory
from benchmarks.runs import summary
from examples import golf
from repertory import InputError
from repertory.cli import main
from tests import users_envs
from tests.plans import plan_for
from tests.system.support import SMALL, start, train_inline
from tests.system.test_monitoring import fetch

pytestmark = pytest.mark.slow

LEARNING = {"pacing": {"samples_per_insert": 16}, "eval": {"episodes": 100}}
PRIVILEGED = {"id": "tests.users_envs:Privileged", "critic_only": "sim", "ignore": "note"}


def task(name, **kwargs):
    return {"id": f"tests.users_envs:{name}", "kwargs": kwargs}


def test_targets_look_only_at_legal_actions(tmp_path):
    algo = {"name": "dqn", "lr": 0.01, "average_rate": 0.5}
    train_inline(tmp_path, env=task("Trap"), algo=algo, run={"env_steps": 1500}, **LEARNING)
    policy = repertory.load_policy(tmp_path)
    assert policy.q([1.0], 0) == pytest.approx(-0.99, abs=0.3)
    assert policy.act([1.0], mask=[1, 1, 0]) == 1


@pytest.mark.parametrize(("name", "env_steps"), [("Codes", 3000), ("Edge", 1500)])
def test_a_faint_sign_in_an_image_is_learned(tmp_path, name, env_steps):
    run = {"env_steps": env_steps, "stop_return": 1}
    algo = {"hidden": (64,), "batch_size": 32}
    assert train_inline(tmp_path, env=task(name), run=run, algo=algo, **LEARNING).eval_return == 1


def test_the_best_amount_is_learned_for_each_choice(tmp_path):
    mark = 0.95 * golf.best_return()
    run, algo = {"env_steps": 100_000, "stop_return": mark}, {"hidden": (64, 64), "batch_size": 128}
    result = train_inline(tmp_path, env="examples.golf:Golf", run=run, algo=algo, **LEARNING)
    assert "return reached" in result.reason


@pytest.mark.parametrize("glitch", ["observation", "reward"])
def test_one_glitch_is_named_and_does_not_stop_learning(tmp_path, glitch, caplog):
    run, algo = {"env_steps": 6000, "stop_return": -0.1}, {"lr": 0.003}
    result = train_inline(tmp_path, env=task("Aim", glitch=glitch), run=run, algo=algo, **LEARNING)
    assert result.eval_return > -0.1 and "outlier" in caplog.text


def test_what_the_task_reports_reaches_every_sink_and_can_end_the_run(tmp_path, capsys):
    scraped, reports = {}, []

    def scrape(report):
        reports.append(report)
        text = fetch(summary(tmp_path)["metrics_url"])
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                labels = sample.labels
                scraped[sample.name, labels.get("key"), labels.get("phase")] = sample.value

    result = repertory.train(
        env=PRIVILEGED | {"info_keys": "stats.miss", "ignore": "note,sim.view"},
        run={"dir": tmp_path, "inline": True, "stop_success": 0.9},
        algo={"hidden": (32,), "batch_size": 64, "lr": 0.003},
        replay={"warmup_rows": 200},
        on_evaluation=scrape,
        **LEARNING,
    )
    rate, miss = result.success_rate, result.eval_info["stats.miss"]
    assert result.reason == "the success rate reached 0.9" and 0.9 <= rate <= 1 and 0 < miss < 0.3
    assert (reports[-1].success_rate, reports[-1].info) == (rate, result.eval_info)
    final = summary(tmp_path)
    assert (final["success_rate"], final["eval_info"]) == (rate, result.eval_info)
    assert scraped["repertory_success_rate", None, "evaluation"] == rate
    assert scraped["repertory_task_value", "stats.miss", "evaluation"] == miss
    assert (
        scraped["repertory_task_value", "stats.miss", "training"]
        == final["episode_info"]["stats.miss"]
    )
    curves = repertory.load_task_curves(tmp_path)
    assert curves["success_rate"].evaluations.returns[-1] == rate
    assert curves["info/stats.miss"].episodes.returns[0] > 0.3
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Scalars("eval_info/stats.miss")[-1].value == pytest.approx(miss)
    labels = [axes.get_ylabel() for axes in repertory.plot(tmp_path).axes[::2]]
    assert labels == ["return", "success rate", "stats.miss"]
    terminal = capsys.readouterr().out
    assert f"eval success {rate:.0%} | stats.miss " in terminal
    assert "obs['sim']['bonus']: 1 number, for critics only" in terminal
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["eval", str(tmp_path), "--json", "--episodes", "200"])
    scores = json.loads(capsys.readouterr().out)
    assert scores["success_rate"] > 0.8 and 0 < scores["info"]["stats.miss"] < 0.3


def test_stop_success_on_a_task_that_reports_none_says_so(tmp_path, caplog):
    train_inline(tmp_path / "limited", run={"stop_success": 0.5})
    assert "--stop-success has nothing to go by" in caplog.text
    with pytest.raises(InputError, match="may never end this run"):
        train_inline(tmp_path / "endless", run={"stop_success": 0.5, "env_steps": None})


def test_critic_only_keys_are_refused_by_an_algorithm_without_a_critic(tmp_path):
    with pytest.raises(InputError, match=r"rainbow has none\. These do: hybrid-sac"):
        train_inline(tmp_path, env=PRIVILEGED | {"kwargs": {"discrete": True}}, algo="rainbow")


def test_one_seed_gives_one_run_with_global_generators_and_leaves_the_callers_alone(tmp_path):
    before = random.getstate()
    first, second = (train_inline(tmp_path / name, env=task("Dice")) for name in "ab")
    assert random.getstate() == before
    np.testing.assert_array_equal(first.curves.episodes.returns, second.curves.episodes.returns)


def test_every_live_copy_has_its_own_number(tmp_path, monkeypatch):
    monkeypatch.setattr(users_envs, "SEEN", [])
    train_inline(tmp_path, env=task("noting"), run={"env_steps": 16}, actors={"count": 3})
    _, *numbers = (number for number, _ in users_envs.SEEN)  # The first only showed its spaces.
    assert len(set(numbers)) == len(numbers) == 3 * 8 + 2


def test_a_warm_start_on_other_spaces_names_the_change(tmp_path, caplog):
    train_inline(tmp_path / "first", env=task("Aim"), run={"env_steps": 256})
    run = {"init_from": tmp_path / "first", "env_steps": 16}
    train_inline(tmp_path / "second", env=task("Aim", limit=5), run=run)
    assert (
        "action is 1 continuous action from -5 to 5, float32, not 1 continuous action from -1 to 1"
        in caplog.text
    )


def test_a_warm_start_takes_the_algorithm_of_its_source(tmp_path):
    train_inline(tmp_path / "first", algo="td3", run={"env_steps": 16})
    run = {"init_from": tmp_path / "first", "env_steps": 16}
    train_inline(tmp_path / "second", algo="auto", run=run)
    assert summary(tmp_path / "second")["algo"] == "td3"


def test_a_file_of_format_1_applies_no_mask(tmp_path):
    (tmp_path / "old.yaml").write_text("format: 1\nenv: {id: 'tests.users_envs:Trap'}\n")
    run = {"dir": tmp_path / "run", "inline": True, "env_steps": 16}
    repertory.train(tmp_path / "old.yaml", run=run, learner={"graphs": False}, quiet=True)
    assert repertory.load_policy(run["dir"]).stored.spec.mask is None


def test_a_setting_without_effect_says_so():
    config = plan_for(
        env="Pendulum-v1", algo={"name": "td3", "beta": 0.9}, exploration={"ou_theta": 1}
    )
    assert [line.split()[0] for line in config.warnings] == [
        "algo.beta",
        "exploration.ou_theta",
    ]


@pytest.mark.parametrize(
    ("replay", "idle"),
    [
        ({"recent_rows": 10, "recent_share": 0.5}, []),
        ({"recent_rows": 10, "prioritized": True}, ["replay.recent_rows"]),
        ({"recent_rows": 0, "recent_share": 0.5}, ["replay.recent_share"]),
    ],
)
def test_recency_without_effect_says_so(replay, idle):
    config = plan_for(env="Pendulum-v1", algo={"name": "td3"}, replay=replay)
    assert [line.split()[0] for line in config.warnings] == idle


def test_an_os_error_in_the_users_code_is_theirs(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"level\.json"):
        train_inline(tmp_path, env=task("unreadable"))


def test_a_module_may_change_torchs_defaults_and_keeps_them(tmp_path, monkeypatch):
    (tmp_path / "doubles.py").write_text(
        "import torch\n"
        "from tests.envs import Counter\n"
        "from tests.networks import Policy\n"
        "torch.set_default_dtype(torch.float64)\n"
        "torch.set_grad_enabled(False)\n"
        "class Env(Counter):\n"
        "    def step(self, action):\n"
        "        assert torch.zeros(1).dtype == torch.float64\n"
        "        return super().step(action)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        result = train_inline(
            tmp_path / "run", env="doubles:Env", algo={"policy": "doubles:Policy"}
        )
        policy = repertory.load_policy(result.run_dir)
        assert result.updates and np.isfinite(policy.q([0, 0, 0], policy.act([0, 0, 0])))
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
        del sys.modules["doubles"]


@pytest.mark.ray
def test_masked_mixed_agents_with_a_critic_only_key_survive_a_killed_actor_on_ray(tmp_path):
    arguments = (
        f"--env tests.users_envs:Relay {SMALL} --actors 1 --time-limit 200 "
        "--set env.kwargs.mixed=true --set env.critic_only=secret --set env.info_keys=number"
    )
    with start(tmp_path, arguments) as run:
        run.until_learning()
        os.kill(run.pids("actor")[0], signal.SIGKILL)
        steps = run.until(lambda status: status["restarts"]["actor"])["env_steps"]
        run.until(lambda status: status["env_steps"] > steps + 500 and status["eval_info"])
        final = run.stop()
    # The env raises at an illegal action, which would be a further restart.
    assert sum(final["restarts"].values()) == 1 and final["algo"] == "hybrid-sac"
    assert (final["eval_return"], final["eval_info"]) == (6, {"number": 1})
    assert final["success_rate"] == pytest.approx(1 / 3)
