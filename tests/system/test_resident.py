"""Whole inline runs with either source of batches."""

import logging

import numpy as np
import pytest
import torch

from repertory.driver import weights
from repertory.protos.support.errors import InputError
from repertory.roles import learner
from repertory.store.checkpoints import latest_checkpoint
from tests.learner.support import same
from tests.roles.test_learner_role import leave_for_replay
from tests.system.support import saved_rows, train_inline


@pytest.mark.parametrize(
    ("resident", "words"),
    [
        ("auto", "The replay buffer is resident on the learner"),
        (False, "learner.resident is false"),
    ],
)
def test_a_run_says_where_its_batches_come_from_and_saves_priorities(
    tmp_path, caplog, resident, words
):
    with caplog.at_level(logging.INFO, "repertory"):
        train_inline(tmp_path, learner={"resident": resident}, replay={"prioritized": True})
    assert caplog.text.count(words) == 1
    assert len(np.unique(saved_rows(tmp_path)["priority"])) > 100


def test_bf16_reaches_the_learner_and_a_card_without_it_is_refused(tmp_path, monkeypatch):
    for bf16 in True, False:
        # Few eager updates show it. test_devices.py has recorded ones.
        sections = {"run": {"env_steps": 256}, "learner": {"bf16": bf16, "graphs": False}}
        train_inline(tmp_path / str(bf16), algo={"hidden": (64, 64)}, **sections)
    assert not same(*(latest_checkpoint(each).learner for each in tmp_path.glob("*/checkpoints")))
    monkeypatch.setattr(learner, "has_usable_gpu", lambda required: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    with pytest.raises(InputError, match=r"learner\.bf16: the Tesla T4 has no bfloat16"):
        train_inline(tmp_path / "old", learner={"bf16": True})


@pytest.mark.cuda
@pytest.mark.parametrize("resident", [True, False])
def test_a_run_learns_on_a_gpu_and_resumes_on_the_cpu(tmp_path, caplog, resident):
    replay, gpu = {"prioritized": True}, {"device": "cuda", "resident": resident, "fuse": resident}
    caplog.set_level("INFO", "repertory")
    first = train_inline(tmp_path, learner=gpu, replay=replay)
    assert "eagerly" not in caplog.text and "cannot fuse" not in caplog.text
    assert "CUDA graphs" + " of fused kernels" * resident in caplog.text
    assert len(np.unique(saved_rows(tmp_path)["priority"])) > 100
    more = {"resume": True, "env_steps": 2048}
    assert train_inline(tmp_path, run=more, learner={"device": "cpu"}).updates > first.updates


def test_a_copy_that_must_be_kept_and_outgrows_memory_ends_the_run_with_a_checkpoint(
    tmp_path, monkeypatch
):
    leave_for_replay(monkeypatch, 3.5e6)
    # That has room for one frame a row, and episodes of one step bring two.
    film = {"id": "tests.envs:Film", "kwargs": {"side": 30, "length": 1}}
    with pytest.raises(
        InputError, match=r"learner\.resident is true, but a copy of 1,000 transitions"
    ):
        train_inline(tmp_path, env=film, replay={"capacity": 1000}, learner={"resident": True})
    assert latest_checkpoint(tmp_path / "checkpoints").totals.updates > 0


@pytest.mark.parametrize("resident", [True, False])
def test_no_clock_changes_a_prioritised_run_or_its_resume(tmp_path, monkeypatch, resident):
    results = []
    for every_s in 0, 1000:
        # How often priorities go back, and how many updates one call makes.
        monkeypatch.setattr(weights, "SNAPSHOT_EVERY_S", every_s)
        monkeypatch.setattr(learner, "CALL_S", every_s + 1e-9)
        run_dir = tmp_path / str(every_s)
        for env_steps in 1024, 2048:
            train_inline(
                run_dir,
                run={"resume": True, "env_steps": env_steps},
                replay={"prioritized": True, "shards": 2, "capacity": 900, "warmup_rows": 256},
                pacing={"samples_per_insert": 12},
                learner={"resident": resident},
            )
        results.append(latest_checkpoint(run_dir / "checkpoints").learner | saved_rows(run_dir))
    assert same(*results)
