"""One huge value sets no scale, and values that are merely large or rare still do."""

import numpy as np
import pytest
import torch

from repertory.learner.horizon import Horizon
from repertory.learner.rewards import RewardScaler
from repertory.learner.scaling import ObservationScaler
from repertory.learner.sources.extremes import KEPT, LargestRewards, ObservationPeaks
from repertory.protos.spec import Layout, Leaf
from tests.learner.support import settings_for

SENSORS = Layout((Leaf(path=("arm",), kind="real", shape=(3,)),), 1)


def survey(seed):
    """An ordinary element, a sparse one, and one with two far-apart modes."""
    values = torch.randn(1000, 3, generator=torch.Generator().manual_seed(seed))
    values[20:, 1] = 0
    values[::2, 2] += 1e5
    return values


@pytest.mark.parametrize("when", [0, 2])
@pytest.mark.parametrize("column", [0, 1])
def test_one_huge_observation_changes_no_statistic(when, column, caplog):
    clean, glitched = ObservationScaler(SENSORS, True), ObservationScaler(SENSORS, True)
    for seed in range(4):
        clean.observe({"vector": survey(seed)}, 1000)
    clean.name_outlier()
    assert not caplog.text and clean.gain[2] == pytest.approx(2e-5, rel=0.01)
    for seed in range(4):
        values = survey(seed)
        values[500, column] = -1e6 if seed == when else values[500, column]
        glitched.observe({"vector": values}, 1000)
    glitched.name_outlier()
    torch.testing.assert_close(glitched.gain, clean.gain, rtol=0.01, atol=0)
    assert f"obs['arm'][{column}] has an outlier, -1e+06" in caplog.text


@pytest.mark.parametrize("role", ["obs", "next_obs"])
def test_an_outlier_that_the_sample_misses_is_named_too(role, caplog):
    scaler, peaks = ObservationScaler(SENSORS, True), ObservationPeaks()
    peaks.add({f"{role}.vector": np.float32([[5, 1e3, 1e5]])})
    scaler.observe({"vector": survey(0)}, 1000, peaks.take())
    scaler.name_outlier()
    assert not caplog.text
    for row in [-1e6, 0, 0], [1, 1, 1]:
        peaks.add({f"{role}.vector": np.float32([row])})
    scaler.observe({"vector": survey(1)}, 1000, peaks.take())
    scaler.name_outlier()
    assert "obs['arm'][0] has an outlier, of size 1e+06" in caplog.text and not peaks.take()


@pytest.mark.cuda
def test_a_gpu_leaves_out_the_same_outliers_and_names_the_first(caplog):
    on_cpu, on_gpu = (ObservationScaler(SENSORS, True).to(each) for each in ("cpu", "cuda"))
    for seed in range(4):
        values = survey(seed)
        values[500, seed % 2] += 1e6 * seed
        on_cpu.observe({"vector": values}, 1000)
        on_gpu.observe({"vector": values.cuda()}, 1000)
    on_gpu.name_outlier()
    torch.testing.assert_close(on_gpu.gain.cpu(), on_cpu.gain)
    assert "obs['arm'][1] has an outlier, 1e+06" in caplog.text


def observe(scaler, largest, rewards):
    largest.add(np.float32(rewards))
    rewards = torch.tensor(rewards, dtype=torch.float32)
    scaler.observe(rewards, torch.zeros_like(rewards), len(rewards), largest.sizes)


@pytest.mark.parametrize("comes_first", [False, True])
def test_a_huge_reward_is_clipped_until_it_has_come_three_times(comes_first, caplog):
    settings, cpu, ends = settings_for("sac"), torch.device("cpu"), torch.zeros(2)
    scaler, largest = RewardScaler(settings, Horizon(settings, cpu), 2, cpu), LargestRewards()
    event = [1e6, 9e5]  # It is in two rows of two steps each.
    for rewards in (event, [0.5] * 99) if comes_first else ([0.5] * 99, event):
        observe(scaler, largest, rewards)
    observe(scaler, largest, event)
    assert scaler(torch.tensor([0.5, -1e6]), ends).tolist() == pytest.approx([1, -10])
    assert "reward of size 1e+06 is an outlier" in caplog.text
    observe(scaler, largest, event)
    small, huge = scaler(torch.tensor([0.5, 1e6]), ends).tolist()
    assert huge / small == pytest.approx(2e6) and huge <= 10


def test_a_row_that_is_drawn_again_counts_once():
    largest, rng = LargestRewards(), np.random.default_rng(0)
    rewards = rng.normal(size=200).astype(np.float32)
    for _ in range(30):
        drawn = rng.integers(200, size=100)
        largest.add(rewards[drawn], np.column_stack([drawn * 0, drawn * 0, drawn]))
    np.testing.assert_array_equal(largest.sizes, np.sort(abs(rewards))[::-1][:KEPT])


def test_each_channel_of_an_image_is_scaled_by_its_usual_peak():
    leaf = Leaf(path=(), kind="image", shape=(3, 5, 5), dtype="uint8", peak=255, is_fitted=True)
    scaler, images = ObservationScaler(Layout((leaf,), 1), True), torch.zeros(200, 3, 5, 5).byte()
    images[:, 0, 1, 1], images[:, 1, 2, 2], images[7, 0, 0, 0] = 4, 255, 255
    scaler.observe({"image0": images}, 200)
    scaled = scaler({"image0": images})["image0"]
    assert scaled[0].amax((1, 2)).tolist() == pytest.approx([1, 1, 0]) and scaled.max() == 10
