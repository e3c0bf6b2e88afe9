"""Residual layers, the falling rate, held noise, random shifts and the shared encoder."""

import numpy as np
import pytest
import torch

from repertory.learner.acting import ActingPolicy
from repertory.learner.networks.pixels import randomly_shifted
from repertory.learner.scaling import ObservationScaler
from repertory.protos.spec import Leaf
from tests.learner.support import IMAGE, VECTOR, make_learner, same, spec_for, trained

EVERY_PART = {"residual": True, "random_shift": 1, "final_lr": 0, "leaves": (VECTOR, IMAGE)}
EVERY_PART |= {"sparse_obs": True, "center_images": True}
WITH_CRITIC = EVERY_PART | {"critic_residual": True, "shared_encoder": True, "policy_period": 2}
CASES = {
    "sac": WITH_CRITIC | {"atoms": 11, "pessimism": 0.3},
    "td3": WITH_CRITIC | {"atoms": 11},
    "ddpg": WITH_CRITIC,
    "hybrid-sac": WITH_CRITIC,
    "rainbow": EVERY_PART | {"munchausen": 0.9},
}


def falling(name, shares_left, **options):
    learner, _ = make_learner(name, batches=2, **options)
    for share in shares_left:
        learner.follow_run(share)
        assert learner.step()
    return learner


@pytest.mark.parametrize("name", CASES)
def test_the_parts_are_recorded_and_give_what_eager_autograd_gives(name, monkeypatch):
    monkeypatch.setenv("REPERTORY_KERNELS", "torch")
    taped, eager = (
        falling(name, np.linspace(1, 0.1, 8), graphs=graphs, **CASES[name])
        for graphs in (True, False)
    )
    assert taped.update.enabled
    assert same(taped.state(), eager.state())


@pytest.mark.parametrize("name", ["sac", "rainbow"])
def test_the_parts_are_compiled(name):
    compiled, eager = (
        falling(name, np.linspace(1, 0.1, 4), graphs=graphs, **CASES[name])
        for graphs in (True, False)
    )
    assert compiled.update.method == trained(name).update.method != eager.update.method
    assert compiled.metrics() == pytest.approx(eager.metrics(), rel=1e-2, abs=1e-4)


@pytest.mark.parametrize(("share_left", "lr"), [(1, 0.01), (0.5, 0.006), (0, 0.002)])
def test_the_rate_falls_in_a_line(share_left, lr):
    learner = falling("sac", [share_left], lr=0.01, final_lr=0.002, graphs=False)
    assert learner.metrics()["lr"] == pytest.approx(lr)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_no_weight_moves_once_the_rate_has_fallen_to_0(optimizer):
    learner = falling("td3", [1, 0], final_lr=0, optimizer=optimizer)
    before = learner.algorithm.critic.flat.clone()
    assert learner.step()
    assert torch.equal(learner.algorithm.critic.flat, before)


def test_a_shift_is_a_crop_of_the_image_with_its_edges_repeated():
    images = torch.arange(2 * 6 * 7.0).reshape(1, 2, 6, 7).expand(400, -1, -1, -1)
    padded = np.pad(images[0], ((0, 0), (2, 2), (2, 2)), mode="edge")
    crops = {padded[:, y : y + 6, x : x + 7].tobytes() for y in range(5) for x in range(5)}
    shifted = randomly_shifted(images, 2, torch.Generator().manual_seed(0))
    assert {image.numpy().tobytes() for image in shifted} == crops


def test_only_the_critic_trains_the_shared_encoder():
    def encoder(**changes):
        options = {"shared_encoder": True, "policy_period": 1, "critic_lr": 0.01}
        state = trained("td3", 1, leaves=(IMAGE,), graphs=False, **options | changes).state()
        return {name: array for name, array in state.items() if name.startswith("encoder.images")}

    assert same(encoder(), encoder(saturation_penalty=100, lr=0.5))
    assert not same(encoder(), encoder(loss="huber"))


def test_a_stochastic_policy_explores_with_the_noise_that_it_is_handed():
    learner = trained("sac", graphs=False)
    policy = ActingPolicy(spec_for("sac"), learner.settings)
    policy.load(learner.weights())
    obs = {"vector": np.ones((2, 5), np.float32)}
    calm, pushed = (
        policy.act(obs | {"noise": np.full((2, 3), x, np.float32)}, 1.0) for x in (0, 1)
    )
    np.testing.assert_allclose(calm, policy.act(obs), atol=1e-6)
    assert (pushed > calm).all()


def test_a_sparse_element_is_scaled_by_its_size_when_it_is_not_zero():
    layout = spec_for("td3", (Leaf(path=(), kind="real", shape=(3,)),)).seen
    data = torch.zeros(1000, 3)
    data[:, 0] = torch.linspace(1, 2, 1000)
    data[::100, 1] = 50
    scaled = {}
    for sparse in False, True:
        scaler = ObservationScaler(layout, normalize=True, sparse=sparse)
        for part in data.chunk(2):
            scaler.observe({"vector": part}, len(part))
        scaled[sparse] = scaler({"vector": torch.tensor([[2, 50, 0.5]])})["vector"][0]
    dense = scaled[False][0].item()
    assert scaled[False].tolist() == pytest.approx([dense, 9.95, 10], abs=0.01)
    assert scaled[True].tolist() == pytest.approx([dense, 1, 0.5], abs=0.01)


def test_munchausens_bonus_is_left_out_of_reported_values():
    plain = trained("dqn", graphs=False)
    widened, _ = make_learner("dqn", munchausen=0.9, munchausen_temperature=1, graphs=False)
    widened.restore(plain.state())
    obs, action = {"vector": torch.ones(1, 5)}, torch.zeros(1, dtype=torch.long)
    with torch.no_grad():
        bonus = 0.9 * plain.algorithm.policy(obs)[0, :, 0].log_softmax(0)[0].clamp(min=-1)
        found, with_bonus = (each.algorithm.q(obs, action) for each in (widened, plain))
    assert found.item() == pytest.approx((with_bonus - bonus).item(), abs=1e-5)
