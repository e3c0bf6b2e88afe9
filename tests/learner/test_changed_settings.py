"""On a resume and on a warm start, each `algo` setting takes effect or is refused by name."""

import json
import shutil
from functools import cache

import pytest
from safetensors.numpy import load_file

import repertory
from repertory import InputError
from repertory.learner.algorithms import ALGORITHMS
from tests.learner.support import same

FOLLOW = "tests.compatibility.envs:Follow"
PIXELS = {"id": "tests.envs:Spotlight", "pixels": 8}
BASES = {
    "td3": {"name": "td3"},
    "scalar": {"name": "td3", "atoms": 0},
    "online": {"name": "td3", "average_rate": 1},
    "sac": {"name": "sac"},
    "fixed sac": {"name": "sac", "learn_temperature": False},
    "hybrid": {"name": "hybrid-sac"},
    "d4pg": {"name": "d4pg", "atoms": 5},
    # Small batches make more updates, and `beta` only moves after a few dozen.
    "rainbow": {"name": "rainbow", "batch_size": 6, "atoms": 5, "v_min": -5, "v_max": 5},
    "dqn": {"name": "dqn"},
    "munchausen": {"name": "rainbow", "atoms": 5, "munchausen": 0.9},
    "memory": {"name": "td3", "memory": "gru", "sequence_length": 4, "batch_size": 4},
    "pixels": {"name": "ddpg"},
    "momentum": {"name": "td3", "optimizer": "sgd", "optimizer_kwargs": {"momentum": 0.9}},
}
BOTH, WARM_START, NEITHER = {"resume", "init_from"}, {"init_from"}, set()
# The stored run, a setting, its new value, and where that takes effect.
CHANGES = [
    ("td3", "name", "sac", NEITHER),
    ("td3", "gamma", 0.5, WARM_START),
    ("td3", "n_step", 2, WARM_START),
    ("td3", "segments", True, WARM_START),
    ("td3", "standardize_rewards", True, WARM_START),
    ("td3", "batch_size", 8, BOTH),
    ("td3", "hidden", 5, NEITHER),
    ("td3", "activation", "tanh", NEITHER),
    ("td3", "initializer", "he", NEITHER),
    ("td3", "layer_norm", True, NEITHER),
    ("td3", "residual", True, NEITHER),
    ("td3", "critic_residual", True, NEITHER),
    ("td3", "shared_encoder", True, NEITHER),
    ("td3", "final_lr", 0, BOTH),
    ("pixels", "random_shift", 2, BOTH),
    ("pixels", "encoder", "nature", NEITHER),
    ("pixels", "center_images", False, NEITHER),
    ("pixels", "stretch_images", False, NEITHER),
    ("sac", "critics", 1, NEITHER),
    ("sac", "pessimism", 0, BOTH),
    ("rainbow", "munchausen", 0.9, BOTH),
    ("munchausen", "munchausen_temperature", 1, BOTH),
    ("dqn", "softmax_temperature", 1, BOTH),
    ("rainbow", "conservatism", 1, BOTH),
    ("td3", "conservatism", 1, BOTH),
    ("td3", "policy", "tests.networks:Policy", NEITHER),
    ("td3", "optimizer", "adamw", WARM_START),
    ("td3", "optimizer_kwargs", {"eps": 0.1}, BOTH),
    ("td3", "optimizer_kwargs", {"amsgrad": True}, BOTH),
    ("momentum", "optimizer_kwargs", {"momentum": 0}, BOTH),
    ("td3", "lr", 0.1, BOTH),
    ("td3", "max_grad_norm", 1e-3, BOTH),
    ("scalar", "loss", "huber", BOTH),
    ("td3", "tau", 0.5, BOTH),
    ("td3", "target_period", 3, BOTH),
    ("td3", "average_rate", 0.5, BOTH),
    ("online", "average_share", 1, BOTH),
    ("td3", "center_rewards", False, NEITHER),
    ("sac", "max_temperature", 0.03, BOTH),
    ("td3", "normalize_obs", False, NEITHER),
    ("td3", "scale_rewards", False, NEITHER),
    ("td3", "critic_hidden", 5, NEITHER),
    ("td3", "critic_layer_norm", False, NEITHER),
    ("td3", "sparse_obs", False, NEITHER),
    ("td3", "critic_lr", 0.1, BOTH),
    ("td3", "critic", "tests.networks:Critic", NEITHER),
    ("td3", "saturation_penalty", 1, BOTH),
    ("td3", "target_noise", 0, BOTH),
    ("td3", "target_noise_clip", 0, BOTH),
    ("td3", "policy_period", 1, BOTH),
    ("sac", "temperature", 0.7, NEITHER),
    ("fixed sac", "temperature", 0.7, BOTH),
    ("sac", "learn_temperature", False, BOTH),
    ("fixed sac", "learn_temperature", True, BOTH),
    ("sac", "temperature_lr", 0.1, BOTH),
    ("sac", "target_entropy", 5, BOTH),
    ("sac", "min_temperature", 0.5, BOTH),
    ("td3", "memory", "gru", NEITHER),
    ("memory", "memory_size", 5, NEITHER),
    ("memory", "sequence_length", 6, WARM_START),
    ("memory", "burn_in", 0, WARM_START),
    ("sac", "target_policy", True, NEITHER),
    ("sac", "policy_through_target", True, BOTH),
    ("hybrid", "choice_entropy", 0.9, BOTH),
    ("d4pg", "atoms", 7, NEITHER),
    ("d4pg", "v_min", -100, NEITHER),
    ("rainbow", "v_max", 100, NEITHER),
    ("rainbow", "beta", 1, BOTH),
    ("rainbow", "beta_updates", 1, BOTH),
    ("rainbow", "double", False, BOTH),
    ("rainbow", "dueling", False, NEITHER),
    ("rainbow", "noisy", False, NEITHER),
    ("rainbow", "noisy_sigma", 0.1, NEITHER),
]


