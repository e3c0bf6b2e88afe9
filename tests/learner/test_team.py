"""Kernels that are divided among threads."""

import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.runs import eventually
from repertory.learner.recording.compiler import ir, runner
from repertory.learner.recording.compiler.targets import host_targets
from repertory.learner.recording.compiler.team import GRAINS, Team
from repertory.learner.recording.playback import record
from tests.learner.random_programs import judge, own_code
from tests.learner.support import same, trained


@contextmanager
def divided_into(parts):
    """Helpers are counted as present and never come, so the caller runs each part in turn."""
    team = Team(parts)
    team.call_helpers = lambda jit, most_parts: None
    team._board.view(np.int64)[[runner._PRESENT, runner.GRAIN]] = parts - 1, 0
    with team.at_work():
        torch.set_flush_denormal(False)
        yield lambda: team._board.view(np.int64)[0] // 256


@pytest.mark.slow
@pytest.mark.parametrize("parts", [2, 3, 8])
def test_the_parts_of_any_kernel_add_up_to_the_whole(parts):
    targets = host_targets()
    with own_code(), mock.patch.object(ir, "LEAST_PART_WORK", 1), divided_into(parts) as posted:
        for seed in range(40 * parts, 40 * parts + 40):
            judge(seed, targets[seed % len(targets)])
        assert posted() > 40


@pytest.mark.parametrize(
    "shape", [(1, 70, 33, 256), (2, 50, 64, 70), (3, 9, 40, 300), (1, 3, 9, 5)]
)
def test_a_product_is_added_once_however_it_is_divided(shape):
    members, rows, inner, columns = shape
    left, right = torch.randn(members, rows, inner), torch.randn(members, inner, columns)
    total = torch.zeros(members, rows, columns)
    with own_code(), mock.patch.object(ir, "LEAST_PART_WORK", 1):
        replay = record(lambda: total.add_(left @ right), host_targets()[0])
    for parts in range(2, 9):
        with divided_into(parts):
            replay()
    torch.testing.assert_close(total, 8 * left @ right, atol=1e-3, rtol=1e-4)


def test_real_threads_give_the_same_bits_and_end_with_their_team():
    def state(threads):
        team = Team(threads)
        with team.at_work():
            learner = trained("sac", 50, hidden=(192, 128), batch_size=128, resident=0.5)
        return learner.state(), team

    (alone, _), (helped, team) = state(1), state(3)
    assert same(alone, helped)
    helpers = [each for each in threading.enumerate() if each.name.startswith("kernels")]
    assert helpers
    del team
    eventually(lambda: not any(each.is_alive() for each in helpers), 10)


def test_an_index_out_of_range_in_any_part_is_an_error():
    table, index = torch.randn(10, 64), torch.zeros(4096, dtype=torch.long)
    replay = record(lambda: table.index_select(0, index), host_targets()[0])
    index[-1] = 10
    with divided_into(2) as posted, pytest.raises(IndexError):
        replay()
    assert posted() == 1


@pytest.mark.parametrize("fastest", GRAINS)
def test_a_team_settles_on_the_grain_that_is_fastest_and_follows_a_change(fastest):
    team = Team(2)
    for best in GRAINS[GRAINS.index(fastest) - 1], fastest:
        chosen = []
        for _ in range(400):
            chosen.append(int(team._words[runner.GRAIN]))
            team.note_time(1.0 if chosen[-1] == best else 1.3)
        assert chosen[-100:].count(best) >= 95
