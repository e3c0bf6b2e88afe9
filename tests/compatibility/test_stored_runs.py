"""Runs that each release wrote, by `scripts/record_release.py`, open, act and resume."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

import repertory
from repertory.store.checkpoints import latest_checkpoint
from tests.system.support import saved_rows

HERE = Path(__file__).parent
# As RELEASE/NAME.
RUNS = sorted(f"{file.parent.name}/{file.stem}" for file in HERE.glob("*/*.json"))
every_run = pytest.mark.parametrize("run", RUNS)


@pytest.fixture
def copy(run, tmp_path, monkeypatch):
    """Of one stored run. It lies in the current directory, as a mirror's path is relative."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree((HERE / run).parent / "mirror", tmp_path / "mirror")
    return shutil.copytree(HERE / run, tmp_path / Path(run).name)


def expected(run):
    return json.loads((HERE / f"{run}.json").read_text())


def observations(run):
    """One episode's, in order."""
    arrays = load_file(HERE / f"{run}-observations.safetensors")
    if "obs" in arrays:
        return list(arrays["obs"])
    return [dict(zip(arrays, parts, strict=True)) for parts in zip(*arrays.values(), strict=True)]


def released_columns(run):
    """The columns of replay, read without the product's help."""
    columns = {}
    for chunk in map(load_file, sorted((HERE / run).glob("checkpoints/replay*/*.safetensors"))):
        frames = chunk.pop("frames.uint8.6x6", None)  # Format 2 stores images as indices into them.
        for name, array in chunk.items():
            is_indices = frames is not None and "image" in name
            columns.setdefault(name, []).append(frames[array] if is_indices else array)
    return {name: np.concatenate(arrays) for name, arrays in columns.items()}


def released_state(run):
    return load_file(max((HERE / run).glob("checkpoints/*.safetensors")))


def as_multiset(rows, columns):
    table = zip(*(rows[name] for name in columns), strict=True)
    return Counter(tuple(value.tobytes() for value in row) for row in table)


def resume(run_dir, env_steps, **sections):
    run = {"dir": run_dir, "resume": True, "env_steps": env_steps}
    return repertory.train(quiet=True, run=run, **sections)


def assert_goes_on(run_dir, run, **sections):
    before, old_rows = expected(run), released_columns(run)
    result = resume(run_dir, before["env_steps"] + 128, **sections)
    assert (result.status, result.env_steps) == ("finished", before["env_steps"] + 128)
    state = latest_checkpoint(run_dir / "checkpoints").learner
    assert result.updates == state["updates"] > before["updates"]
    columns = sorted(old_rows.keys() - {"priority"})
    old, new = as_multiset(old_rows, columns), as_multiset(saved_rows(run_dir), columns)
    assert old < new
    assert old.total() == before.get("rows", before["env_steps"])
    if not run.endswith(("memory", "hindsight")):
        assert new.total() == result.env_steps
    for name, (_, _, returns) in before["curves"].items():
        now = getattr(result.curves, name).returns.tolist()
        assert now[: len(returns)] == returns and len(now) > len(returns)


def test_both_releases_are_here():
    assert Counter(run.partition("/")[0] for run in RUNS) == {"838c2bc": 7, "fc04362": 14}


@every_run
@pytest.mark.parametrize("which", ["last", "best"])
def test_its_policies_act_as_they_did(run, which):
    policy = repertory.load_policy(HERE / run, best=which == "best")
    actions = [policy.act(obs) for obs in observations(run)]
    np.testing.assert_allclose(actions, expected(run)[which], atol=1e-5)


@every_run
def test_its_policy_scores_as_it_did(run):
    evaluation = repertory.evaluate(repertory.load_policy(HERE / run), episodes=3, seed=1)
    assert evaluation.mean_return == pytest.approx(expected(run)["mean_return"], abs=1e-4)


@every_run
def test_its_curves_load(run):
    curves = repertory.load_curves(HERE / run)._asdict()
    assert {name: np.array(c).tolist() for name, c in curves.items()} == expected(run)["curves"]


@pytest.mark.slow
@pytest.mark.parametrize("run", ["838c2bc/td3", "838c2bc/rainbow", "fc04362/residual"])
def test_its_policy_exports(tmp_path, run):
    repertory.export_onnx(repertory.load_policy(HERE / run), tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["action"], {"obs": np.stack(observations(run))})
    np.testing.assert_allclose(actions, expected(run)["last"], atol=1e-5)


@every_run
def test_a_resume_with_nothing_to_do_keeps_its_counters_state_and_priorities(copy, run):
    before = expected(run)
    result = resume(copy, before["env_steps"], learner={"graphs": False})
    assert (result.env_steps, result.updates) == (before["env_steps"], before["updates"])
    assert "earlier: it has 512, and --env-steps counts them all" in result.reason
    checkpoint = latest_checkpoint(copy / "checkpoints")
    assert checkpoint.totals.invocations == 2  # So this invocation wrote it.
    assert checkpoint.totals.episodes == before["episodes"]
    for name, array in released_state(run).items():
        if not name.startswith("rng."):
            np.testing.assert_array_equal(checkpoint.learner[name], array, err_msg=name)
    old, new = released_columns(run), saved_rows(copy)
    if "priority" in old:
        np.testing.assert_allclose(np.sort(new["priority"]), np.sort(old["priority"]), rtol=1e-5)


@pytest.mark.slow
@every_run
def test_it_trains_on_with_every_saved_row(copy, run):
    assert_goes_on(copy, run)


@pytest.mark.parametrize("run", ["838c2bc/d3pg", "fc04362/d3pg"])
def test_it_resumes_from_its_mirror_alone(copy, run):
    shutil.rmtree(copy)
    assert_goes_on(copy, run, checkpoint={"mirror": str(copy.parent / "mirror")})