def train(run, algo, **sections):
    """Returns the learner's last state."""
    env = {"id": FOLLOW, "kwargs": {"discrete": algo["name"] in ("dqn", "rainbow", "hybrid-sac")}}
    if "sequence_length" in algo:  # Its episodes outlast a sequence.
        env = {"id": "examples.recall:Cue", "kwargs": {"continuous": True}}
    repertory.train(
        run={"inline": True} | run,
        env=PIXELS if algo["name"] == "ddpg" else env,
        algo={"hidden": 4, "batch_size": 16} | algo,
        actors={"count": 1},
        replay={"warmup_rows": 64, "capacity": 2048},
        learner={"graphs": False},
        pacing={"samples_per_insert": 0.5},
        eval={"episodes": 1},
        quiet=True,
        **sections,
    )
    return load_file(max(run["dir"].glob("checkpoints/*.safetensors")))


@pytest.fixture(scope="module")
def go_on(tmp_path_factory):
    """Trains on from a stored run, with changes. Returns the folder and the learner's state."""

    @cache
    def stored(base):
        train({"dir": (folder := tmp_path_factory.mktemp("stored")), "env_steps": 256}, BASES[base])
        return folder

    @cache
    def run(base, way, changes):
        folder = tmp_path_factory.mktemp(way) / "run"
        if way == "resume":
            shutil.copytree(stored(base), folder)
        start = {"resume": True} if way == "resume" else {"init_from": stored(base)}
        limits = {"dir": folder, "env_steps": 512}
        return folder, train(limits | start, BASES[base] | json.loads(changes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPERTORY_KERNELS", "torch")  # Compiling would take most of the time.
        yield lambda base, way, **changes: run(base, way, json.dumps(changes))


def test_every_setting_is_tried():
    settings = {key for entry in ALGORITHMS.values() for key in entry.Settings.model_fields}
    assert {key for _, key, _, _ in CHANGES} == settings


@pytest.mark.parametrize("way", sorted(BOTH))
def test_the_same_settings_give_the_same_state(go_on, way):
    """Or a difference would show nothing. A critic's widths are `hidden` unless they are set."""
    assert same(go_on("td3", way)[1], go_on("td3", way, critic_hidden=4)[1])


@pytest.mark.parametrize("way", sorted(BOTH))
@pytest.mark.parametrize(("base", "key", "value", "ways"), CHANGES)
def test_a_setting_takes_effect_or_is_refused_by_name(go_on, way, base, key, value, ways):
    if way in ways:
        assert not same(go_on(base, way)[1], go_on(base, way, **{key: value})[1])
    else:
        with pytest.raises(InputError, match=rf"algo\.{key} (cannot change|is )"):
            go_on(base, way, **{key: value})


@pytest.mark.parametrize("way", sorted(BOTH))
@pytest.mark.parametrize("base", ["sac", "fixed sac"])
def test_a_fixed_temperature_is_the_one_that_is_set(go_on, way, base):
    folder, _ = go_on(base, way, learn_temperature=False, temperature=0.7)
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["temperature"] == pytest.approx(0.7)


def test_a_warm_start_need_not_repeat_first_values_or_what_shapes_the_networks(tmp_path):
    first = {"name": "d4pg", "initializer": "he", "v_min": -50, "v_max": 50, "activation": "elu"}
    train({"dir": tmp_path / "old", "env_steps": 256}, first)
    run = {"dir": tmp_path / "new", "init_from": tmp_path / "old", "env_steps": 256}
    with pytest.raises(InputError, match=r"algo\.activation is elu in .*, not relu"):
        train(run, {"name": "d4pg", "activation": "relu"})
    assert not run["dir"].exists()
    state = train(run, {"name": "d3pg"})
    assert repertory.load_policy(run["dir"]).stored.algo.activation == "elu"
    assert state["values.ends"].tolist() == pytest.approx([-50, 50], abs=5)
