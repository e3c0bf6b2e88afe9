"""The gateway over real gRPC, with the test in the driver's place and in the caller's."""

import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.runs import eventually
from repertory import Config
from repertory.actors.envs.environments import read_task
from repertory.backends.clock import SystemClock
from repertory.backends.remote import connection, outbox, roster, wire
from repertory.backends.remote.dialer import Dialer
from repertory.backends.remote.gateway import Gateway
from repertory.control.client import NoAnswerError, RunClient
from repertory.control.server import ControlServer
from repertory.learner.sizes import row_schema
from repertory.outside import serve
from repertory.protos import gateway_pb2 as pb
from repertory.protos.gateway_pb2_grpc import GatewayStub
from repertory.protos.proofs import new_token
from repertory.protos.support.errors import InputError
from repertory.protos.transport import MAX_REQUEST_BYTES, Access, open_channel
from repertory.roles.messages import RolloutReport
from repertory.roles.parts import Parts
from tests.plans import plan_for, setup_for
from tests.system.test_closing import licences

ACCESS = Access(new_token())


class Run:
    def __init__(self, env="CartPole-v1", port=0, access=ACCESS, **sections):
        config = Config(env=env, **sections)
        self.task = read_task(config.env)
        self.roster = roster.Roster(setup_for(config), SystemClock())
        self.plan = Parts.of(plan_for(config, self.task), access, 1).rollout
        self.roster.follow(self.plan)
        parts = None, dict, access, "127.0.0.1", port, Gateway(self.roster)
        self.server = ControlServer(*parts)
        self.address = f"127.0.0.1:{self.server.port}"

    def call(self, method, request, access=ACCESS):
        with open_channel(self.address, access) as channel:
            try:
                rpc = getattr(GatewayStub(channel), method)
                return rpc(request, metadata=access.metadata, timeout=20)
            except grpc.RpcError as error:
                return f"{error.code().name}: {error.details()}"

    def join(self, **changes):
        fields = {"protocol": wire.PROTOCOL, "id": "a", "task": wire.write_task(self.task)}
        reply = self.call("Join", pb.JoinRequest(**fields | changes))
        for member in self.roster.present():
            member.limit = 100
        return reply

    def rows(self, count=2, mark=0):
        rows = row_schema(self.plan.spec, self.plan.algo).blank(count)
        return rows | {"reward": rows["reward"] + mark}

    def send(self, rows, sequence=1, **fields):
        batch = wire.write_batch(rows, RolloutReport(env_steps=2))
        batch.MergeFrom(pb.Batch(sequence=sequence, **fields))
        return self.call("Exchange", pb.ExchangeRequest(id="a", batches=[batch]))

    def marks(self):
        return [int(delivery.rows["reward"][0]) for _, delivery in self.roster.take(2**30)]

    def close(self):
        self.server.close()


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    with closing(Run()) as run:
        yield run


def test_a_wrong_token_gets_nothing(run):
    run.join()
    requests = pb.DescribeRequest(), pb.JoinRequest(), pb.ExchangeRequest(id="a")
    for method, request in zip(("Describe", "Join", "Exchange"), requests, strict=True):
        assert run.call(method, request, Access("guess")).startswith("UNAUTHENTICATED")


def test_other_spaces_protocols_and_inline_runs_are_refused_by_name(run):
    other = wire.write_task(read_task(Config(env="Acrobot-v1").env))
    assert "obs is 6 numbers, not 4 numbers" in run.join(task=other)
    assert "protocol version 1, and the run version 4" in run.join(protocol=1)
    assert "its spaces cannot be read" in run.join(task='[{"leaves": 3}]')
    assert (run.roster.refusals, run.roster.present()) == (3, [])
    with closing(Run(run={"inline": True})) as inline:
        assert "an inline run" in inline.join()
    assert ACCESS.token not in str(run.join().terms)


