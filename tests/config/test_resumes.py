"""What a run's settings are when it goes on, or when its config is used again."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import repertory
from repertory import InputError, load_config
from repertory.cli import main
from repertory.studies.groups import CHANGED, read_run
from tests.plans import plan_for

RELEASED = Path(__file__).parents[1] / "compatibility" / "fc04362"
SMALL = {
    "replay": {"warmup_rows": 64, "capacity": 16_384},
    "learner": {"graphs": False},
    "pacing": {"samples_per_insert": 1},
    "eval": {"episodes": 1},
}


def train(source=None, run_dir="run", env_steps=256, **sections):
    sections["run"] = {"dir": run_dir, "inline": True, "resume": True, "env_steps": env_steps}
    repertory.train(source, quiet=True, **sections)
    return yaml.safe_load(Path(run_dir, "config.yaml").read_text())


def resumed(source=None, run_dir="run", **sections):
    return plan_for(source, run={"dir": run_dir, "resume": True}, **sections)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(run_dir=(folder := tmp_path_factory.mktemp("trained")), env="Pendulum-v1", **SMALL)
    return folder


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "run")


def edit(path, change):
    change(config := yaml.safe_load(path.read_text()))
    path.write_text(yaml.dump(config))


def test_what_was_fitted_to_a_setting_follows_it_and_every_change_is_recorded(run):
    assert train(env_steps=512, algo={"lr": 1e-6})["algo"]["final_lr"] == pytest.approx(1e-7)
    (record,) = map(json.loads, (run / "changes.jsonl").read_text().splitlines())
    assert (record["env_steps"], record["earlier_best"]) == (256, None)
    assert record["changes"] == {
        "run.env_steps": {"from": 256, "to": 512},
        "algo.lr": {"from": 1e-3, "to": 1e-6},
        "algo.final_lr": {"from": 1e-4, "to": pytest.approx(1e-7)},
    }
    assert read_run(run).settings[CHANGED]
    assert resumed(algo={"lr": 0.5}).algo.final_lr == 0.05


def test_a_longer_budget_alone_leaves_a_run_among_its_seeds(run):
    train(env_steps=512)
    assert not read_run(run).settings[CHANGED]


def test_a_value_that_was_given_does_not_follow(run):
    train(env_steps=264, algo={"final_lr": 1e-5})
    assert resumed(algo={"lr": 0.5}).algo.final_lr == 1e-5


def test_the_scale_of_the_noise_follows_its_kind(run):
    assert resumed().exploration.scale == 0
    assert resumed(exploration={"kind": "pink"}).exploration.scale == 0.3


def test_what_shapes_the_networks_stays_when_its_cause_changes(run):
    plan = resumed(algo={"loss": "huber"})
    assert (plan.algo.atoms, plan.warnings[0]) == (
        51,
        "algo.loss has no effect, since algo.atoms is set",
    )


def test_a_fitted_rate_of_the_last_release_follows_too(tmp_path):
    run = shutil.copytree(RELEASED / "sac", tmp_path / "run")
    edit(run / "config.yaml", lambda config: config["algo"].update(final_lr=0.01 * 0.1))
    assert resumed(run_dir=run).algo.final_lr == 0.001
    assert resumed(run_dir=run, algo={"lr": 0.5}).algo.final_lr == 0.05


@pytest.mark.parametrize("setting", ["algo.final_lr", "algo.policy_period", "algo.sparse_obs"])
def test_a_run_from_before_a_setting_does_not_get_its_fitted_value(run, setting):
    name, key = setting.split(".")
    edit(run / "config.yaml", lambda config: (config[name].pop(key), config["fitted"].pop(setting)))
    plan = resumed()
    assert getattr(plan.algo, key) == type(plan.algo).model_fields[key].default
    assert not plan.changes


def test_a_printed_config_follows_an_edit_and_another_task(tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["config", "--env", "Pendulum-v1"])
    (file := tmp_path / "mine.yaml").write_text(printed := capsys.readouterr().out)
    assert plan_for(file).text == printed
    assert plan_for(file, env="Reacher-v5").algo.target_entropy == -1
    edit(file, lambda config: config["algo"].update(lr=0.5, gamma=0.5))
    algo = plan_for(file, env="Reacher-v5").algo
    assert (algo.final_lr, algo.gamma) == (0.05, 0.5)


@pytest.mark.parametrize(
    ("preset", "setting"), [("sample-efficient", "run.defaults"), ("pendulum-d4pg", "algo.name")]
)
def test_a_preset_that_cannot_apply_to_a_run_is_refused(run, preset, setting):
    with pytest.raises(InputError, match=f"{setting} cannot change on resume"):
        resumed(preset)


def test_a_run_resumes_by_its_own_preset_after_that_is_retuned_but_not_by_another(tmp_path, caplog):
    train("halfcheetah-sac", tmp_path, algo={"gamma": 0.99}, **SMALL)
    config = load_config("halfcheetah-sac", run={"dir": tmp_path, "resume": True})
    assert config.algo.gamma == 0.99 != load_config("halfcheetah-sac").algo.gamma
    assert config.run.env_steps == load_config("halfcheetah-sac").run.env_steps
    assert "keeps its algo.gamma" in caplog.text
    with pytest.raises(InputError, match=r"algo\.gamma cannot change"):
        resumed("halfcheetah-sac", tmp_path, algo={"gamma": 0.97})
    with pytest.raises(InputError, match=r"algo\.critic_hidden cannot change"):
        resumed("halfcheetah-sac-long", tmp_path)


@pytest.mark.parametrize("again", [{}, {"mirror": "backup"}], ids=["stored", "given again"])
def test_a_relative_mirror_is_the_same_from_another_folder(tmp_path, monkeypatch, again):
    first, second = (tmp_path / name for name in ("first", "second"))
    for folder in first, second:
        folder.mkdir()
    monkeypatch.chdir(first)
    train(None, tmp_path / "run", env="Pendulum-v1", checkpoint={"mirror": "backup"}, **SMALL)
    monkeypatch.chdir(second)
    config = train(None, tmp_path / "run", 512, checkpoint=again)
    assert config["checkpoint"]["mirror"] == str(first / "backup")
    assert not list(second.iterdir())


def test_a_relative_mirror_moves_with_the_folder_that_holds_it_and_its_run(tmp_path):
    for name in "d3pg", "mirror":
        shutil.copytree(RELEASED / name, tmp_path / "moved" / name)
    assert resumed(run_dir=tmp_path / "moved/d3pg").checkpoint.mirror == f"{tmp_path}/moved/mirror"
    renamed = (tmp_path / "moved/d3pg").rename(tmp_path / "renamed")
    with pytest.raises(InputError, match=r"checkpoint\.mirror: the run used mirror, from a folder"):
        resumed(run_dir=renamed)


def test_a_warm_start_takes_what_shapes_the_networks_from_its_source(trained):
    algo = plan_for(env="Pendulum-v1", run={"init_from": trained, "defaults": "plain"}).algo
    assert (algo.name, algo.atoms, algo.sparse_obs) == ("sac", 51, True)


def test_a_warm_start_of_dqn_acts_by_its_policy():
    sections = {"env": "tests.compatibility.envs:Follow", "algo": "dqn"}
    sections["env"] = {"id": sections["env"], "kwargs": {"discrete": True}}
    assert plan_for(**sections).exploration.scale == 1
    assert plan_for(**sections, run={"init_from": RELEASED / "dqn"}).exploration.scale == 0.05


def test_a_record_of_changes_takes_more_after_an_editor_has_saved_it(run):
    train(env_steps=264)
    (run / "changes.jsonl").write_text("\n" + (run / "changes.jsonl").read_text().strip())
    train(env_steps=272, algo={"tau": 0.2})
    assert read_run(run).settings[CHANGED]


def test_the_config_of_a_resume_can_start_another_run(run):
    config = load_config(run={"dir": "run", "resume": True}).replace(run={"dir": "other"})
    plan = plan_for(config, algo={"lr": 0.01})
    assert (plan.env.id, plan.replay.warmup_rows, plan.algo.final_lr) == ("Pendulum-v1", 64, 0.001)


def test_a_copy_of_a_warm_starts_config_keeps_the_sources_algorithm():
    source = {"init_from": RELEASED / "td3"}
    config = load_config(env="Pendulum-v1", run=source, algo={"target_noise": 0.1})
    assert config.replace(run={"seed": 1}).algo.name == "td3"


def test_a_policy_of_the_last_release_is_scored_on_as_many_envs_as_it_was_then():
    assert repertory.load_policy(RELEASED / "td3").stored.training == (1, 10, ())


def test_a_printed_config_brings_its_relative_mirror_to_a_resume(run):
    Path("c.yaml").write_text(plan_for(env="Pendulum-v1", checkpoint={"mirror": "m"}).text)
    assert resumed("c.yaml").checkpoint.mirror == str(run.parent / "m")
