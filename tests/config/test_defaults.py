"""The defaults that follow from the task and the machine."""

from itertools import pairwise

import numpy as np
import pytest
from gymnasium import spaces

from repertory import Config
from repertory.config.files import parse_config
from repertory.learner.settings import SACSettings
from repertory.machine import Machine
from repertory.protos.spec import Task
from repertory.store.directory import RunDirectory
from tests.actors.support import spec_of
from tests.plans import plan_for

VECTOR, TORQUES = spaces.Box(-1, 1, (17,)), spaces.Box(-1, 1, (6,))
CAMERA = spaces.Box(0, 255, (84, 84, 3), np.uint8)
GPU = Machine(has_gpu=True)
SIZES = lambda n: (n, 3), lambda n: (17, n)


def fitted(obs=VECTOR, actions=TORQUES, steps=1000, machine=None, env="Any", **sections):
    return plan_for(None, Task(spec_of(obs, actions), steps), machine, env=env, **sections)


def values(plan):
    return parse_config(plan.text, "").values


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg", "d3pg", "d4pg"])
@pytest.mark.parametrize(("actions", "expected"), [(1, 0.05), (25, 0.01)])
def test_targets_move_faster_with_fewer_actions(name, actions, expected):
    algo = fitted(actions=spaces.Box(-1, 1, (actions,)), algo=name).algo
    assert algo.tau / algo.policy_period == pytest.approx(expected)


@pytest.mark.parametrize("name", ["td3", "ddpg", "d3pg", "d4pg"])
@pytest.mark.parametrize(("actions", "n_step"), [(1, 4), (8, 3)])
def test_deterministic_policies_share_their_returns_and_their_delay(name, actions, n_step):
    algo = fitted(actions=spaces.Box(-1, 1, (actions,)), algo=name).algo
    assert (algo.n_step, algo.policy_period) == (n_step, 2)


def test_the_name_of_the_environment_plays_no_part():
    assert values(fitted(env="Humanoid-v5")) | {"env.id": "Any"} == values(fitted())


@pytest.mark.parametrize("actions", [TORQUES, spaces.Box(-1, 1, (1,)), spaces.Discrete(3)])
def test_a_declared_length_plays_no_part(actions):
    plans = [values(fitted(actions=actions, steps=each)) for each in (None, 10, 499, 500, 10**4)]
    assert all(each == plans[0] for each in plans)


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg", "d3pg", "d4pg"])
def test_one_more_observed_number_or_action_flips_no_switch_and_makes_no_leap(name):
    def sized(observed, actions):
        boxes = (spaces.Box(-1, 1, (size,)) for size in (observed, actions))
        return values(fitted(*boxes, algo={"name": name}))

    wider, busier = ([sized(*each(n)) for n in range(1, 36)] for each in SIZES)
    for before, after in (*pairwise(wider), *pairwise(busier)):
        for key in (key for key in before if before[key] != after[key]):
            assert np.array(before[key]).dtype.kind in "if", key
            assert np.all(abs(np.log2(np.divide(after[key], before[key]))) <= 1), key


@pytest.mark.parametrize(
    ("algo", "chosen"),
    [
        ({}, ("auto", True)),
        ({"gamma": 0.999}, (0.999, True)),
        ({"scale_rewards": False}, ("auto", False)),
        ({"name": "d4pg", "v_min": 0}, (0.99, False)),
        ({"name": "examples.tqc:TQC"}, (0.99, False)),
    ],
)
def test_the_discount_grows_and_rewards_are_centred_unless_the_user_relies_on_them(algo, chosen):
    own = fitted(algo=algo).algo
    assert (own.gamma, own.center_rewards) == chosen


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg"])
def test_critics_are_categorical_and_normalised(name):
    algo = fitted(steps=200, algo={"name": name}).algo
    assert (algo.atoms, algo.critic_layer_norm) == (51, True)


def test_plain_defaults_are_those_that_the_settings_list():
    plain = {"run": {"defaults": "plain"}, "algo": {"name": "sac"}, "replay": {"hindsight": 0}}
    plan = fitted(CAMERA, steps=50, machine=GPU, **plain)
    assert all(getattr(plan, name) == section for name, section in Config(env="Any", **plain))
    assert plan.algo == SACSettings(name="sac")


def test_a_gpu_gets_wider_networks_and_as_many_updates_unless_it_is_not_used():
    on_cpu, on_gpu = fitted().algo, fitted(machine=GPU).algo
    assert on_gpu.batch_size == on_cpu.batch_size
    assert min(on_gpu.critic_hidden) > max(on_cpu.critic_hidden or on_cpu.hidden)
    assert fitted(machine=GPU, learner={"device": "cpu"}).algo == on_cpu
    thrifty = {"defaults": "sample-efficient"}
    assert fitted(machine=GPU, run=thrifty).algo == fitted(run=thrifty).algo


