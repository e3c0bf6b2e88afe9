"""`eval --at`, `--env` and `--set`, and the series of policies behind the first."""

import json
import shutil

import numpy as np
import pytest

import repertory
from repertory.cli import main
from repertory.store.policy_series import PolicySeries
from tests.envs import Counter
from tests.system.support import train_inline


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    sections = {"env": {"kwargs": {"length": 4}}, "checkpoint": {"policies": 5}}
    train_inline(folder / "run", run={"env_steps": 8192}, **sections)
    return folder / "run"


@pytest.fixture
def evaluate(run_dir, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(["eval", str(run_dir), "--json", "--episodes", "2", *arguments])
        output = capsys.readouterr()
        return output.err if ended.value.code else json.loads(output.out)

    return run


def test_the_series_is_bounded_and_spread_over_the_run(run_dir):
    kept = PolicySeries(run_dir / "checkpoints").env_steps()
    assert len(kept) == 5 and kept[0] < 1024 and kept[-1] == 8192
    assert np.diff(kept).max() <= 8192 / 2


def test_at_gives_the_last_policy_from_no_later_than_then(run_dir, evaluate):
    kept = PolicySeries(run_dir / "checkpoints").env_steps()
    assert evaluate("--at", str(kept[2]))["env_steps"] == kept[2]
    assert evaluate("--at", str(kept[2] - 1))["env_steps"] == kept[1]
    assert evaluate("--at", "1e9")["env_steps"] == 8192
    assert f"Kept: {kept[0]}, {kept[1]}" in evaluate("--at", "1")
    assert "cannot go with --best" in evaluate("--at", "5000", "--best")
    updates = [repertory.load_policy(run_dir, at=each).stored.weights.updates for each in kept]
    assert updates == sorted(set(updates))
    assert updates[-1] == repertory.load_policy(run_dir).stored.weights.updates


def test_a_resume_forgets_the_policies_that_it_undoes_and_a_mirror_has_the_rest(run_dir, tmp_path):
    copy = shutil.copytree(run_dir, tmp_path / "run")
    folder = copy / "checkpoints/policies"
    shutil.copy(copy / "policy.safetensors", folder / "000000099999.safetensors")
    mirror = {"mirror": str(tmp_path / "mirror")}
    resume = {"resume": True, "env_steps": 8704}
    repertory.train(run=resume | {"dir": copy}, checkpoint=mirror, quiet=True)
    kept = PolicySeries(copy / "checkpoints").env_steps()
    assert kept[-1] == 8704
    repertory.train(run=resume | {"dir": tmp_path / "fetched"}, checkpoint=mirror, quiet=True)
    assert PolicySeries(tmp_path / "fetched/checkpoints").env_steps() == kept


def longer(extra=0):
    return Counter(length=9 + extra)


def test_other_settings_or_another_environment_change_the_episodes(run_dir, evaluate):
    assert evaluate()["mean_return"] == 4
    assert evaluate("--set", "env.kwargs.length=7")["mean_return"] == 7
    assert evaluate("--env", "tests.envs:Counter")["mean_return"] == 4
    assert evaluate("--env", f"{__name__}:longer")["mean_return"] == 9
    assert (
        evaluate("--env", f"{__name__}:longer", "--set", "env.kwargs.extra=2")["mean_return"] == 11
    )
    assert repertory.evaluate(repertory.load_policy(run_dir, env=longer)).mean_return == 9
    assert evaluate()["mean_return"] == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--env CartPole-v1", "spaces differ from those of the policy"),
        ("--set env.frame_stack=2", "it stacks 2 frames, not 1"),
        ("--set algo.lr=1", "only env settings here, not algo.lr"),
        ("--set env.kwarg.length=1", "The nearest is env.kwargs"),
    ],
)
def test_conditions_that_the_policy_cannot_meet_are_refused(evaluate, arguments, words):
    assert words in evaluate(*arguments.split())


def locked(key, length=3):
    assert key == "made-up-key"
    return Counter(length=length)


def test_a_policy_file_holds_no_kwargs_and_its_run_supplies_those_of_its_time(tmp_path):
    wrapper = {"id": "gymnasium.wrappers:ClipReward", "kwargs": {"max_reward": 0.54321}}
    env = {"id": locked, "kwargs": {"key": "made-up-key", "length": 9}, "wrappers": [wrapper]}
    train_inline(run := tmp_path / "run", env=env, learner={"graphs": False})
    resume = {"dir": run, "resume": True, "env_steps": 1280}
    repertory.train(run=resume, env={"kwargs": {"length": 2}}, quiet=True)
    for file in run.rglob("*.safetensors"):
        assert b"made-up-key" not in file.read_bytes() and b"0.54321" not in file.read_bytes()

    def length(policy):
        return repertory.evaluate(policy, episodes=1).mean_return / 0.54321

    (earlier,) = run.glob("best-*.safetensors")
    policies = (repertory.load_policy(run, at=1000), *map(repertory.load_policy, (earlier, run)))
    assert list(map(length, policies)) == pytest.approx([9, 9, 2])

    deployed = (run / "policy.safetensors").rename(tmp_path / "deployed.safetensors")
    assert repertory.load_policy(deployed).act(Counter().reset()[0]).shape
    for given, lacking in [
        (None, "env.kwargs and env.wrappers"),
        (locked, "env.kwargs and env.wrappers"),
        ({"kwargs": env["kwargs"]}, "env.wrappers"),
        (Counter, "env.wrappers"),
    ]:
        with pytest.raises(repertory.InputError, match=f"one's {lacking}. Give them again"):
            length(repertory.load_policy(deployed, env=given))
    assert length(repertory.load_policy(deployed, env=env)) == pytest.approx(9)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "env: {id: 'tests.envs:Counter'}"),
        ("changes.jsonl", '{"invocation": 2, "changes": {"env.kwargs": {}}}'),
    ],
)
def test_a_policy_in_a_damaged_run_acts_and_is_not_scored_without_its_kwargs(
    run_dir, tmp_path, name, text
):
    (shutil.copytree(run_dir, tmp_path / "run") / name).write_text(text)
    policy = repertory.load_policy(tmp_path / "run")
    assert policy.act(Counter().reset()[0]).shape
    with pytest.raises(repertory.InputError, match="Give them again"):
        repertory.evaluate(policy)
