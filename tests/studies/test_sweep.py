import json
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
import yaml

from benchmarks.runs import COMMAND, eventually
from repertory.backends.base import Cluster, Node, Resources
from repertory.protos.support.errors import InputError
from repertory.store.directory import RunDirectory, write_output
from repertory.store.journal import parse_records
from repertory.studies import sweeping
from repertory.studies.cards import deal_cards
from repertory.studies.trials import claim_folder, plan_trials
from tests.plans import setup_for
from tests.system.support import COUNTER, ROOT, cli, train_inline

GIVEN = {"env": {"id": "Pendulum-v1"}}


def names(tmp_path, seeds, *variations, given=GIVEN):
    return [trial.name for trial in plan_trials(None, given, seeds, variations, tmp_path)]


def test_every_combination_gets_one_folder_however_it_is_typed(tmp_path):
    assert names(tmp_path, "0-1, 1", "algo.hidden=[8,8], [16]", "algo.lr=1e-3,0.001") == [
        "algo.hidden=8_8,algo.lr=0.001,seed=0",
        "algo.hidden=16,algo.lr=0.001,seed=0",
        "algo.hidden=8_8,algo.lr=0.001,seed=1",
        "algo.hidden=16,algo.lr=0.001,seed=1",
    ]
    odd = names(tmp_path, "3", f"env.kwargs.path=../up,'a,b',{'x' * 300},{'x' * 301}")
    assert len(odd) == 4 and all("/" not in name and len(name) < 255 for name in odd)


