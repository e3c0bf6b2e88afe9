"""Losses, value ranges, scaling and streamed batches, on small literal inputs."""

import numpy as np
import pytest
import torch

from repertory.learner.algorithm import Batch
from repertory.learner.horizon import Horizon
from repertory.learner.losses import project, squashed_gaussian, td_loss
from repertory.learner.rewards import RewardScaler
from repertory.learner.scaling import ObservationScaler
from repertory.learner.settings import CategoricalSettings
from repertory.learner.sources.source import importance_weights
from repertory.learner.values import CategoricalValues
from repertory.protos.spec import Leaf
from tests.learner.support import IMAGE, RandomReplay, settings_for, spec_for, streamed

CPU = torch.device("cpu")


def test_td_loss_refuses_a_column_against_a_row():
    assert td_loss(torch.tensor([1.0, 5.0]), torch.tensor([1.5, 2.0]), "huber").tolist() == [
        0.125,
        2.5,
    ]
    with pytest.raises(AssertionError):
        td_loss(torch.zeros(4, 1), torch.zeros(4), "mse")


def test_terminal_rewards_project_to_whole_distributions():
    positions = (torch.tensor([0.0, 5, 100, -100, 0.25])[:, None] + 5).expand(5, 11)
    projected = project(positions, torch.full((5, 11), 1 / 11))
    expected = torch.zeros(5, 11)
    expected[[0, 1, 2, 3, 4, 4], [5, 10, 10, 0, 5, 6]] = torch.tensor([1, 1, 1, 1, 0.75, 0.25])
    torch.testing.assert_close(projected, expected)


def test_the_squashed_density_stays_finite_where_tanh_saturates():
    action, log_prob = squashed_gaussian(
        torch.tensor([[50.0]]), torch.zeros(1, 1), torch.zeros(1, 1)
    )
    assert action.item() == 1
    assert log_prob.item() == pytest.approx(100 - np.log(4) - 0.5 * np.log(2 * np.pi))


def support(**ends):
    return CategoricalValues(CategoricalSettings(atoms=11, **ends), torch.tensor(0.5))


@pytest.mark.parametrize(
    ("ends", "rewards", "expected"),
    [
        ({}, [0, 0], [-1, 1]),
        ({}, [1, 1], [0, 20]),
        ({}, [-100, 100], [-100, 100]),
        ({"v_min": -3}, [1, 1], [-3, 20]),
        ({"v_min": 50}, [1, 1], [50, 70]),
        ({"v_min": -1, "v_max": 2}, [9, 9], [-1, 2]),
    ],
)
def test_the_value_range_comes_from_the_warm_up(ends, rewards, expected):
    values = support(**ends)
    values.calibrate(torch.tensor(rewards, dtype=torch.float32), torch.full((2,), 0.9))
    assert values.ends.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("ends", "high", "clipped"), [({}, 8, 0), ({"v_max": 1}, 1, 1)])
def test_a_free_end_widens_until_targets_fit(ends, high, clipped):
    values, logits = support(**ends), torch.zeros(2, 11)
    values.calibrate(torch.zeros(2), torch.zeros(2))
    batch = Batch({}, None, torch.full((2,), 8 * 0.5), torch.zeros(2), {}, None)
    for _ in range(1000):
        _, metrics = values.loss(logits, logits, batch)
    assert values.ends.tolist() == pytest.approx([-1, high], abs=0.03)
    assert metrics["clipped_mass"].item() == pytest.approx(clipped)


def test_only_real_elements_are_standardised_and_bytes_are_scaled_once():
    leaves = (
        Leaf(path=(0,), kind="real", shape=(2,)),
        Leaf(path=(1,), kind="binary", shape=(1,)),
        IMAGE,
    )
    scaler = ObservationScaler(spec_for("td3", leaves).seen, normalize=True)
    data = torch.tensor([[1e-3, 7, 1], [3e-3, 7, 1], [5e-3, 7, 0], [11e-3, 7, 1]])
    scaler.observe({"vector": data[:1], "image0": None}, 1)
    scaler.observe({"vector": data[1:], "image0": None}, 3)
    scaled = scaler({"vector": data, "image0": torch.tensor([51], dtype=torch.uint8)})
    first = (data[:, 0] - data[:, 0].mean()) / data[:, 0].std(correction=0)
    torch.testing.assert_close(
        scaled["vector"], torch.stack([first, torch.zeros(4), data[:, 2]], 1)
    )
    assert scaled["image0"].item() == pytest.approx(0.2)
    assert scaler({"vector": data * 1e6, "image0": torch.ones(1)})["vector"][0, 1] == 10


@pytest.mark.parametrize(
    ("rewards", "scale"), [([0, 0], 1), ([-500, 500], 1 / 500), ([4] + [0] * 9999, 10 / 4)]
)
def test_rewards_are_brought_to_unit_size(rewards, scale):
    settings = settings_for("td3")
    scaler = RewardScaler(settings, Horizon(settings, CPU), 1, CPU)
    for part in torch.tensor(rewards, dtype=torch.float32).chunk(2):
        scaler.observe(part, torch.full_like(part, 0.9), len(part), part.abs().max().numpy()[None])
    assert scaler.scale.item() == pytest.approx(scale)


def test_importance_weights_undo_the_draw():
    for chances, beta in ([0.25, 0.75], 1.0), ([0.1, 0.9], 0.5):
        weights = importance_weights(torch.tensor(chances), torch.tensor(beta))
        assert weights.tolist() == pytest.approx([1, 1 / 3])


def test_each_batch_mixes_the_whole_sample_and_priorities_find_their_rows():
    replay = RandomReplay(spec_for("td3"), batches=4)
    source = streamed(replay)
    assert source.ready(9) == 4
    rewards = replay.last.rows["reward"]
    for batch in range(4):
        rows, _ = source.draw(None)
        np.testing.assert_array_equal(rows["reward"], rewards[batch::4])
        source.report(rows["reward"])
    source.ready(1)
    ((keys, priorities),) = replay.priorities
    np.testing.assert_array_equal(priorities, rewards[keys[:, 2]])