def test_the_first_task_that_the_driver_accepts_settles_a_remote_run(run):
    def refuse(task):
        raise InputError("it does not fit")

    run.roster.plan = None
    assert not run.join().HasField("terms")
    run.roster.settle(refuse)
    assert run.join() == "FAILED_PRECONDITION: it does not fit"
    run.join(id="b")
    run.roster.settle((accepted := []).append)
    assert accepted == [run.task]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"action": np.int64([0, 2])}, "outside the action space"),
        ({"action": np.int64([-1, 0])}, "outside the action space"),
        ({"action": np.float32([0, 1])}, "its transitions have the columns"),
        ({"obs.vector": np.zeros((2, 5), np.float32)}, "its transitions have the columns"),
        ({"more": np.zeros(2, np.float32)}, "its transitions have the columns"),
        ({"reward": np.float32([0, np.nan])}, "reward holds a value that is not finite"),
        ({"reward": np.float32([0])}, "differ in length"),
        ({"discount": np.float32([0, 1.5])}, "discount holds a value outside 0 to 1"),
        ({"more": np.zeros((2, MAX_REQUEST_BYTES // 2), np.uint8)}, "larger than max"),
    ],
)
def test_bad_rows_are_refused_by_name_and_the_next_are_taken(run, change, words):
    run.join()
    assert words in run.send(run.rows() | change)
    assert run.send(run.rows(mark=7)).sequence == 1
    assert run.marks() == [7]


def test_figures_that_would_spoil_the_statistics_are_refused(run):
    run.join()
    assert "an episode's return is nan" in run.send({}, episodes=[{"total_reward": np.nan}])
    assert "env_steps is" in run.send({}, env_steps=2**31)
    score = pb.ExchangeRequest(id="a", score=pb.Score(tag=1))
    assert "has 10 episodes, not 0" in run.call("Exchange", score)


def test_a_repeat_is_taken_once_and_a_full_inbox_takes_nothing(run, monkeypatch):
    monkeypatch.setattr(roster, "MAX_INBOX_BATCHES", 2)
    run.join()
    confirmed = [run.send(run.rows(mark=n), n).sequence for n in (1, 1, 2, 1, 3)]
    assert (confirmed, run.marks()) == ([1, 1, 2, 2, 2], [1, 2])
    assert (run.send(run.rows(mark=3), 3).sequence, run.marks()) == (3, [3])


def test_steps_beyond_the_allowance_wait_for_the_next(run):
    run.join()
    run.roster.present()[0].limit = 3
    assert [run.send(run.rows(mark=n), n).sequence for n in (1, 2, 3)] == [1, 2, 2]


def test_a_stuck_evaluator_does_not_count(run):
    run.join(evaluates=True)
    assert run.roster.evaluators()
    run.call("Exchange", pb.ExchangeRequest(id="a", turn_s=601))
    assert run.roster.present() and not run.roster.evaluators()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["make", "make", "send", "lose reply", "lose request", "resume"])))
def test_whatever_the_network_does_no_batch_is_taken_twice_or_lost_unnoticed(events):
    box, taken, last, made = outbox.Outbox(), [], 0, 0
    for event in [*events, "send"]:
        if event == "make":
            made += 1
            with patch.object(outbox, "MAX_BYTES", 5000):
                box.put([{"reward": np.float32([made])}], RolloutReport(env_steps=1), may_drop=True)
        elif event == "resume":
            box.drop_those_in_doubt()
            last = 0
        else:
            batches = box.to_send(allowance=10**6)
            for batch in batches if event != "lose request" else ():
                taken += [batch.columns[0].values.data] * (batch.sequence > last)
                last = max(last, batch.sequence)
            if event == "send":
                box.confirm(last)
    assert len(taken) == len(set(taken)) >= made - box.lost_rows
    assert "resume" in events or len(taken) == made - box.lost_rows
    assert box.rows == box.env_steps == 0


def joined(run, patience_s=None):
    return connection.Connection(Dialer(RunClient(run.address), patience_s), run.task, False)


def test_an_actor_waits_for_pacing_but_not_for_the_network_and_its_queue_is_bounded(
    run, monkeypatch
):
    monkeypatch.setattr(outbox, "MAX_BYTES", 50_000)
    link = joined(run)
    assert link.next_order(0.05) is None
    run.roster.present()[0].limit = 10
    assert eventually(lambda: link.next_order(0.05)).max_env_steps == 10
    link.send_rows([run.rows(mark=1)], RolloutReport(env_steps=2))
    assert eventually(run.marks) == [1]

    run.close()
    time.sleep(connection.SILENT_AFTER_S + 0.2)
    for mark in range(2, 200):
        assert link.next_order(0.05)
        link.send_rows([run.rows(mark=mark)], RolloutReport(env_steps=2))
    with closing(Run(port=run.server.port)) as resumed:
        (member,) = eventually(resumed.roster.present)
        member.limit = 10**6
        assert link.leave() == 0
        marks = resumed.marks()
    assert 10 < len(marks) < 30 and marks == list(range(200 - len(marks), 200))
    assert resumed.roster.take_lost_rows() == 2 * (198 - len(marks))


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["a slow network", "a large fleet"])
def test_rare_replies_are_no_silence_so_pacing_holds(run, monkeypatch, cause):
    def slowed(method):
        return lambda *args: time.sleep(0.4) or method(*args)

    monkeypatch.setattr(connection, "SILENT_AFTER_S", 0.3)
    for name in ("join", "exchange") if cause == "a slow network" else ():
        monkeypatch.setattr(run.roster, name, slowed(getattr(run.roster, name)))
    monkeypatch.setattr(roster, "PAUSE_S", 0.5 if cause == "a large fleet" else 0.04)
    link, made = joined(run), 0
    run.roster.present()[0].limit, deadline = 10, time.monotonic() + 2.5
    while time.monotonic() < deadline:
        if link.next_order(0.05):
            link.send_rows([], RolloutReport(env_steps=1))
            made += 1
    link.leave()
    assert made == 10


