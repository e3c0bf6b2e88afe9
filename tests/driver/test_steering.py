"""Changes and pauses, on the fake backend. Its invariants check who has which settings."""

import pytest

from repertory.store.changes import read_changes
from repertory.store.policy_file import read_policy


def rates(world, start_s, end_s):
    before, after = (world.status_at(each).totals for each in (start_s, end_s))
    return after.env_steps - before.env_steps, after.updates - before.updates


def test_a_pause_saves_the_run_and_holds_it_and_its_time_limit(play):
    world = play((5, "pause", 60), checkpoint={"every_s": 100, "replay_every_s": 100})
    paused = [each for each in world.statuses if each.status == "paused"]
    assert paused[-1].totals.env_steps == paused[len(paused) // 10].totals.env_steps
    assert max(paused[-1].saves.checkpoint_age_s, paused[-1].saves.replay_age_s) < 61
    assert (world.last.status, world.restarts) == ("finished", {})
    assert world.last.totals.wall_s < 25 < 80 < world.clock.time


def test_a_paused_run_can_be_changed_and_stopped(play):
    world = play((5, "pause", 300), (8, "set", "algo", "lr", 1e-4), (9, "stop"))
    assert (world.last.status, world.last.measures.changes["algo.lr"]) == ("stopped", 1e-4)


@pytest.mark.parametrize(("before", "after"), [(4, 32), (64, 2), (None, 4)])
def test_a_new_replay_ratio_holds_from_then_on(play, before, after):
    change = 8, "set", "pacing", "samples_per_insert", [after]
    world = play(change, run={"time_limit_s": 40}, pacing={"samples_per_insert": before})
    env_steps, updates = rates(world, 12, 39)
    assert 32 * updates / env_steps == pytest.approx(after, rel=0.2)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("time_limit_s", 30, "of 30 s"),
        ("env_steps", 100, "100 env"),
        ("stop_return", 5, "reached 5"),
    ],
)
def test_a_budget_or_a_mark_moves(play, key, value, reason):
    assert reason in play((6, "set", "run", key, value)).last.reason


@pytest.mark.parametrize(("held", "kept"), [({}, 1), ({"level": 9}, 0)])
def test_another_task_starts_the_best_policy_afresh_unless_evaluation_is_held(play, held, kept):
    world = play(
        (9, "set", "env", "attributes", {"level": 2}),
        eval={"attributes": held, "every_env_steps": 300},
    )
    earlier = list(world.directory.path.glob("best-*"))
    assert [read_policy(each).env.attributes for each in earlier] == [{}] * kept
    assert read_policy(world.directory.best).env.attributes == ({"level": 2} | held)
    (record,) = read_changes(world.directory)
    assert 0 < record.env_steps < world.last.totals.env_steps


def test_a_change_reaches_sixty_four_actors_and_those_that_come_later(play):
    faults = (6, "set", "env", "attributes", {"level": 2}), (8, "kill", "actor"), (9, "scale", 66)
    world = play(
        *faults, actors={"count": 64}, pacing={"samples_per_insert": None}, run={"time_limit_s": 12}
    )
    assert max(each.fleet.actors for each in world.statuses) == 66
