from functools import cache, partial

import numpy as np
import pytest
import torch

from repertory.learner.acting import ActingPolicy
from repertory.learner.algorithms import ALGORITHMS
from repertory.protos.support.errors import DivergedError, InputError
from repertory.protos.support.settings import ReturnSettings
from tests.learner import reference
from tests.learner.support import IMAGE, VECTOR, make_learner, same, spec_for, trained

SUPPORT = {"atoms": 11, "v_min": -5, "v_max": 5}
CRITIC = {"critic_lr": 0.02}
SAC = CRITIC | {"temperature": 0.3, "temperature_lr": 0.05}
# For tests of a few updates that do not concern recordings: compiling would take far longer.
trained_eagerly = partial(trained, graphs=False)
eager_learner = partial(make_learner, graphs=False)


@pytest.mark.parametrize(
    ("name", "plain", "changes"),
    [
        ("td3", reference.TD3, CRITIC | {"target_noise": 0.6}),
        (
            "td3",
            reference.TD3,
            CRITIC | {"loss": "huber", "policy_period": 3, "max_grad_norm": 0.1},
        ),
        ("td3", reference.TD3, CRITIC | SUPPORT),
        ("sac", reference.SAC, SAC),
        ("sac", reference.SAC, SAC | SUPPORT | {"policy_period": 2, "critic_layer_norm": True}),
        ("sac", reference.SAC, SAC | {"target_policy": True, "policy_through_target": True}),
        ("sac", reference.SAC, SAC | {"learn_temperature": False, "critic_hidden": (15, 15)}),
        ("ddpg", reference.DDPG, CRITIC),
        ("ddpg", reference.DDPG, CRITIC | {"critic_layer_norm": False}),
        ("d3pg", reference.DDPG, CRITIC | {"saturation_penalty": 0.5}),
        ("d4pg", reference.DDPG, CRITIC | SUPPORT),
        ("dqn", reference.DQN, {"target_period": 4}),
        ("dqn", reference.DQN, {"target_period": 4, "double": True, "loss": "huber"}),
        ("dqn", reference.MunchausenDQN, {"target_period": 4, "munchausen": 0.9}),
        ("rainbow", reference.DQN, SUPPORT | {"target_period": 4}),
    ],
)
def test_updates_equal_a_plain_reference(name, plain, changes):
    unscaled = {"normalize_obs": False, "scale_rewards": False, "beta": 1.0}
    learner, replay = make_learner(name, lr=0.01, tau=0.3, **unscaled, **changes)
    generator = torch.Generator()
    generator.set_state(learner.generator.get_state())
    expected = plain(learner.state(), learner.settings, generator)
    losses = []
    for _ in range(7):
        learner.step()
        rows, _, probabilities = replay.last
        names = "obs.vector", "action", "reward", "discount", "next_obs.vector"
        weights = torch.tensor(probabilities.min() / probabilities)
        losses.append(expected.update(*(torch.tensor(rows[n]).double() for n in names), weights))

    state = learner.state()
    compared = [pair for net in expected.nets for pair in net.pairs(state)]
    assert len(compared) >= 12
    for tensor_name, ours, theirs in compared:
        torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0, msg=tensor_name)
    if name == "sac":
        assert state["log_temperature.value"] == pytest.approx(expected.log_alpha.item(), abs=1e-5)
    # Priorities are the losses before weighting. The last are sent with the next sample.
    for (_, sent), loss in zip(replay.priorities, losses[:-1], strict=True):
        np.testing.assert_allclose(sent, loss.detach(), atol=1e-4, rtol=1e-3)


