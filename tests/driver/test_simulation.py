"""Seeded fault schedules against the real driver, and proof that its invariants can fail."""

import inspect
import logging
import re
import sys

import pytest

from repertory.backends.base import Backend
from repertory.backends.remote.roster import Roster
from repertory.driver import checkpointer, supervisor
from repertory.driver.controllers import actors, outside
from repertory.roles import actor, evaluator, learner, shard
from repertory.store import mirror, opening
from repertory.store.directory import RunDirectory
from tests.simulation import roles
from tests.simulation.backend import FakeBackend
from tests.simulation.scenarios import Env, draw, nodes
from tests.simulation.schedules import play_seed

SEEDS = 200


@pytest.fixture(autouse=True)
def _no_log():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, SEEDS, 50))
def test_every_invariant_holds_under_random_faults(first):
    struck = {
        kind for seed in range(first, first + 50) for w in play_seed(seed) for kind in w.struck
    }
    assert len(struck) > 10


@pytest.mark.parametrize("seed", [477231, 508590, 548722])
def test_a_firewall_is_still_named_while_its_shard_is_replaced(seed):
    assert any(": no answer" in str(world.error) for world in play_seed(seed, is_steered=False))


def test_a_seed_replays_exactly():
    def history(seed):
        return [[(s.totals, s.waiting_for, s.fleet) for s in w.statuses] for w in play_seed(seed)]

    assert history(26) == history(26) != history(27)


def pauses_count_against_workers(patch):
    patch(supervisor, "MAX_POLL_GAP_S", float("inf"))


def no_shard_is_saved_unless_all_are(patch):
    save = checkpointer.Checkpointer._save_replay

    def save_all_or_none(self, links):
        if len(links) == self._replay_settings.shards:
            save(self, links)

    patch(checkpointer.Checkpointer, "_save_replay", save_all_or_none)


def time_alone_forgives(patch):
    check = supervisor.Supervisor._check_silence

    def forgive_and_check(self):
        for slot in self.having("actor", supervisor.State.WORKING):
            if self.now - slot.since > 1.5:  # Half of the step timeout, as 30 s is of 60.
                self.forgive(slot)
        check(self)

    patch(supervisor.Supervisor, "_check_silence", forgive_and_check)


def actors_that_reach_no_shard_go_unnoticed(patch):
    patch(actors.ActorController, "_check_blockage", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("put_back", "invariant"),
    [
        (pauses_count_against_workers, "no healthy worker is replaced"),
        (no_shard_is_saved_unless_all_are, "every live shard is saved"),
        (time_alone_forgives, "the run ends"),
        (actors_that_reach_no_shard_go_unnoticed, "a run names what it waits for"),
    ],
)
def test_a_fault_of_the_first_release_is_caught_with_its_seed(monkeypatch, put_back, invariant):
    put_back(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=rf"{invariant}.* --seed \d+"):
        for seed in range(SEEDS):
            play_seed(seed)


def missing_checkpoints_mean_a_new_run(patch):
    patch(opening, "_require_state", lambda _: None)
    patch(checkpointer, "clear_the_way", lambda _: None)


def what_would_be_set_aside_is_deleted(patch):
    def delete(self, paths, *_):
        for path in paths:
            path.unlink(missing_ok=True)

    patch(RunDirectory, "set_aside", delete)


def the_mirror_loses_what_the_directory_has_lost(patch):
    patch(mirror, "not_replaced", lambda *_: [])


def a_copy_is_a_continuation(patch):
    patch(mirror.Mirror, "_fork", lambda *_: None)


def a_repeated_batch_is_taken_again(patch):
    exchange = Roster.exchange

    def forget_and_exchange(self, member, request):
        if request.batches:
            member.sequence = request.batches[0].sequence - 1
        return exchange(self, member, request)

    patch(Roster, "exchange", forget_and_exchange)


def only_one_of_several_deliveries_is_stored(patch):
    patch(outside, "concatenate", lambda parts: parts[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("put_back", "invariant", "fault"),
    [
        (missing_checkpoints_mean_a_new_run, "what was sound", "its folder', 'after.*mirror=False"),
        (what_would_be_set_aside_is_deleted, "what was sound is still there", "harm_file"),
        (the_mirror_loses_what_the_directory_has_lost, "what was sound is still", "harm_file"),
        (a_copy_is_a_continuation, "(a fork is not taken|what was sound)", "copy_run"),
        (a_repeated_batch_is_taken_again, "no outside transition is stored twice", "join_outside"),
        (only_one_of_several_deliveries_is_stored, "no outside transition is lost", "join_outside"),
    ],
)
def test_a_loss_of_data_is_caught_with_its_seed(monkeypatch, put_back, invariant, fault):
    put_back(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=rf"{invariant}.* --seed \d+"):
        for seed in range(1000):
            if re.search(fault, repr(draw(seed))):
                play_seed(seed)


def parameters(function):
    return list(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    ("fake", "real"),
    [
        (roles.ActorRole, actor.ActorRole),
        (roles.LearnerRole, learner.LearnerRole),
        (roles.EvaluatorRole, evaluator.EvaluatorRole),
        (roles.ShardRole, shard.ShardRole),
        (FakeBackend, Backend),
    ],
)
def test_the_stand_ins_have_the_real_methods(fake, real):
    names = [n for n, _ in inspect.getmembers(real, inspect.isfunction) if not n.startswith("_")]
    assert names
    for name in names + ["__init__"] * (real is not Backend):
        assert parameters(getattr(fake, name)) == parameters(getattr(real, name))


@pytest.mark.slow
def test_the_work_for_a_turn_does_not_grow_with_the_fleet(play):
    """Counts the lines of Python that the driver runs, which no machine's speed affects."""

    def lines_per_turn(count, time_limit_s):
        tally = {"lines": 0, "turns": 0}

        def trace(frame, event, _):
            tally["lines"] += event == "line"
            tally["turns"] += event == "call" and frame.f_code.co_name == "hear_rollout"
            is_driver = "/repertory/driver/" in frame.f_code.co_filename
            return trace if is_driver else None

        before = sys.gettrace()
        try:
            play(
                (3, "do", lambda: sys.settrace(trace)),
                (time_limit_s, "do", lambda: sys.settrace(before)),
                run={"time_limit_s": time_limit_s},
                actors={"count": count},
                replay={"save": False},
                pacing={"samples_per_insert": None},
                env=Env(step_s=0.05),
                nodes=nodes(count + 1),
            )
        finally:
            sys.settrace(before)
        assert tally["turns"] > 500
        return tally["lines"] / tally["turns"]

    assert lines_per_turn(640, 5) < 1.2 * lines_per_turn(64, 13)
