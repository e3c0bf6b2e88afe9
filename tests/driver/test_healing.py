"""Failures and stalls, on the fake backend."""

from itertools import pairwise

import pytest

from repertory.roles.messages import LEAVE_WAIT_S
from tests.simulation.scenarios import ROLES, Env, nodes

UNLIMITED = {"env_steps": 10**6}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("fault", ["kill", "hang", "terminate"])
def test_a_worker_that_fails_is_replaced_and_learning_goes_on(play, fault, role):
    world = play((5, fault, role), actors={"count": 1})
    assert world.restarts == {role: 1}
    assert world.last.totals.updates > world.status_at(15).totals.updates


def test_the_status_that_counts_a_restart_has_dropped_the_worker(play):
    kills = [(3 + 2.07 * n, "kill", "shard") for n in range(8)]
    often = {"eval": {"every_env_steps": 1}, "evaluation_s": 0.01}
    world = play(*kills, replay={"shards": 2}, run={"time_limit_s": 20} | UNLIMITED, **often)
    fleets = [
        (before.fleet, after.fleet)
        for before, after in pairwise(world.statuses)
        if after.totals.restarts != before.totals.restarts
    ]
    assert len(fleets) == len(kills)
    assert all(set(before.workers) - set(after.workers) for before, after in fleets)


@pytest.mark.parametrize("role", ROLES)
def test_progress_between_failures_forgives_them(play, role):
    world = play(*[(3 + 4 * n, "kill", role) for n in range(4)], eval={"every_env_steps": 100})
    assert (world.last.status, world.restarts) == ("finished", {role: 4})


def test_an_env_that_always_hangs_ends_the_run_and_names_the_setting(play):
    world = play(env=Env(fault="hangs"), actors={"count": 1, "step_timeout_s": 60}, run=UNLIMITED)
    assert str(world.error) == (
        "actor 0 failed 3 times in a row. The last time, it was stuck for 60 s "
        "(actors.step_timeout_s)"
    )
    assert world.status_at(30).waiting_for == "an environment's step"


def test_an_env_whose_second_reset_always_raises_ends_the_run(play):
    world = play(env=Env(fault="second reset"), run=UNLIMITED)
    assert "failed 3 times in a row" in str(world.error)
    assert world.last.totals.episodes >= 3


@pytest.mark.parametrize(("close_s", "is_awaited"), [(3, True), (1000, False)])
def test_a_failed_actor_closes_its_environments_before_the_next_builds_any(
    play, close_s, is_awaited
):
    env = Env(fault="second reset", close_s=close_s)
    world = play(env=env, actors={"count": 1}, run=UNLIMITED)
    actors = [worker for worker in world.backend.workers if worker.role == "actor"]
    assert len(actors) == 3 and all(worker.has_closed for worker in actors)
    assert 3 * min(close_s, LEAVE_WAIT_S) < world.last.totals.wall_s < 40
    assert all(not worker.calls for worker in actors) == is_awaited


def test_a_signal_that_reaches_the_driver_last_costs_no_shard(play):
    world = play((5, "terminate", "shard"), (5, "terminate", "learner"), (5.4, "signal"))
    assert (world.last.status, world.restarts) == ("stopped", {})


def test_the_step_timeout_is_for_one_step_of_one_env(play):
    actors = {"envs": 8, "step_timeout_s": 10}
    cluster = {"startup_timeout_s": 10}
    world = play(env=Env(step_s=8), actors=actors, cluster=cluster, run={"env_steps": 32})
    assert (world.last.status, world.restarts) == ("finished", {})


@pytest.mark.parametrize("pause", ["pause_driver", "freeze_all"])
def test_the_drivers_own_pauses_count_against_nobody(play, pause):
    # A freeze also puts off the faults that follow it.
    gap_s = 502 if pause == "pause_driver" else 2
    faults = [(0.1 + number * gap_s, pause, 500) for number in range(3)]
    world = play(*faults, run={"env_steps": 6000}, nodes=nodes(3))
    assert (world.last.status, world.restarts) == ("finished", {})
    assert world.last.totals.wall_s > 1500


@pytest.mark.parametrize("role", ["actor", "learner"])
@pytest.mark.parametrize("limit", [{"env_steps": 400}, UNLIMITED, {"time_limit_s": 4}])
def test_a_firewall_is_named_with_address_and_error_and_fails_the_run(play, caplog, role, limit):
    world = play((0, "cut_off", role, 1000), run=limit)
    (address,) = world.last.fleet.shard_addresses
    assert (world.last.status, world.last.totals.updates) == ("failed", 0)
    assert f"shard {address}: no answer" in world.last.reason
    waiting_for = world.status_at(4).waiting_for
    assert f"to reach the replay buffer: shard {address}: no answer" in waiting_for
    if "env_steps" in limit:
        assert "8 s (cluster.stall_timeout_s)" in world.last.reason
        assert "cluster.ports" in caplog.text


def test_a_run_goes_on_once_the_way_to_replay_is_open_again(play):
    world = play((0, "cut_off", "actor", 6), run={"env_steps": 400})
    assert (world.last.status, world.restarts) == ("finished", {})
    assert world.last.totals.updates >= (400 - 300) * 4 // 32


def test_a_shard_that_actors_cannot_reach_is_warned_of_once_while_they_use_another(play, caplog):
    world = play((0, "cut_off", "actor", 1000, True), replay={"shards": 2})
    assert (world.last.status, world.restarts) == ("finished", {})
    assert caplog.text.count(f"cannot reach shard {world.last.fleet.shard_addresses[0]}") == 1


def test_a_shard_that_the_driver_cannot_reach_is_named_when_the_run_fails(play):
    world = play((0, "cut_off", "driver", 1000), run=UNLIMITED)
    assert "(cluster.ping_timeout_s): shard here:" in world.last.reason


def test_learning_goes_round_a_frozen_shard_until_it_is_replaced(play):
    world = play((5, "hang", "shard"), replay={"shards": 2}, cluster={"ping_timeout_s": 10})
    before, during = world.status_at(7), world.status_at(14)
    assert during.totals.updates > before.totals.updates
    assert (during.totals.restarts["shard"], world.restarts) == (0, {"shard": 1})


def test_a_run_that_is_scaled_to_zero_waits_as_long_as_it_is_asked_to(play):
    world = play((3, "scale", 0, 100), run={"env_steps": 9000})
    assert world.status_at(90).waiting_for == "actors: the run is scaled to 0"
    assert world.last.status == "finished"


def test_frequent_evaluations_do_not_hold_up_the_status_of_the_fleet(play):
    world = play((8, "scale", 3), (16, "stop"), evaluation_s=0.05, eval={"every_env_steps": 1})
    assert [world.status_at(time_s).fleet.actors for time_s in (7, 15)] == [2, 3]
