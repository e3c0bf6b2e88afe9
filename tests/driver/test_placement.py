"""Nodes and the number of actors, on the fake backend."""

import pytest

from repertory.backends.base import Node, Resources
from repertory.config.loading import load_request
from repertory.driver import scaling
from repertory.driver.placement import matches
from repertory.driver.run import Run
from repertory.driver.steering import Steering
from repertory.protos.support.errors import InputError
from tests.plans import setup_for
from tests.simulation.roles import LearnerRole
from tests.simulation.scenarios import Env, nodes

STARVING = {"env": Env(step_s=0.05), "replay": {"warmup_rows": 40}}


def dismissals(world):
    return sum(worker.role == "actor" for worker in world.backend.workers) - world.last.fleet.actors


@pytest.mark.parametrize(
    ("section", "role"),
    [("learner", "learner"), ("replay", "shard"), ("actors", "actor"), ("eval", "evaluator")],
)
@pytest.mark.parametrize("env_steps", [400, 10**6])
def test_every_role_has_the_same_limit_and_message_for_labels_that_no_node_has(
    play, section, role, env_steps
):
    world = play(nodes=nodes(4), run={"env_steps": env_steps}, **{section: {"labels": "zone=moon"}})
    assert str(world.error).startswith(
        f"no node took the {role} within 8 s (cluster.placement_timeout_s): it needs "
    )
    assert "the labels {'zone': 'moon'} on one node. The cluster has 4 CPU, 0 GPU" in str(
        world.error
    )
    assert world.status_at(6).waiting_for.startswith(f"a node for the {role}: it needs")


def test_a_gpu_learner_without_a_gpu_node_says_what_is_missing(play):
    world = play(nodes=nodes(2), learner={"device": "cuda"})
    assert "it needs 1 CPU, 1 GPU, 0.0 GB on one node. The cluster has 2 CPU, 0 GPU" in str(
        world.error
    )


@pytest.mark.parametrize("is_usable", [True, False])
@pytest.mark.parametrize("place", ["cluster", "card here", "no card here"])
def test_the_plan_is_for_the_gpu_that_the_learner_finds(play, monkeypatch, place, is_usable):
    def settle_plan(run, task, machine, settle=Run.settle_plan, **options):
        planned.append(machine.has_gpu)
        settle(run, task, machine, **options)

    asked, planned, has_card = [], [], place != "no card here"
    monkeypatch.setattr(Run, "settle_plan", settle_plan)
    monkeypatch.setattr(LearnerRole, "finds_gpu", lambda required: asked.append(1) or is_usable)
    monkeypatch.setattr("repertory.driver.distributed.has_card", lambda: has_card)
    cluster = nodes(4) | {"gpu": Node(Resources(1, 1, 8e9), {})}
    world = play(nodes=cluster if place == "cluster" else None, run={"time_limit_s": 5})
    assert (world.error, len(asked), planned) == (None, has_card, [has_card and is_usable])


def test_one_actor_makes_room_for_a_learner_whose_node_was_lost(play):
    settings = {"eval": {"labels": "role=stable"}, "actors": {"count": 2}}
    world = play((4, "lose_node", 1000, "node1"), nodes=nodes(2, 1), **settings)
    assert (world.restarts, world.last.fleet.actors, world.last.fleet.pending_actors) == (
        {"learner": 1},
        1,
        1,
    )
    assert world.last.totals.updates > world.status_at(15).totals.updates


@pytest.mark.parametrize(
    "needs", [{"learner": {"device": "cuda"}}, {"replay": {"labels": "role=special"}}]
)
def test_no_actor_is_dismissed_where_that_would_make_no_room(play, needs):
    special = {
        "special": Node(
            Resources(0, 0, 8e9) if "replay" in needs else Resources(1, 1, 8e9), {"role": "special"}
        )
    }
    world = play(
        (4, "lose_node", 14, "special"),
        nodes=nodes(2 + ("replay" in needs)) | special,
        actors={"count": 2},
        **needs,
    )
    assert (world.error, dismissals(world)) == (None, 0)


def test_auto_goes_on_past_an_actor_that_no_node_can_take(play):
    world = play(
        (25, "slow_down", "learner", 250),
        nodes=nodes(4),
        **STARVING,
        actors={"max_count": 6},
        run={"time_limit_s": 60},
    )
    assert world.status_at(24).fleet[:2] == (3, 3)
    assert world.last.fleet[:2] == (1, 0)


def test_by_default_no_actor_is_left_to_wait_for_a_node(play):
    world = play(nodes=nodes(4), **STARVING)
    assert world.last.fleet[:2] == (3, 0) and dismissals(world) == 0


def test_scale_auto_starts_from_the_present_count_and_a_number_ends_it(play):
    world = play(
        (2, "scale", "auto"),
        (25, "scale", 3),
        **STARVING,
        actors={"count": 2, "max_count": 6},
        run={"time_limit_s": 30},
    )
    assert [world.status_at(at_s).fleet.actors for at_s in (3, 24, 29)] == [2, 6, 3]


def test_scaling_down_frees_whole_nodes(play):
    world = play((5, "scale", 3), nodes=nodes(1, 3, 2), actors={"count": 5})
    hosts = [worker.host for worker in world.last.fleet.workers if worker.role == "actor"]
    assert sorted(hosts) == ["node1", "node1", "node2"]


def test_shards_are_dealt_over_the_nodes_from_the_drivers_on(play):
    world = play(nodes=nodes(2, 2), replay={"shards": 3}, run={"env_steps": 400})
    hosts = [address.partition(":")[0] for address in world.last.fleet.shard_addresses]
    assert hosts == ["head", "node0", "node1"]


@pytest.mark.parametrize(
    ("host", "hosts"), [("10.0.0.1", ["10.0.0.1", "node0"]), ("0.0.0.0", ["0.0.0.0", "0.0.0.0"])]
)
def test_a_given_host_is_used_on_the_nodes_that_can_have_it(play, host, hosts):
    world = play(
        nodes=nodes(3), replay={"shards": 2}, cluster={"host": host}, run={"env_steps": 400}
    )
    assert [address.partition(":")[0] for address in world.last.fleet.shard_addresses] == hosts


@pytest.mark.parametrize(
    ("selector", "matching"),
    [("a", "a"), ("!a", "bc-"), ("in(a,b)", "ab"), ("!in(a, b)", "c-")],
)
def test_label_selectors_mean_what_they_do_to_ray(selector, matching):
    found = [v for v in "abc-" if matches({"k": selector}, {} if v == "-" else {"k": v})]
    assert "".join(found) == matching


def test_more_actors_than_one_machine_can_hold_are_refused_with_both_figures(monkeypatch):
    monkeypatch.setattr(scaling, "available_bytes", lambda: 8e9)
    config = setup_for(env="any", pacing={"samples_per_insert": None})
    limits = scaling.ScaleLimits(config, is_local=True)
    limits.note_fleet(96)
    limits.note_actor_memory(2e8)
    limits.check(136)
    with pytest.raises(InputError, match=r"4,096 actors need at least 800.0 GB .* 8.0 GB .* 136 "):
        limits.check(4096)
    with pytest.raises(InputError, match="auto needs Ray and a pacing"):
        request = load_request(env="any", pacing={"samples_per_insert": None})
        Steering(request, limits).change({"actors": {"count": "auto"}})
    scaling.ScaleLimits(config, is_local=False).check(4096)
