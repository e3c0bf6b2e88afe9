"""Actions of several choices, and masks, against plain loops."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from repertory.learner.algorithm import Batch, Due
from repertory.learner.algorithms import default_algorithm
from repertory.learner.learner import Learner
from repertory.learner.networks.choices import Choices
from repertory.learner.networks.encoders import MOTION_GAIN, STILL_GAIN, Encoder
from repertory.protos.actions import ChoiceActions
from repertory.protos.spec import EnvSpec, MaskSource
from tests.learner.support import VECTOR, RandomReplay, settings_for, streamed

SIZES = (2, 2, 5, 3, 3)
STARTS = np.cumsum((0, *SIZES[:-1]))
ACTIONS = ChoiceActions(shape=(5,), dtype="int64", sizes=SIZES, starts=(0,) * 5)
MASKED = EnvSpec(leaves=(VECTOR,), actions=ACTIONS, mask=MaskSource(place="method"))


def test_each_operation_equals_a_loop_over_the_choices():
    generator, choices = torch.Generator().manual_seed(0), Choices(ACTIONS)
    values, value = torch.randn(9, 15, generator=generator), torch.randn(9, generator=generator)
    mask = (torch.rand(9, 15, generator=generator) < 0.6).byte()
    mask[:, STARTS] = 1
    best = choices.best(values, mask)
    dueling = choices.dueling(value[:, None, None], values[..., None])[..., 0]
    for row in range(9):
        picked, entropy = [], 0
        for choice, (start, size) in enumerate(zip(STARTS, SIZES, strict=True)):
            own = values[row, start : start + size]
            legal = [option for option in range(size) if mask[row, start + option]]
            assert best[row, choice] == max(legal, key=own.__getitem__)
            torch.testing.assert_close(dueling[row, start : start + size], own + value[row])
            picked.append(own[best[row, choice]])
            entropy += torch.distributions.Categorical(logits=own[legal]).entropy()
        torch.testing.assert_close(choices.joint(values[..., None], best)[row, 0], sum(picked) / 5)
        torch.testing.assert_close(choices.entropy(values, mask)[row], entropy)
        assert choices.one_hot(best)[row].nonzero()[:, 0].tolist() == list(
            best[row].numpy() + STARTS
        )


def choices_of(*sizes):
    return ChoiceActions(shape=(len(sizes),), dtype="int64", sizes=sizes, starts=(0,) * len(sizes))


def test_the_options_of_a_lone_choice_average_to_the_value():
    value, advantages = torch.tensor([[[10.0]]]), torch.tensor([[[1.0], [2.0], [6.0]]])
    assert Choices(choices_of(3)).dueling(value, advantages).flatten().tolist() == [8, 9, 13]


@pytest.mark.parametrize(
    ("sizes", "for_speed", "otherwise"),
    [((64,), "dqn", "rainbow"), ((65,), "decqn", "decqn"), ((2, 2), "decqn", "decqn")],
)
def test_the_default_algorithm_depends_on_the_options(sizes, for_speed, otherwise):
    spec = EnvSpec(leaves=(VECTOR,), actions=choices_of(*sizes))
    assert [default_algorithm(spec, each) for each in (True, False)] == [for_speed, otherwise]


def learner_for(name, spec=MASKED, graphs=False, **changes):
    settings = settings_for(name, **changes)
    return Learner(spec, settings, streamed(RandomReplay(spec)), seed=0, graphs=graphs)


@pytest.mark.parametrize("name", ["dqn", "decqn", "hybrid-sac"])
def test_the_target_is_the_value_of_the_only_action_that_the_next_mask_allows(name):
    algorithm = learner_for(name).algorithm
    generator = torch.Generator().manual_seed(0)
    obs, next_obs = ({"vector": torch.randn(16, 5, generator=generator)} for _ in range(2))
    action, only = (
        (torch.rand(16, 5, generator=generator) * torch.tensor(SIZES)).long() for _ in range(2)
    )
    next_obs["mask"] = Choices(ACTIONS).one_hot(only).byte()
    with torch.no_grad():
        if name == "hybrid-sac":
            q, next_q = (
                algorithm._values(algorithm.critic, *pair, torch.zeros(16, 0))
                for pair in ((obs, action), (next_obs, only))
            )
            expected = (q - 0.5 * next_q.amin(1, keepdim=True)).square().sum(1)
        else:
            expected = (algorithm.q(obs, action) - 0.5 * algorithm.q(next_obs, only)).square()
    batch = Batch(obs, action, torch.zeros(16), torch.full((16,), 0.5), next_obs, torch.ones(16))
    torch.testing.assert_close(algorithm.update(batch, Due(True, True)).priorities, expected)


def test_hybrid_sac_keeps_trying_legal_options_that_it_thinks_poor():
    network = learner_for("hybrid-sac").algorithm.network
    network.temperature.fill_(1e-9)
    obs = {"vector": torch.ones(20_000, 5), "mask": torch.ones(20_000, sum(SIZES)).byte()}
    obs["mask"][:, STARTS[2]] = 0
    with torch.no_grad():
        chosen = network.act(obs, 1.0, torch.Generator().manual_seed(0))[:, 2]
    shares = (chosen.long().bincount(minlength=5) / len(chosen)).tolist()
    assert shares[0] == 0
    assert sorted(shares[1:]) == pytest.approx([0.025, 0.025, 0.025, 0.925], abs=0.006)


@pytest.mark.parametrize("name", ["decqn", "rainbow", "hybrid-sac"])
def test_updates_on_masked_choices_are_replayed(name, caplog):
    learner = learner_for(name, graphs=True)
    assert learner.step() and learner.step()
    assert learner.update.enabled and not caplog.text and np.isfinite(learner.metrics()["q"])


@pytest.mark.parametrize("height", [5, 16, 17, 19, 22, 30, 35, 36, 41, 47, 64, 83, 84, 95])
@pytest.mark.parametrize(("kind", "frames"), [("nature", 1), ("small", 1), ("small", 4)])
def test_every_pixel_reaches_the_features(height, kind, frames):
    shape = (frames, height, height + 3)
    encoder, image = (
        Encoder({"image0": shape}, Mock(pads_images=True, frame_stack=frames), kind, motion=True),
        torch.ones(1, *shape, requires_grad=True),
    )
    for parameter in encoder.parameters():
        torch.nn.init.constant_(parameter, 0.01)
    encoder({"image0": image}).sum().backward()
    assert (image.grad > 0).all()


def test_the_small_encoder_amplifies_what_moves_between_frames_and_damps_the_rest():
    spec = Mock(pads_images=True, frame_stack=4)
    first = Encoder({"image0": (4 * 3, 42, 42)}, spec, "small", motion=True).images["image0"][0]
    frames = torch.rand(2, 4, 3, 42, 42, generator=torch.Generator().manual_seed(0))
    still = frames.mean(1, keepdim=True)
    scaled = ((frames - still) * MOTION_GAIN + still * STILL_GAIN).flatten(1, 2)
    expected = torch.nn.functional.conv2d(scaled, first.weight, first.bias, first.stride)
    torch.testing.assert_close(first(frames.flatten(1, 2)), expected)