@pytest.mark.parametrize(
    ("seeds", "variations", "given", "words"),
    [
        ("a", [], {}, "--seeds takes numbers"),
        ("0-99999999999", [], {}, "at most 1,000"),
        ("0", ["algo.lr"], {}, "--vary takes section.key=a,b"),
        ("0", ["algo.lr=1,-1"], {}, "algo.lr: input should be greater than 0"),
        ("0", ["algo.lr=1", "algo.lr=2"], {}, "algo.lr twice"),
        ("0", ["run.seed=1,2"], {}, "cannot take run.seed"),
        ("0", [], {"run": {"seed": 1}}, "see --seeds"),
        ("0", [], {"env": {"id": "remote"}}, "cannot go with --env remote"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_trains(tmp_path, seeds, variations, given, words):
    with pytest.raises(InputError, match=words):
        names(tmp_path, seeds, *variations, given=GIVEN | given)


@pytest.mark.parametrize(
    ("free", "jobs", "dealt"),
    [
        ({}, 2, [(), ()]),
        ({"0": 60, "1": 60}, 3, [("0", "30"), ("1", "60"), ("0", "30")]),
        ({"0": 10, "1": 80}, 2, [("1", "40"), ("1", "40")]),
    ],
)
def test_cards_are_dealt_out_and_shared_by_their_free_memory(free, jobs, dealt):
    assert [tuple(place.values()) for place in deal_cards(free, jobs)] == dealt


@pytest.mark.ray
@pytest.mark.slow
def test_each_runs_workers_see_the_card_that_it_was_dealt(tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "usable_cards", lambda: {"98": 500, "99": 700})
    monkeypatch.chdir(ROOT)
    given = {
        "env": {"id": "tests.envs:NotesItsCard", "kwargs": {"folder": str(tmp_path)}},
        "run": {"env_steps": 64},
        "actors": {"count": 1, "envs": 1},
        "algo": {"hidden": (4,), "batch_size": 4},
        "learner": {"graphs": False},
        "replay": {"warmup_rows": 16},
    }
    trials = plan_trials(None, given, "0,1", (), tmp_path / "sweep")
    assert not sweeping.run_sweep(tmp_path / "sweep", trials, jobs=2)
    assert {path.stem for path in tmp_path.glob("*.card")} == {"98-500", "99-700"}


def test_each_run_has_a_mirror_of_its_own(tmp_path):
    given = GIVEN | {"checkpoint": {"mirror": "s3://bucket/a b/"}}
    trials = plan_trials(None, given, "0,1", (), tmp_path)
    mirrors = [each.config.checkpoint.mirror for each in trials]
    assert mirrors == ["s3://bucket/a b/seed=0", "s3://bucket/a b/seed=1"]


@pytest.mark.parametrize(("free", "fit"), [((64, 0), 21), ((64, 4), 4), ((7, 4), 2), ((1, 0), 1)])
def test_as_many_run_at_once_as_the_scarcest_resource_allows(tmp_path, free, fit):
    (trial,) = plan_trials(None, GIVEN | {"actors": {"count": 2}}, "0", (), tmp_path)
    cluster = Cluster({"a": Node(Resources(*free), {})}, "a", Resources(*free))
    assert sweeping._fitting_on(cluster, setup_for(trial.config)) == fit


@pytest.mark.slow
def test_one_failed_run_ends_no_other_and_changed_settings_are_refused(tmp_path):
    arguments = [*COUNTER.split(), "--inline", "--run-dir", tmp_path, "--env-steps", 512]
    failing = cli("sweep", *arguments, "--vary", "env.kwargs.sleep_s=oops,0")
    assert failing.returncode == 1
    assert "sleep_s=oops,seed=0 failed" in failing.stderr and "1 of 2 runs" in failing.stderr
    good = RunDirectory(tmp_path / "env.kwargs.sleep_s=0,seed=0")
    assert good.read_summary()["status"] == "finished"
    arguments += ["--vary", "env.kwargs.sleep_s=0"]
    changed = cli("sweep", *arguments, "--set", "algo.lr=0.5")
    assert changed.returncode == 2 and "with algo.lr not given, and now it is 0.5" in changed.stderr
    assert cli("sweep", *arguments, "--env-steps", 768).returncode == 0
    assert good.read_summary()["env_steps"] == 768


def test_only_a_run_that_ended_on_a_budget_since_raised_or_was_interrupted_goes_on(tmp_path):
    def trial(**run):
        return plan_trials(
            None, {"env": {"id": "tests.envs:Counter"}, "run": run}, "0", (), tmp_path
        )[0]

    train_inline(tmp_path / "seed=0", run={"env_steps": 10**5, "stop_return": 5})
    assert trial(env_steps=10**6, stop_return=5).is_done()
    shutil.rmtree(tmp_path / "seed=0")
    train_inline(tmp_path / "seed=0", run={"env_steps": 512})
    assert trial(env_steps=512).is_done() and not trial().is_done()
    write_output(trial().interruption_mark, b"")
    assert not trial(env_steps=512).is_done()


@pytest.mark.ray
@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_trains_nothing_twice(tmp_path):
    arguments = (
        f"sweep {COUNTER} --actors 1 --set env.kwargs.sleep_s=0.002 --set checkpoint.every_s=0.2 "
        f"--env-steps 1600 --seeds 0,1,2 --vary algo.lr=0.001,0.01 --jobs 2 --run-dir {tmp_path}"
    ).split()

    def summaries():
        folders = (path.parent for path in tmp_path.glob("*/summary.json"))
        return {path: RunDirectory(path).read_summary() for path in folders}

    def is_midway():
        found = summaries()
        saved = (found[path.parent] for path in tmp_path.glob("*/policy.safetensors"))
        return {each["status"] for each in saved} >= {"finished", "running"}

    def hold_midway():
        """The drivers are frozen, so that none can finish between this look and the kill."""
        assert sweep.poll() is None
        drivers = []
        for child in psutil.Process(sweep.pid).children() if is_midway() else []:
            with suppress(psutil.NoSuchProcess):  # A driver that has just finished.
                if "train" in child.cmdline():
                    child.suspend()
                    drivers.append(child)
        if drivers and is_midway():
            return True
        for driver in drivers:
            with suppress(psutil.NoSuchProcess):
                driver.resume()
        return False

    with subprocess.Popen([*COMMAND, *arguments], cwd=ROOT) as sweep:
        eventually(hold_midway, 200)
        rays = [each for each in psutil.process_iter(["name"]) if each.info["name"] == "raylet"]
        sweep.send_signal(signal.SIGKILL)
    assert len(rays) == 1
    eventually(lambda: all(s["status"] in ("finished", "lost") for s in summaries().values()))
    before = {path: each for path, each in summaries().items() if each["status"] == "finished"}
    again = cli(*arguments)
    assert again.returncode == 0, again.stderr
    after = summaries()
    logs = "".join((path / "train.log").read_text() for path in after)
    assert "Resuming at" in logs
    assert [each["status"] for each in after.values()] == ["finished"] * 6
    assert before.items() <= after.items()
    for path in after:
        steps = [r["env_steps"] for r in parse_records((path / "metrics.jsonl").open("rb"))]
        assert 1600 <= max(steps) < 1700
    groups = json.loads(cli("compare", tmp_path, "--json").stdout)
    assert sorted((g["settings"]["algo.lr"], g["seeds"]) for g in groups) == [
        (0.001, [0, 1, 2]),
        (0.01, [0, 1, 2]),
    ]


@pytest.mark.parametrize(
    ("values", "runs"),
    [
        ("[[1,2],[3]],[[1],[2,3]]", 2),
        ('1,"1"', 2),
        ('null,"null"', 2),
        ("a,A", 2),
        ("1e-3,0.001", 1),
    ],
)
def test_each_distinct_value_gets_a_run_of_its_own(tmp_path, values, runs):
    trials = plan_trials(None, {"env": {"id": "A"}}, "0", [f"env.kwargs.x={values}"], tmp_path)
    assert len({trial.name.lower() for trial in trials}) == len(trials) == runs
    assert len({repr(trial.config.env.kwargs) for trial in trials}) == runs


def test_a_range_of_seeds_that_falls_is_refused(tmp_path):
    with pytest.raises(InputError, match="from low to high, and 5-3 does not"):
        plan_trials(None, {"env": {"id": "A"}}, "0,5-3", [], tmp_path)


def test_a_sweep_that_the_last_release_began_from_a_printed_config_goes_on(tmp_path):
    released = ROOT / "tests" / "compatibility" / "fc04362" / "sac"
    printed = yaml.safe_load((released / "config.yaml").read_text())
    del printed["format"]
    shutil.copytree(released, tmp_path / (name := "algo.lr=0.002,seed=0"))
    record = {
        f"{section}.{key}": value
        for section, own in printed.items()
        for key, value in own.items()
        if section not in ("cluster", "metrics", "checkpoint")
        and key not in ("env_steps", "dir", "resume")
    }
    record |= {"algo.lr": 0.002, "run.seed": 0, "run.time_limit_spans_resumes": True}

    def claim(**given):
        (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "runs": {name: record}}))
        file = str(released / "config.yaml")
        claim_folder(tmp_path, plan_trials(file, given, "0", ["algo.lr=0.002"], tmp_path))

    claim()
    with pytest.raises(InputError, match=r"was run with eval\.max_episode_steps 10000"):
        claim(eval={"max_episode_steps": 5})
