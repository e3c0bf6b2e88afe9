"""`Result.curves` is parsed late, and behaves as if it had been parsed when the run ended."""

import copy
import dataclasses
import json
import pickle
import random
import shutil

import numpy as np
import pytest

from repertory import Curves, Result, load_curves, result
from repertory.store import journal
from tests.system.support import train_inline


def append(run_dir, *records):
    with (run_dir / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def episode(at):
    return {"env_steps": 10 * at, "wall_s": at, "episode_return": -at}


def ended(run_dir):
    lines = (run_dir / "metrics.jsonl").read_bytes()
    return Result(run_dir, "finished", "", 30, 1, 3.0, None, None, {}, lines)


@pytest.fixture
def run_dir(tmp_path):
    append(tmp_path, *map(episode, (1, 2, 3)))
    return tmp_path


def test_train_does_not_parse_the_journal(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(result, "parse_records", lambda _: pytest.fail("it was parsed"))
        trained = train_inline(tmp_path, run={"env_steps": 64})
        assert "finished" in repr(trained)
        assert trained in {trained}
    shutil.rmtree(trained.run_dir)
    assert set(trained.curves.episodes.returns) == {5}


@pytest.mark.parametrize(
    "curves_of",
    [
        lambda each: each.curves,
        lambda each: pickle.loads(pickle.dumps(each)).curves,
        lambda each: copy.deepcopy(each).curves,
        lambda each: dataclasses.replace(each, status="stopped").curves,
    ],
)
def test_curves_outlast_a_resume_and_the_directory(run_dir, curves_of):
    first = ended(run_dir)
    append(run_dir, episode(2.5), episode(4))
    assert load_curves(run_dir).episodes.wall_s.tolist() == [1, 2, 2.5, 4]
    shutil.rmtree(run_dir)
    curves = curves_of(first)
    assert type(curves) is Curves
    np.testing.assert_array_equal(curves.episodes, [[10, 20, 30], [1, 2, 3], [-1, -2, -3]])
    assert curves.evaluations.returns.shape == (0,)


def test_curves_are_frozen_and_parsed_once(run_dir):
    first = ended(run_dir)
    assert first.curves is first.curves
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.curves = None


def test_curves_equal_those_from_a_list_of_all_records(run_dir):
    rng, wall_s = random.Random(0), 3.0
    for _ in range(500):
        wall_s = max(0, wall_s + (-rng.randint(0, 9) if rng.random() < 0.1 else 1))
        key = rng.choice(["episode_return", "eval_return", "loss"])
        append(run_dir, {"env_steps": rng.randrange(99), "wall_s": wall_s, key: rng.random()})
        if rng.random() < 0.05:
            with (run_dir / "metrics.jsonl").open("a") as file:
                file.write(rng.choice(['{"wall_s": 1', "[]", "\0\0", "{}", ""]) + "\n")
    records = journal.read_journal(run_dir / "metrics.jsonl")
    for key, curve in zip(("episode_return", "eval_return"), load_curves(run_dir), strict=True):
        expected = [(r["env_steps"], r["wall_s"], r[key]) for r in records if key in r]
        assert len(expected) > 20
        np.testing.assert_array_equal(np.transpose(curve), expected)
