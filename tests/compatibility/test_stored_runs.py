"""Runs that release 838c2bc wrote, by `scripts/record_release.py`, open, act and resume."""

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
from tests.compatibility.surface import ALGORITHMS
from tests.system.support import saved_rows

STORED = Path(__file__).parent / "838c2bc"
MIRRORED = "d3pg"
every_algorithm = pytest.mark.parametrize("algo", ALGORITHMS)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A copy of the stored runs. It is the current directory, as the mirror's path is relative."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))
    return tmp_path / "runs"


def expected(algo):
    return json.loads((STORED / f"{algo}.json").read_text())


def observations(algo):
    """One episode's, in order."""
    arrays = load_file(STORED / f"{algo}-observations.safetensors")
    if "obs" in arrays:
        return list(arrays["obs"])
    return [dict(zip(arrays, parts, strict=True)) for parts in zip(*arrays.values(), strict=True)]


def released_rows(algo):
    """Read without the product's help."""
    chunks = [
        load_file(file) for file in (STORED / algo).glob("checkpoints/replay-*/*.safetensors")
    ]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def released_state(algo):
    return load_file(max((STORED / algo).glob("checkpoints/*.safetensors")))


def as_multiset(rows, columns):
    table = zip(*(rows[name] for name in columns), strict=True)
    return Counter(tuple(value.tobytes() for value in row) for row in table)


def resume(run_dir, env_steps, **sections):
    run = {"dir": run_dir, "resume": True, "env_steps": env_steps}
    return repertory.train(quiet=True, run=run, **sections)


def assert_goes_on(run_dir, algo, **sections):
    before, old_rows = expected(algo), released_rows(algo)
    result = resume(run_dir, before["env_steps"] + 128, **sections)
    assert (result.status, result.env_steps) == ("finished", before["env_steps"] + 128)
    state = latest_checkpoint(run_dir / "checkpoints").learner
    assert result.updates == state["updates"] > before["updates"]
    columns = sorted(old_rows.keys() - {"priority"})
    old, new = as_multiset(old_rows, columns), as_multiset(saved_rows(run_dir), columns)
    assert old <= new
    assert (old.total(), new.total()) == (before["env_steps"], result.env_steps)
    for name, (_, _, returns) in before["curves"].items():
        now = getattr(result.curves, name).returns.tolist()
        assert now[: len(returns)] == returns and len(now) > len(returns)


@every_algorithm
@pytest.mark.parametrize("which", ["last", "best"])
def test_its_policies_act_as_they_did(algo, which):
    policy = repertory.load_policy(STORED / algo, best=which == "best")
    actions = [policy.act(obs) for obs in observations(algo)]
    np.testing.assert_allclose(actions, expected(algo)[which], atol=1e-5)


@every_algorithm
def test_its_policy_scores_as_it_did(algo):
    evaluation = repertory.evaluate(repertory.load_policy(STORED / algo), episodes=3, seed=1)
    assert evaluation.mean_return == pytest.approx(expected(algo)["mean_return"], abs=1e-4)


@every_algorithm
def test_its_curves_load(algo):
    curves = repertory.load_curves(STORED / algo)._asdict()
    assert {name: np.array(c).tolist() for name, c in curves.items()} == expected(algo)["curves"]


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["td3", "rainbow"])
def test_its_policy_exports(tmp_path, algo):
    repertory.export_onnx(repertory.load_policy(STORED / algo), tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (actions,) = session.run(["action"], {"obs": np.stack(observations(algo))})
    np.testing.assert_allclose(actions, expected(algo)["last"], atol=1e-5)


@every_algorithm
def test_a_resume_with_nothing_to_do_keeps_its_counters_state_and_priorities(runs, algo):
    before = expected(algo)
    result = resume(runs / algo, before["env_steps"], learner={"graphs": False})
    assert (result.env_steps, result.updates) == (before["env_steps"], before["updates"])
    checkpoint = latest_checkpoint(runs / algo / "checkpoints")
    assert checkpoint.totals.invocations == 2  # So this invocation wrote it.
    assert checkpoint.totals.episodes == before["episodes"]
    for name, array in released_state(algo).items():
        if not name.startswith("rng."):
            np.testing.assert_array_equal(checkpoint.learner[name], array, err_msg=name)
    old, new = released_rows(algo), saved_rows(runs / algo)
    if "priority" in old:
        np.testing.assert_allclose(np.sort(new["priority"]), np.sort(old["priority"]), rtol=1e-5)


@pytest.mark.slow
@every_algorithm
def test_it_trains_on_with_every_saved_row(runs, algo):
    assert_goes_on(runs / algo, algo)


def test_it_resumes_from_its_mirror_alone(runs):
    shutil.rmtree(runs / MIRRORED)
    assert_goes_on(runs / MIRRORED, MIRRORED, checkpoint={"mirror": str(runs / "mirror")})


def test_a_run_of_format_1_from_before_the_release_opens_and_resumes(tmp_path):
    run_dir = shutil.copytree(STORED.parent / "format-1", tmp_path / "run")
    before = json.loads((run_dir / "expected.json").read_text())
    for best in False, True:
        action = repertory.load_policy(run_dir, best=best).act(np.float32(before["obs"]))
        assert action.tolist() == pytest.approx(before["best" if best else "last"], abs=1e-6)
    result = resume(run_dir, before["env_steps"] + 256)
    state = latest_checkpoint(run_dir / "checkpoints").learner
    assert result.updates == state["updates"] > before["updates"]
    assert len(saved_rows(run_dir)["reward"]) == result.env_steps == before["env_steps"] + 256