@pytest.mark.parametrize(
    ("given", "follows"),
    [
        ({"hidden": (32, 16)}, {"critic_hidden": (64, 64)}),
        ({"hidden": (512, 512, 512)}, {"critic_hidden": None}),
        ({"lr": 0.5}, {"final_lr": 0.05}),
        ({"tau": 0.005}, {"policy_period": 2}),
        ({"loss": "huber"}, {"atoms": 0}),
        ({"critic": "examples.networks:critic"}, {"atoms": 0, "critic_hidden": None}),
    ],
    ids=lambda given: next(iter(given)),
)
def test_a_default_follows_the_settings_that_are_given(given, follows):
    algo = fitted(steps=200, algo={"name": "sac"} | given, machine=GPU).algo
    assert algo.model_dump(include={*given, *follows}) == given | follows


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"steps": 200, "algo": {"name": "td3"}, "machine": GPU},
        {"actions": spaces.Box(-1, 1, (2,)), "run": {"defaults": "sample-efficient"}},
        {"obs": CAMERA, "machine": Machine(free_bytes=10**9)},
        {"actions": spaces.Discrete(3), "algo": {"name": "dqn", "memory": "gru"}},
    ],
    ids=lambda case: str(case)[:40],
)
def test_giving_any_defaults_own_value_changes_nothing(case):
    usual = values(fitted(**case))
    for whole_name, value in usual.items():
        name, key = whole_name.split(".")
        if name in ("algo", "exploration", "replay", "pacing"):
            given = case | {name: case.get(name, {}) | {key: value}}
            assert values(fitted(**given)) == usual, whole_name


def test_the_start_says_what_was_fitted_and_from_what():
    notes = fitted(steps=200, algo={"lr": 0.002}).notes
    (line,) = (line for line in notes if "algo.target_entropy=-3" in line.partition("(")[0])
    assert "(from task.actions=6)" in line
    assert "algo.final_lr=0.0002 (from algo.lr=0.002)" in notes


@pytest.mark.parametrize(
    ("image", "is_shifted"),
    [
        (CAMERA, True),
        (spaces.Box(0, 1, (10, 10, 4), bool), False),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), False),
        (spaces.Box(0, 10, (64, 64, 3), np.uint8), False),
        (spaces.Box(-5, 5, (3, 64, 64)), False),
    ],
    ids=["camera", "board", "grid of codes", "large grid of codes", "time window"],
)
def test_only_a_cameras_images_are_shifted(image, is_shifted):
    assert bool(fitted(image).algo.random_shift) == is_shifted


def test_images_go_through_one_encoder_unless_a_network_is_the_users():
    assert fitted(CAMERA).algo.shared_encoder
    assert not fitted().algo.shared_encoder
    assert not fitted(CAMERA, algo={"name": "sac", "policy": "mine:policy"}).algo.shared_encoder


def test_replay_is_made_to_fit_in_memory_unless_its_capacity_is_given():
    small = Machine(free_bytes=10**9)
    assert 10**8 < fitted(CAMERA, machine=small).replay.capacity * 84 * 84 * 3 < 10**9
    assert fitted(CAMERA, machine=small, replay={"capacity": 10**6}).replay.capacity == 10**6
    assert fitted(machine=small).replay.capacity == 10**6


@pytest.mark.parametrize("actions", [TORQUES, spaces.Discrete(4)], ids=["continuous", "discrete"])
def test_the_sample_efficient_preset_spends_more_updates_on_each_step(actions):
    expensive = plan_for("sample-efficient", spec_of(VECTOR, actions), env="Any")
    usual = fitted(actions=actions)
    assert expensive.pacing.samples_per_insert[0] >= 4 * usual.pacing.samples_per_insert[0]


def test_sample_efficient_sac_has_one_step_returns_and_a_longer_policy_average():
    expensive, usual = fitted(run={"defaults": "sample-efficient"}).algo, fitted().algo
    assert expensive.n_step == 1 < usual.n_step
    assert expensive.average_share > usual.average_share


def test_sample_efficient_sac_has_a_wider_policy_and_weight_decay():
    expensive, usual = fitted(run={"defaults": "sample-efficient"}).algo, fitted().algo
    assert min(expensive.hidden) > max(usual.hidden)
    assert expensive.optimizer_kwargs == {"weight_decay": 0.1, "decoupled_weight_decay": True}
    assert usual.optimizer_kwargs == {}


@pytest.mark.parametrize(
    "given",
    [
        {"optimizer": "sgd"},
        {"optimizer_kwargs": {"weight_decay": 1e-4}},
        {"optimizer_kwargs": {}},
        {"policy": "mine:policy"},
    ],
    ids=str,
)
def test_no_fitted_weight_decay_reaches_a_users_optimiser_or_network(given):
    algo = fitted(run={"defaults": "sample-efficient"}, algo={"name": "sac"} | given).algo
    assert algo.optimizer_kwargs == given.get("optimizer_kwargs", {})


def test_no_fitted_average_is_put_over_online_weights_that_were_asked_for():
    algo = fitted(run={"defaults": "sample-efficient"}, algo={"average_rate": 1}).algo
    assert algo.average_share == 0


