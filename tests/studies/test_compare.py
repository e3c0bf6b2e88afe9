"""`compare` and `runs`, on copies of one real run with other settings and scores."""

import json
import shutil

import numpy as np
import pytest
import yaml
from scipy import stats

import repertory
from repertory.cli import main
from repertory.studies.statistics import bootstrap_interval, interquartile_mean
from tests.system.support import train_inline


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return train_inline(tmp_path_factory.mktemp("original"), run={"env_steps": 512}).run_dir


@pytest.fixture
def add(original, tmp_path):
    def add(name, scores, status="finished", first_seed=0, **sections):
        for seed, score in enumerate(scores, first_seed):
            copy = shutil.copytree(original, tmp_path / name / str(seed))
            config = yaml.safe_load((copy / "config.yaml").read_text())
            for section, values in (*sections.items(), ("run", {"seed": seed})):
                config[section] |= values
            (copy / "config.yaml").write_text(yaml.safe_dump(config))
            summary = json.loads((copy / "summary.json").read_text())
            summary |= {"eval_return": score, "status": status}
            (copy / "summary.json").write_text(json.dumps(summary))

    return add


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(list(map(str, arguments)))
    return capsys.readouterr().out


@pytest.mark.parametrize("count", [2, 3, 4, 7, 12, 101])
def test_the_statistics_equal_scipys(count):
    scores = np.random.default_rng(count).lognormal(size=count)
    assert interquartile_mean(scores) == pytest.approx(stats.trim_mean(scores, 0.25))
    theirs = stats.bootstrap(
        [scores],
        lambda sample, axis: stats.trim_mean(sample, 0.25, axis=axis),
        n_resamples=20_000,
        method="percentile",
        rng=1,
    ).confidence_interval
    width = theirs.high - theirs.low
    assert bootstrap_interval(scores) == pytest.approx(tuple(theirs), abs=0.03 * width)


def test_groups_show_only_what_differs_and_say_whether_it_matters(add, tmp_path, capsys):
    add("slow", [1, 2, 3, 4, 500], algo={"lr": 0.25})
    add("fast", [900, 910, 920, 930, 940], algo={"lr": 0.5})
    add("near", [800, 905, 915, 925, 935], algo={"lr": 0.75})
    add("few", [5, 6], algo={"lr": 0.125})
    groups = json.loads(printed(capsys, "compare", tmp_path, "--json"))
    assert [(g["settings"], g["iqm"], g["verdict"], g["too_few_seeds"]) for g in groups] == [
        ({"algo.lr": 0.5}, 920, "highest", False),
        ({"algo.lr": 0.75}, 915, "cannot be told from the highest", False),
        ({"algo.lr": 0.125}, 5.5, "too few seeds to tell", True),
        ({"algo.lr": 0.25}, 3, "lower", False),
    ]
    table = printed(capsys, "compare", *tmp_path.iterdir())
    assert "algo.lr=0.5 " in table and "Too few seeds" in table and "hidden" not in table
    assert "Too few" not in printed(capsys, "compare", tmp_path / "fast", tmp_path / "slow")


def test_runs_that_would_bias_a_group_are_left_out_or_kept_apart(add, tmp_path, caplog):
    add("a", [10, 20])
    add("a", [-5], "failed", first_seed=2)
    add("a", [0], first_seed=3)
    (tmp_path / "a/3/summary.json").write_text("{")
    add("longer", [99], first_seed=4, run={"env_steps": 10**6})
    longer, short = repertory.compare(tmp_path, tmp_path / "a/0")
    assert (short.scores, short.seeds, longer.interval) == ((10, 20), (0, 1), None)
    assert short.notes == (f"{tmp_path}/a/2 is left out: it is failed",)
    assert longer.settings == {"run.env_steps": 10**6}
    assert "a/3/summary.json" in caplog.text


def test_runs_lists_them_at_any_depth_and_plot_takes_the_same_folder(add, tmp_path, capsys):
    add("deep/er", [1.5, 2.5])
    add("dead", [7], "running", algo={"lr": 0.5})
    listed = json.loads(printed(capsys, "runs", tmp_path, "--json"))
    assert [(run["status"], run["seed"], run["eval_return"]) for run in listed] == [
        ("lost", 0, 7),
        ("finished", 0, 1.5),
        ("finished", 1, 2.5),
    ]
    assert f"{tmp_path}/deep/er/1 " in printed(capsys, "runs", tmp_path)
    labels = [text.get_text() for text in repertory.plot(tmp_path).legends[0].get_texts()]
    assert len(labels) == 2 and labels[1].endswith("2 seeds")


def test_an_empty_folder_lists_nothing_and_compares_nothing(tmp_path, capsys):
    assert json.loads(printed(capsys, "runs", tmp_path, "--json")) == []
    with pytest.raises(repertory.InputError, match="holds no run"):
        repertory.compare(tmp_path)