OTHER_VALUES = {
    "batch_size": 8,
    "hidden": (9,),
    "activation": "elu",
    "initializer": "xavier",
    "layer_norm": True,
    "policy": "tests.networks:Policy",
    "optimizer": "rmsprop",
    "optimizer_kwargs": {"eps": 0.1},
    "lr": 0.05,
    "max_grad_norm": 1e-7,
    "loss": "huber",
    "tau": 0.5,
    "target_period": 3,
    "average_rate": 0.5,
    "normalize_obs": False,
    "scale_rewards": False,
    "beta": 0.9,
    "beta_updates": 3,
    "critic_hidden": (7,),
    "critic_layer_norm": True,
    "critic_lr": 0.05,
    "critic": "tests.networks:Critic",
    "saturation_penalty": 1.0,
    "target_noise": 0.05,
    "target_noise_clip": 0.01,
    "policy_period": 3,
    "temperature": 0.9,
    "learn_temperature": False,
    "temperature_lr": 0.1,
    "target_entropy": 5.0,
    "min_temperature": 0.5,
    "max_temperature": 0.01,
    "average_share": 1.0,
    "center_rewards": True,
    "target_policy": True,
    "policy_through_target": True,
    "atoms": 7,
    "v_min": -50,
    "v_max": 50,
    "double": True,
    "dueling": True,
    "noisy": True,
    "noisy_sigma": 0.1,
    "residual": True,
    "critic_residual": True,
    "random_shift": 2,
    "encoder": "small",
    "shared_encoder": True,
    "final_lr": 0,
    "critics": 1,
    "pessimism": 0,
    "sparse_obs": True,
    "center_images": True,
    "stretch_images": False,
    "munchausen": 0.9,
    "munchausen_temperature": 1,
    "softmax_temperature": 1,
    "conservatism": 1,
}
MEMORY_SETTINGS = ("memory", "memory_size", "sequence_length", "burn_in")
NEEDS = {
    "average_share": {"average_rate": 1},
    "critic_layer_norm": {"critic_layer_norm": False},
    "v_min": {"atoms": 5},
    "v_max": {"atoms": 5},
    "noisy_sigma": {"noisy": True},
    "random_shift": {"leaves": (VECTOR, IMAGE)},
    "encoder": {"leaves": (IMAGE.model_copy(update={"shape": (1, 36, 36)}),)},
    "center_images": {"leaves": (VECTOR, IMAGE)},
    "stretch_images": {"leaves": (IMAGE.model_copy(update={"is_fitted": True, "peak": 999}),)},
    "shared_encoder": {"leaves": (VECTOR, IMAGE)},
    "munchausen_temperature": {"munchausen": 0.9},
}


@cache
def weights_after_10_updates(name, /, **settings):
    learner, _ = eager_learner(name, **settings)
    for done in range(10):
        learner.follow_run(1 - done / 10)
        assert learner.step()
    return learner.weights()


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (name, key)
        for name in ("td3", "sac", "ddpg", "dqn")
        for key in ALGORITHMS[name].algorithm.Settings.model_fields
        # Actors apply the return settings: tests/system/test_inline.py follows them there.
        # Those of memory need actors too, and test_changed_settings.py has them.
        if key not in ("name", *ReturnSettings.model_fields, *MEMORY_SETTINGS)
    ],
)
def test_every_setting_changes_the_published_policy(name, key):
    # Soft targets must move in time to matter, and hard ones must fall behind.
    period = 8 if name == "dqn" else 2
    base = {"lr": 0.01, "target_period": period, **NEEDS.get(key, {})}
    changed = weights_after_10_updates.__wrapped__(name, **base | {key: OTHER_VALUES[key]})
    assert not same(changed, weights_after_10_updates(name, **base))


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("activation", ["relu", "elu", "gelu", "silu", "tanh", "leaky_relu"]),
        ("initializer", ["fan_in", "xavier", "he", "orthogonal"]),
        ("optimizer", ["adam", "adamw", "adamax", "radam", "rmsprop", "adadelta", "sgd"]),
    ],
)
def test_each_choice_trains_in_its_own_way(key, values):
    # test_kernels.py has each activation's compiled form, but not each optimiser's.
    options = {"graphs": key == "optimizer", "policy_period": 1}
    weights = [trained("td3", **options, **{key: value}).weights() for value in values]
    assert len({w["policy.body.1.layers.0.weight"].tobytes() for w in weights}) == len(values)


@pytest.mark.parametrize("name", ["td3", "sac"])
@pytest.mark.parametrize("critic", [None, "tests.networks:Critic"])
def test_twin_critics_and_targets_are_separate(name, critic):
    algorithm = trained_eagerly(name, critic=critic).algorithm
    inputs = {"vector": torch.ones(1, 5)}, torch.zeros(1, 3)
    values = torch.cat([algorithm.critic(*inputs), algorithm.target_critic(*inputs)])
    assert len(set(values.flatten().tolist())) == 4


def test_the_published_policy_is_the_polyak_average():
    learner, _ = eager_learner("ddpg", average_rate=0.25, lr=0.05)
    key = "body.1.layers.0.weight"
    average = learner.state()[f"policy.{key}"]
    for _ in range(5):
        learner.step()
        average = 0.75 * average + 0.25 * learner.state()[f"policy.{key}"]
    np.testing.assert_allclose(learner.weights()[f"policy.{key}"], average, atol=1e-6)
    assert np.abs(average - learner.state()[f"policy.{key}"]).max() > 0.01


