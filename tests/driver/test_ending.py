"""How a run ends, and what it has saved by then, on the fake backend."""

import pytest

from repertory.store.checkpoints import latest_checkpoint
from repertory.store.mirror import MirrorError
from repertory.store.policy_file import read_policy
from tests.simulation.world import FakeMirror

RARELY = {"every_s": 1000, "replay_every_s": 1000}


def checkpoint(world):
    return latest_checkpoint(world.directory.checkpoints)


def scores(world):
    return [r for status in world.statuses for r in status.records if "eval_return" in r.values]


def test_a_stop_while_one_shard_is_being_replaced_saves_the_others(play, caplog):
    def stop_once_its_replacement_hangs():
        world = play.worlds[-1]
        if len(shards := world.living("shard")) < 3:
            world.clock.after(0.001, stop_once_its_replacement_hangs)
        else:
            shards[-1].hang()
            world.clock.after(0.3, world.stop)

    faults = (5, "kill", "shard"), (5.1, "do", stop_once_its_replacement_hangs)
    world = play(*faults, replay={"shards": 3})
    assert len(world.last.fleet.shard_addresses) == 2
    assert all(world.checks.saved_rows())
    assert "keeps its part of the replay buffer's last save: it is not in service" in caplog.text


def test_a_signal_to_every_process_saves_the_state_in_hand_before_any_call(play):
    seen = []

    def look():
        world = play.worlds[-1]
        calls = [method for worker in world.living("learner") for method, _ in worker.calls]
        seen.append((checkpoint(world) is not None, "leave" in calls))

    world = play((10, "signal_all"), (9.9, "do", look), (10.6, "do", look), checkpoint=RARELY)
    assert seen == [(False, False), (True, False)]
    assert checkpoint(world).learner["updates"] > 0
    assert (world.last.reason, world.restarts) == ("received SIGTERM", {})
    assert world.last.totals.wall_s < 18


def test_a_slow_last_evaluation_is_awaited_in_sight_with_the_run_saved(play, caplog):
    saved = []
    look = 30, "do", lambda: saved.append(checkpoint(play.worlds[-1]).totals)
    world = play(look, evaluation_s=60, run={"env_steps": 1000}, checkpoint=RARELY)
    assert world.status_at(30).waiting_for == "the last evaluation"
    assert "skips the last evaluation" in caplog.text
    assert (saved[0].updates, saved[0].eval_return) == (world.last.totals.updates, None)
    best = read_policy(world.directory.best)
    assert best.eval_return == checkpoint(world).totals.eval_return == world.last.totals.updates


@pytest.mark.parametrize("request_", ["stop", "signal"])
def test_the_last_evaluation_can_be_skipped(play, request_):
    world = play((30, request_), evaluation_s=60, run={"env_steps": 1000})
    assert (world.last.status, world.last.totals.eval_return) == ("finished", None)
    assert world.last.totals.wall_s < 32


def test_the_last_evaluation_outlasts_its_evaluator(play):
    world = play((15, "kill", "evaluator"), evaluation_s=20, run={"env_steps": 1000})
    assert world.last.totals.eval_return == world.last.totals.updates


@pytest.mark.parametrize("evaluation_s", [0.5, 3, 30])
def test_weights_that_wait_for_an_evaluation_get_it_though_the_run_ends(play, evaluation_s):
    wanted = []

    def insist():
        run = play.worlds[-1].run
        wanted.append(run.weights.newest)
        run.evaluations.insist_on(run.weights.newest)

    world = play((19.8, "do", insist), evaluation_s=evaluation_s)
    scored = [record.at.updates for record in scores(world)]
    assert scored[-2:] == [wanted[0].weights.updates, world.last.totals.updates]


def test_a_score_is_logged_at_the_step_of_its_weights(play):
    reports = []
    world = play(evaluation_s=5, on_evaluation=reports.append)
    first = scores(world)[0].at
    assert (first.env_steps, first.updates) == (reports[0].env_steps, reports[0].mean_return)
    assert first.env_steps < world.status_at(first.wall_s - 4).totals.env_steps


def test_the_policy_that_met_the_mark_is_kept_though_the_learner_has_moved_on(play):
    world = play(evaluation_s=2, run={"stop_return": 100}, nodes=None, pacing={})
    kept = read_policy(world.directory.policy).weights
    assert [record.at.updates for record in scores(world)[-2:]] == [kept.updates] * 2
    assert 100 <= kept.arrays["updates"] < checkpoint(world).learner["updates"]


def test_a_restore_says_how_many_rows_and_how_old(play, caplog):
    rows = len(play(run={"env_steps": 1000}).checks.saved_rows()[0])
    play(run={"env_steps": 1100})
    assert f"Shard 0 restored {rows:,} transitions, saved 0:00:0" in caplog.text


@pytest.mark.parametrize(("requests", "limit_s"), [([], 31), (["stop"], 6), (["signal"] * 2, 3)])
def test_a_stalled_mirror_does_not_hold_the_end(play, caplog, requests, limit_s):
    faults = [(6 + 2 * index, kind) for index, kind in enumerate(requests)]
    settings = {"run": {"time_limit_s": 8}, "checkpoint": {"mirror": "simulated"}}
    world = play((4, "stall_mirror"), *faults, **settings)
    assert world.clock.time - world.last.totals.wall_s < limit_s
    assert "The mirror is behind" in caplog.text
    assert world.last.saves.mirror_age_s > 2


def test_failed_uploads_are_warned_of_and_counted(play, caplog, monkeypatch):
    def upload(*_):
        raise MirrorError("no such bucket")

    monkeypatch.setattr(FakeMirror, "upload", upload)
    world = play(checkpoint={"mirror": "simulated"})
    assert 0 < world.last.saves.mirror_failures <= caplog.text.count("behind: no such bucket")
    assert world.last.status == "finished"


def test_an_outside_actor_that_returns_after_the_last_save_is_confirmed_nothing(play):
    faults = (1, "join_outside", 0), (4, "stall_outside", 9)
    world = play(*faults, run={"time_limit_s": 10}, evaluation_s=20, replay={"capacity": 10**5})
    (dialer,) = world.dialers
    saved = {number for rows in world.checks.saved_rows() for number in rows}
    assert world.clock.time > 13 and dialer.confirmed[-1] in saved


def test_a_last_evaluation_that_ends_while_actors_leave_is_saved(play):
    settings = {"run": {"time_limit_s": 5}, "eval": {"every_env_steps": 10**9}}
    world = play((4.8, "delay_replies", "actor", 3), evaluation_s=4, **settings)
    assert checkpoint(world).totals.eval_return == world.last.totals.updates > 0
