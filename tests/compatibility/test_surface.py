"""Every public name, flag, key, RPC and metric of release 838c2bc is still there."""

import json
from pathlib import Path

import pytest

from tests.compatibility import surface
from tests.system.support import train_inline

RELEASED = json.loads((Path(__file__).parent / "838c2bc" / "surface.json").read_text())


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    return surface.describe(tmp_path_factory.mktemp("surface"))


@pytest.mark.parametrize("part", RELEASED)
def test_nothing_public_is_lost(current, part):
    assert surface.losses(RELEASED[part], current[part]) == []


def test_a_removal_a_change_and_a_new_requirement_are_losses_and_an_addition_is_not():
    old = {"gone": True, "f": {"position": 0, "required": ["a", "b"]}}
    new = {"added": True, "f": {"position": 1, "required": ["a", "c"]}}
    assert surface.losses(old, new) == [
        "/gone: is gone",
        "/f/position: was 0, is 1",
        "/f/required: now also c",
    ]


def test_variables_give_the_token_and_the_folder_of_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REPERTORY_TOKEN", "a-long-secret")
    monkeypatch.setenv("REPERTORY_RUNS_IN", str(tmp_path / "runs"))
    tokens = set()
    train_inline(
        "mine",
        lambda report: tokens.add((tmp_path / "runs/mine/token").read_text()),
        run={"env_steps": 256},
        learner={"graphs": False},
    )
    assert tokens == {"a-long-secret"}
