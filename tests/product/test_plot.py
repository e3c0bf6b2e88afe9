import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import repertory
from benchmarks.runs import COMMAND, eventually
from repertory.plotting import moving_average
from repertory.store.changes import Change, record_changes
from repertory.store.checkpoints import Totals
from repertory.store.directory import RunDirectory
from tests.system.support import SLOW_COUNTER, start, train_inline


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return [
        train_inline(
            folder / f"{lr}-{seed}",
            env={"id": "tests.envs:Target"},
            algo={"lr": lr},
            run={"seed": seed},
            eval={"every_env_steps": 256},
        )
        for lr, seed in [(0.01, 0), (0.02, 0), (0.01, 1)]
    ]


def test_seeds_share_a_band_and_labels_say_what_differs(results):
    figure = repertory.plot(*(result.run_dir for result in results))
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        "tests.envs:Target, sac, algo.lr=0.01, 2 seeds",
        "tests.envs:Target, sac, algo.lr=0.02",
    ]
    evaluation = figure.axes[1]
    last = [result.eval_return for result in results]
    assert evaluation.lines[2].get_xydata()[-1] == pytest.approx([1024, (last[0] + last[2]) / 2])
    (band,) = evaluation.collections
    edge = {y for x, y in band.get_paths()[0].vertices if x == 1024}
    assert sorted(edge) == pytest.approx(sorted([last[0], last[2]]))


def labels(*run_dirs):
    return [text.get_text() for text in repertory.plot(*run_dirs).legends[0].get_texts()]


def copy_run(source, target, **changes):
    config = yaml.safe_load((shutil.copytree(source, target) / "config.yaml").read_text())
    for section, values in changes.items():
        config[section] |= values
    (target / "config.yaml").write_text(yaml.safe_dump(config))
    return target


def test_a_band_is_explained_in_the_figure(results):
    def title(*chosen):
        return repertory.plot(*(each.run_dir for each in chosen)).legends[0].get_title().get_text()

    assert "Band: from the lowest seed to the highest" in title(*results)
    assert title(*results[:2]) == ""


def test_a_warm_start_is_not_a_seed_of_a_fresh_run_even_after_a_resume(results, tmp_path):
    fresh = results[0].run_dir
    name = "tests.envs:Target, sac"
    for run in {"init_from": fresh, "env_steps": 64}, {"resume": True, "env_steps": 128}:
        train_inline(
            tmp_path, env={"id": "tests.envs:Target"}, algo={"lr": 0.01}, run=run | {"seed": 1}
        )
        assert labels(fresh, tmp_path) == [name, f"{name}, warm start from {fresh}"]


@pytest.mark.parametrize(
    ("changes", "lines"),
    [
        ({"run": {"seed": 5, "env_steps": 7}, "eval": {"episodes": 9}}, 1),
        ({}, 2),
        ({"run": {"seed": 5, "inline": False}}, 2),
        ({"run": {"seed": 5}, "eval": {"max_episode_steps": 2}}, 2),
        ({"run": {"seed": 5}, "algo": {"added_later": None}}, 2),
    ],
)
def test_only_distinct_seeds_of_one_config_share_a_line(results, tmp_path, changes, lines):
    found = labels(results[0].run_dir, copy_run(results[0].run_dir, tmp_path / "copy", **changes))
    assert len(set(found)) == lines
    assert ("2 seeds" in found[0]) == (lines == 1)


def test_a_run_whose_settings_changed_on_resume_has_its_own_line(results, tmp_path):
    changed = copy_run(results[2].run_dir, tmp_path / "copy")
    record_changes(RunDirectory(changed), {"algo.tau": Change(0.1, 0.2, False, False)}, Totals())
    name = "tests.envs:Target, sac"
    assert labels(results[0].run_dir, changed) == [name, f"{name}, changed along the way"]


def test_a_run_that_is_named_twice_is_drawn_once(results, tmp_path):
    (tmp_path / "latest").symlink_to(results[0].run_dir)
    assert labels(results[0].run_dir, tmp_path / "latest") == ["tests.envs:Target, sac"]


def test_a_long_curve_is_drawn_with_few_points_and_keeps_its_extremes(results, tmp_path):
    run = copy_run(results[0].run_dir, tmp_path / "long")
    returns = np.random.default_rng(0).normal(size=30_000)
    records = [{"env_steps": i, "wall_s": i, "episode_return": r} for i, r in enumerate(returns)]
    records += [{"env_steps": i, "wall_s": 30_000, "eval_return": i} for i in (20, 10, 30)]
    records += [{"env_steps": 5, "wall_s": 30_000, "episode_return": float("nan")}]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
    training, evaluation = repertory.plot(run, window=101).axes
    raw, (steps, average) = training.lines[0].get_ydata(), training.lines[1].get_data()
    assert len(raw) < 5000
    assert (raw.min(), raw.max(), steps[0], steps[-1]) == (returns.min(), returns.max(), 0, 29_999)
    np.testing.assert_allclose(average, moving_average(returns, 101)[steps.astype(int)])
    assert evaluation.lines[1].get_xydata().tolist() == [[10, 10], [20, 20], [30, 30]]


def test_returns_can_be_drawn_against_time(results):
    line = repertory.plot(results[0].run_dir, x="time", window=1).axes[0].lines[-1]
    episodes = results[0].curves.episodes
    np.testing.assert_allclose(line.get_xydata().T, [episodes.wall_s, episodes.returns])


def test_the_moving_average_is_centred():
    assert moving_average(np.array([0, 3, 0, 6, 9]), 3).tolist() == [0, 1, 3, 5, 9]


def test_tensorboard_reads_the_same_curves(results):
    events = EventAccumulator(str(results[0].run_dir)).Reload()
    for tag, curve in zip(("episode_return", "eval_return"), results[0].curves, strict=True):
        points = [(event.step, event.value) for event in events.Scalars(tag)]
        assert len(points) >= 4
        np.testing.assert_allclose(points, np.c_[curve.env_steps, curve.returns], rtol=1e-6)


def test_dollar_signs_in_a_label_stay_text(tmp_path):
    for name in "ab":
        train_inline(
            tmp_path / name,
            env={"kwargs": {"ending": f"$\\{name}_$"}},
            eval={"max_episode_steps": 3},
        )
    repertory.plot(tmp_path / "a", tmp_path / "b").savefig(tmp_path / "plot.svg")
    assert "a_$" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_follow_redraws_until_the_run_ends(tmp_path):
    out, pictures = tmp_path / "plot.png", set()
    with start(tmp_path / "run", f"{SLOW_COUNTER} --inline --time-limit 100") as run:
        run.until_learning()
        with subprocess.Popen([*COMMAND, "plot", run.dir, "--follow", "--out", out]) as plot:
            try:
                eventually(
                    lambda: out.exists() and (pictures.add(out.read_bytes()) or len(pictures) > 1)
                )
                run.stop()
                assert plot.wait(30) == 0
            finally:
                plot.kill()
    assert all(picture.startswith(b"\x89PNG") for picture in pictures)


def test_a_missing_extra_gives_its_install_command(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(repertory.InputError, match=r"pip install 'matplotlib>=.*\.\[plot\]"):
        repertory.plot(results[0].run_dir)