def test_rows_never_go_to_a_run_that_wants_other_ones(run):
    link = joined(run)
    link.send_rows([run.rows()], RolloutReport(env_steps=2))
    run.close()
    with closing(Run(port=run.server.port, algo={"gamma": 0.5})) as other:
        assert isinstance(eventually(lambda: link.outcome), connection.TermsChangedError)
        assert not other.marks()


def test_a_run_that_stays_silent_is_given_up(run):
    link = joined(run, patience_s=1)
    run.close()
    assert isinstance(eventually(lambda: link.outcome), NoAnswerError)


def test_an_actor_finds_a_resumed_run_again_though_its_certificate_is_new(monkeypatch):
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    secure = replace(ACCESS, tls=True)
    with closing(Run(access=secure)) as run:
        link = joined(run)
    with closing(Run(port=run.server.port, access=secure)) as resumed:
        eventually(resumed.roster.present)[0].limit = 10
        link.send_rows([run.rows(mark=1)], RolloutReport(env_steps=2))
        assert (link.leave(), resumed.marks()) == (0, [1])


def test_a_burst_beyond_the_queue_holds_the_actor_back_and_none_of_it_is_lost(run, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BYTES", 50_000)
    monkeypatch.setattr(outbox, "BYTES_PER_REQUEST", 20_000)
    monkeypatch.setattr(roster, "MAX_INBOX_BATCHES", 2)
    link, taken = joined(run), []
    run.roster.present()[0].limit = 10**6
    eventually(lambda: link.next_order(0.05))
    for _ in range(2):
        link.send_rows([run.rows(2000)], RolloutReport(env_steps=2))
    assert link.next_order(0.05) is None

    def has_all():
        taken.extend(delivery.report.rows for _, delivery in run.roster.take(2**30))
        return sum(taken) == 4000

    eventually(has_all)
    assert eventually(lambda: link.next_order(0.05)) and max(taken) < 500
    assert (link.leave(), run.roster.take_lost_rows()) == (0, 0)


@pytest.mark.parametrize(("spare", "taken"), [(100, [1, 2, 3]), (4, [1, 2])])
def test_a_leaving_actors_steps_are_taken_despite_pacing_within_the_budget(run, spare, taken):
    run.roster.spare_env_steps = spare
    link = joined(run)
    for mark in 1, 2, 3:
        link.send_rows([run.rows(mark=mark)], RolloutReport(env_steps=2))
    run.roster.dismissed.add("actor")
    assert link.leave() == run.roster.take_lost_rows() == 2 * (3 - len(taken))
    assert run.marks() == taken


def test_in_a_silence_an_actor_goes_no_further_than_the_budget(run, monkeypatch):
    monkeypatch.setattr(connection, "SILENT_AFTER_S", 0.1)
    run.roster.spare_env_steps = 20
    link = joined(run)
    run.roster.present()[0].limit = 10
    eventually(lambda: link.next_order(0.05))
    run.close()
    eventually(lambda: link.next_order(0.05).max_env_steps > 10)
    assert link.next_order(0.05).max_env_steps == 30


@pytest.mark.parametrize("fault", ["build 13", "reset 13", "step 13"])
def test_an_outside_actor_whose_environment_raises_closes_every_copy(tmp_path, monkeypatch, fault):
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    monkeypatch.setattr(roster.Member, "allowance", 100)
    kwargs = {"folder": str(tmp_path), "faults": [fault, "close 12"]}
    env = {"id": "tests.system.test_closing:Licensed", "kwargs": kwargs}
    with closing(Run(env, learner={"graphs": False})) as run, pytest.raises(Exception, match=fault):
        serve(Dialer(RunClient(run.address), 10), {}, None, evaluates=False)
    assert (tmp_path / "close 12").exists() and not licences(tmp_path)
