"""The benchmark suite, through its command."""

import json
import subprocess
import sys

import pytest
import typer
import yaml

from benchmarks import suite
from repertory.cli.app import app
from repertory.config.layers import parse_assignments

PLAN = """
seconds: 60
seeds: [0, 1]
episodes: 2
jobs: 2
arguments: --inline --env-steps 64 --set learner.graphs=false
tasks:
  Pendulum-v1: {reference: -150, floor: -1500}
variants:
  sac: ""
  broken: --algo unknown
"""


def run_suite(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.suite", "plan.yaml", *arguments]
    environment = {"PYTHONPATH": str(suite.PLANS.parent.parent)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr, json.loads((folder / suite.RESULTS / "plan.json").read_text())["rows"]


@pytest.mark.slow
def test_a_plan_goes_on_where_it_stopped_and_tries_failed_runs_again(tmp_path):
    (tmp_path / "plan.yaml").write_text(PLAN)
    log, _ = run_suite(tmp_path, "--seeds", "0", "--variants", "sac")
    assert "Pendulum-v1 sac 0" in log
    log, (sac, broken) = run_suite(tmp_path)
    assert "sac 0" not in log and "Pendulum-v1 sac 1" in log and "broken 0 failed" in log
    lines = (tmp_path / suite.JOURNAL).read_text().splitlines()
    first, second = (json.loads(line)["return"] for line in lines)
    assert sac["mean"] == pytest.approx(((first + second) / 2 + 1500) / 1350)
    assert broken == {"variant": "broken"}
    assert (tmp_path / suite.RESULTS / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_revision_is_scored_beside_each_variant():
    tasks = {"A": {"reference": 20, "floor": 10}, "B": {"reference": 30, "floor": -10}}
    plan = suite.Plan(seconds=1, tasks=tasks, revision="abc")
    returns = {("A", "abc"): 20, ("A", None): 90, ("B", "abc"): 30, ("B", None): 10}
    results = {
        t.key: {"return": returns[t.task, t.revision], "curve": [[], []]}
        for t in suite.trials(plan)
    }
    new, old = suite.table(plan, results)
    assert (old["variant"], old["mean"]) == ("defaults@abc", 1)
    assert (new["mean"], new["lowest"], new["geometric mean"]) == pytest.approx((4.25, 0.5, 2))


def test_the_interquartile_mean_and_late_falls_leave_out_what_they_should():
    tasks = {name: {"reference": 20, "floor": 10} for name in "ABCD"}
    plan = suite.Plan(seconds=1, tasks=tasks | {"E": {"measure": "success_rate", "reference": 1}})
    curve = [[1, 2, 3, 4, 5], [18, 10, 20, 16, 30]]
    results = {
        trial.key: {"return": score, "success_rate": 0.5, "curve": curve}
        for trial, score in zip(suite.trials(plan), (-90, 11, 19, 910, 77), strict=True)
    }
    (row,) = suite.table(plan, results)
    assert row["interquartile mean"] == pytest.approx((0.75 * 0.1 + 0.5 + 0.75 * 0.9) / 2.5)
    assert row["lowest late share"] == 0.6


@pytest.mark.parametrize("path", sorted(suite.PLANS.iterdir()), ids=lambda path: path.stem)
def test_every_plan_gives_commands_that_parse(path):
    trials = list(suite.trials(suite.Plan(**yaml.safe_load(path.read_bytes()))))
    assert len({trial.key for trial in trials}) == len(trials) > 0
    train = typer.main.get_command(app).commands["train"]
    for trial in trials:
        options = train.make_context("train", trial.arguments).params
        assert options["env"] == trial.task
        parse_assignments(options["assignments"] or ())
