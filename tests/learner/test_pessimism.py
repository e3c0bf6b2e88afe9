"""The blend of two critics, and how it follows their bias."""

import pytest
import torch

from repertory.learner.pessimism import SWING_UPDATES
from tests.learner.support import make_learner, same, trained


@pytest.mark.parametrize("atoms", [0, 11])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_blend_lies_that_share_of_the_way_from_the_mean_to_the_lowest(atoms, share):
    values = make_learner("sac", atoms=atoms, graphs=False)[0].algorithm.values
    outputs = torch.randn(2, 9, values.outputs, generator=torch.Generator().manual_seed(0))
    each = values.mean(outputs)
    expected = (1 - share) * each.mean(0) + share * each.amin(0)
    found = values.mean(values.blend(outputs, torch.tensor(float(share))))
    assert found.tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def share_after(learner, excess, swings):
    """With returns that are `excess` above its Q."""
    learner.compare_values(learner.metrics()["q"] + excess, round(swings * SWING_UPDATES))
    return learner.metrics()["pessimism"]


def test_it_falls_while_values_are_too_low_and_rises_while_they_are_too_high():
    learner = trained("sac", pessimism="auto", graphs=False)
    turns = (-1e3, 0.5), (1e3, 0.25), (1e6, 0.25), (1e3, 3), (-1e3, 0.5)
    assert [share_after(learner, *turn) for turn in turns] == [1, 0.75, 0.5, 0, 0.5]


def test_the_entropy_bonus_is_no_overestimate():
    learner = trained("sac", pessimism="auto", graphs=False)
    metrics = learner.metrics()
    assert metrics["entropy"] > 0
    assert share_after(learner, -1.01 * metrics["q_bonus"], 0.5) == 1
    assert share_after(learner, -0.99 * metrics["q_bonus"], 0.5) == 0.5


def test_a_recorded_update_follows_it():
    moved, still = (trained("sac", pessimism="auto", atoms=11) for _ in range(2))
    assert moved.update.enabled and same(moved.weights(), still.weights())
    share_after(moved, 1e3, 1)
    assert moved.step(2) and still.step(2) and moved.step(2) and still.step(2)
    assert not same(moved.weights(), still.weights())


def test_a_resume_keeps_it_unless_it_is_now_given():
    first = trained("sac", pessimism="auto", graphs=False)
    share_after(first, 1e3, 0.25)
    for given, expected in ("auto", 0.75), (0.5, 0.5):
        learner, _ = make_learner("sac", pessimism=given, graphs=False)
        learner.restore(first.state())
        assert learner.algorithm.context.pessimism == expected


def test_it_stays_where_an_endless_horizon_hides_the_bias():
    learner = trained("sac", pessimism="auto", gamma=1, graphs=False)
    assert share_after(learner, -1e3, 0.5) == 1