def test_an_average_rate_of_1_publishes_the_online_weights():
    learner, key = trained_eagerly("sac", average_rate=1), "policy.body.1.layers.0.weight"
    np.testing.assert_array_equal(learner.weights()[key], learner.state()[key])


@pytest.mark.parametrize(("target_entropy", "limit"), [(100, 2), (-1000, -16)])
def test_the_log_temperature_is_clamped(target_entropy, limit):
    learner = trained_eagerly("sac", 10, temperature_lr=5, target_entropy=target_entropy)
    assert learner.state()["log_temperature.value"] == limit


def test_a_learned_temperature_stays_below_its_maximum():
    learner = trained_eagerly("sac", 10, temperature_lr=5, target_entropy=100, max_temperature=0.2)
    assert np.exp(learner.state()["log_temperature.value"]) == pytest.approx(0.2)


def test_a_learned_temperature_stays_above_its_minimum():
    learner = trained_eagerly(
        "sac", 10, temperature_lr=5, target_entropy=-100, min_temperature=0.02
    )
    assert np.exp(learner.state()["log_temperature.value"]) == pytest.approx(0.02)


def test_noisy_layers_are_redrawn_for_acting_and_silent_for_evaluation():
    learner = trained_eagerly("rainbow", noisy_sigma=5)
    policy = ActingPolicy(spec_for("rainbow"), learner.settings)
    policy.load(learner.weights())
    obs = {"vector": np.ones((1, 5), np.float32)}
    greedy = set()
    noisy = set()
    for _ in range(30):
        noisy.add(int(policy.act(obs, noise_scale=1)[0]))
        greedy.add(int(policy.act(obs)[0]))
    assert len(noisy) > 1
    assert len(greedy) == 1


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "torch") for name in ALGORITHMS), ("sac", ""), ("rainbow", "")]
)
def test_a_restored_learner_continues_to_the_bit(name, kernels, monkeypatch):
    monkeypatch.setenv("REPERTORY_KERNELS", kernels)
    options = {"leaves": (VECTOR, IMAGE) if kernels else (VECTOR,), "target_period": 4}
    first, first_replay = make_learner(name, **options)
    for _ in range(7):
        first.step()
    second, second_replay = make_learner(name, **options, seed=99)
    second.restore(first.state())
    second_replay.rng.bit_generator.state = first_replay.rng.bit_generator.state
    for _ in range(5):
        first.step()
        second.step()
    assert same(first.state(), second.state())


def test_state_from_a_gpu_loads_on_the_cpu():
    state = trained_eagerly("sac").state()
    del state["rng.cpu"]
    learner, _ = eager_learner("sac")
    learner.restore(state | {"rng.cuda": np.zeros(16, np.uint8)})
    assert same({k: v for k, v in learner.state().items() if k != "rng.cpu"}, state)


def test_adopted_networks_come_without_optimiser_state_or_counts():
    donor, (learner, _) = trained_eagerly("td3"), eager_learner("td3", seed=5)
    learner.adopt_networks(donor.state())
    assert same(learner.weights(), donor.weights())
    assert learner.updates == learner.state()["critic.optimizer.step"] == 0


def test_networks_of_another_shape_are_refused_by_name():
    with pytest.raises(InputError, match=r"layers\.0\.bias is \[12\] there and \[9\] here"):
        eager_learner("td3", hidden=(9, 10))[0].restore(trained_eagerly("td3").state())


def test_diverged_weights_are_never_handed_out():
    learner = trained("td3")
    learner.algorithm.policy.flat[0] = torch.nan
    learner.step()
    learner.step()
    for read in learner.weights, learner.state, learner.metrics:
        with pytest.raises(DivergedError, match="not finite"):
            read()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"policy": "tests.networks:wrong_size"}, r"must return \[B, 3\]"),
        ({"policy": "tests.networks:missing"}, "no function or class 'missing'"),
        ({"critic": "tests.networks:Policy"}, "algo.critic.*failed"),
        ({"optimizer_kwargs": {"momentun": 1}}, "algo.optimizer_kwargs.*momentun"),
    ],
)
def test_unfit_parts_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        make_learner("td3", **changes)