@pytest.mark.parametrize("defaults", ["fitted", "sample-efficient"])
@pytest.mark.parametrize(("first", "then"), [(Machine(), GPU), (GPU, Machine())])
def test_a_resume_keeps_every_choice_on_another_machine(tmp_path, first, then, defaults):
    begun = fitted(steps=200, machine=first, run={"dir": tmp_path, "defaults": defaults})
    (tmp_path / "config.yaml").write_text(begun.text)
    RunDirectory(tmp_path).record(id="a run")
    resumed = fitted(steps=1000, machine=then, run={"dir": tmp_path, "resume": True})
    assert values(resumed) | {"run.resume": False} == values(begun)
    assert not resumed.changes


def test_the_temperature_has_a_ceiling_unless_the_user_has_chosen_an_entropy():
    algo = fitted().algo
    # A floor keeps the policy uniform where early rewards are small beside the largest.
    assert 0 == algo.min_temperature < algo.temperature <= algo.max_temperature
    assert fitted(algo={"temperature": 1}).algo.max_temperature == 1
    chosen = fitted(algo={"target_entropy": -4}).algo
    assert (chosen.min_temperature, chosen.max_temperature) == (0, None)


def test_pessimism_adapts_where_batches_are_a_fair_sample_of_the_actors_steps():
    assert fitted().algo.pessimism == "auto"
    assert fitted(replay={"prioritized": True}).algo.pessimism == 1
    assert fitted(algo={"standardize_rewards": True}).algo.pessimism == 1
    assert fitted(run={"defaults": "plain"}, algo={"name": "sac"}).algo.pessimism == 1


def test_actor_critics_favour_recent_transitions():
    config, on_gpu = fitted(), fitted(machine=GPU)
    assert config.replay.recency == (15_000, 0.75)
    assert on_gpu.replay.recent_rows / on_gpu.algo.batch_size == 15_000 / config.algo.batch_size
    assert fitted(replay={"recent_rows": 0}).replay.recency is None


def test_a_temperature_that_is_not_learned_keeps_its_default():
    assert fitted(algo={"learn_temperature": False}).algo.temperature == 0.05


@pytest.mark.parametrize(
    "case",
    [
        {"obs": CAMERA},
        {"algo": {"memory": "gru"}},
        {"replay": {"prioritized": True}},
        {"replay": {"demos": ["some/episodes-v0"]}},
        {"run": {"defaults": "sample-efficient"}},
    ],
    ids=lambda case: str(case)[:40],
)
def test_other_tasks_draw_all_rows_alike(case):
    assert fitted(**case).replay.recency is None


def batch_of(copies, **sections):
    task = Task(spec_of(VECTOR, TORQUES), 1000, copies=copies)
    return plan_for(None, task, Machine(), env="Any", **sections)


def test_each_of_many_copies_gets_as_far_as_one_of_few():
    few, many = batch_of(128), batch_of(1024)
    assert few.run.env_step_budget == fitted().run.env_step_budget
    assert many.run.env_step_budget == 8 * few.run.env_step_budget
    for key in "warmup_rows", "recent_rows", "capacity":
        assert getattr(many.replay, key) == 8 * getattr(few.replay, key)
    assert few.algo.batch_size < many.algo.batch_size
    assert batch_of(1024, run={"time_limit_s": 60}).run.env_step_budget is None


@pytest.mark.parametrize(
    ("sections", "actors", "shards"),
    [
        ({}, "auto", 1),
        ({"run": {"inline": True}}, 2, 1),
        ({"actors": {"count": 200}}, 200, 2),
        ({"actors": {"count": 20}, "pacing": {"samples_per_insert": None}}, 20, 3),
    ],
)
def test_actors_follow_the_learner_and_shards_the_actors(sections, actors, shards):
    plan = fitted(**sections)
    assert (plan.actors.count, plan.replay.shards) == (actors, shards)


@pytest.mark.parametrize(("name", "setting"), [("sac", "critic_only"), ("dqn", "ignore")])
def test_the_policy_never_sees_a_batchs_privileged_keys(name, setting):
    obs = spaces.Dict(policy=VECTOR, critic=VECTOR)
    actions = TORQUES if name == "sac" else spaces.Discrete(3)
    task = Task(spec_of(obs, actions), 1000, copies=64, privileged=("critic",))
    plan = plan_for(None, task, Machine(), env="Any", algo={"name": name})
    assert getattr(plan.env, setting) == ("critic",)
    assert plan.spec.seen.shapes == {"vector": (17,)}


def test_dqn_on_a_screen_makes_cheap_updates_and_a_gpu_gets_the_papers_network():
    screen, buttons = spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(6)
    on_cpu, on_gpu = (fitted(screen, buttons, machine=each) for each in (None, GPU))
    assert (on_cpu.algo.name, on_cpu.algo.encoder, on_cpu.algo.double) == ("dqn", "small", False)
    assert (on_gpu.algo.encoder, on_gpu.algo.hidden) == ("nature", (512,))
    assert on_gpu.pacing == on_cpu.pacing
    assert fitted(VECTOR, buttons).algo.double
