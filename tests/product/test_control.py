"""The commands that steer a run, against a real control service that the test drives."""

import json
import sys
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest

from benchmarks.runs import eventually
from repertory.actors.envs.environments import read_task
from repertory.cli import main
from repertory.config.loading import load_request
from repertory.config.resolver import resolve, resolve_setup
from repertory.control import client, server
from repertory.control.server import MAX_WAITERS, ControlServer
from repertory.driver.scaling import ScaleLimits
from repertory.driver.steering import Steering
from repertory.machine import Machine
from repertory.protos import control_pb2 as pb
from repertory.protos import transport
from repertory.protos.control_pb2_grpc import ControlStub
from repertory.protos.proofs import new_token
from repertory.protos.support.errors import InputError
from repertory.protos.transport import VERSION, Access, open_channel
from repertory.store.checkpoints import latest_checkpoint
from repertory.store.directory import RunDirectory, write_atomically
from tests.system.support import COUNTER, ROOT, start

ACCESS = Access(new_token())
LIVE_LINES = ["bottleneck", "/s)", "127.0.0.1", "workers"]


class Run:
    """What a driver shows of itself: a lock, a summary, a token and the service."""

    def __init__(self, path):
        self.directory, self.stack = RunDirectory(path), ExitStack()
        self.request = load_request(env="Pendulum-v1")
        limits = ScaleLimits(resolve_setup(self.request), is_local=False)
        limits.check = self.check_scale
        self.commands = Steering(self.request, limits)
        self.lock = self.stack.enter_context(ExitStack())
        self.lock.enter_context(self.directory.locked())
        self.summary = {
            **{"algo": "sac", "device": "cpu", "env_steps": 1200, "updates": 30, "restarts": {}},
            **{"env_steps_per_s": 50, "updates_per_s": 5, "eval_return": None, "replay_size": 9},
            **{"bottleneck": "learner", "actors": 1, "pending_actors": 0, "workers": []},
            "metrics_url": "http://127.0.0.1:9464/metrics",
        }
        self.show(status="starting", reason=None, control_address=None)

    def show(self, **changes):
        self.summary = self.summary | changes
        write_atomically(self.directory.summary, json.dumps(self.summary).encode(), durable=False)

    def listen(self, access=ACCESS):
        self.server = ControlServer(self.commands, lambda: self.summary, access, "127.0.0.1", 0)
        self.stack.callback(self.server.close)
        self.address = f"127.0.0.1:{self.server.port}"
        self.directory.token.write_text(ACCESS.token)
        self.show(status="running", control_address=self.address)

    def check_scale(self, actors):
        if actors == 4096:
            raise InputError("they do not fit in memory")


@pytest.fixture
def starting(tmp_path):
    run = Run(tmp_path / "run")
    with run.stack:
        yield run


@pytest.fixture
def run(starting):
    starting.listen()
    return starting


@pytest.fixture(params=["directory", "address"])
def target(request, run, monkeypatch):
    if request.param == "directory":
        monkeypatch.setenv("REPERTORY_TOKEN", "for-another-run")
        return run.directory.path
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    return run.address


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in this process. Returns its exit status, and all that it printed."""
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_the_version_is_the_projects(command):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert command("--version") == (0, f"repertory {version}\n")
    assert version == VERSION


def test_commands_arrive_and_refused_ones_change_nothing(run, target, command, monkeypatch):
    monkeypatch.setattr(server, "SAVE_WAIT_S", 0)
    for typed, meant in ("0", 0), ("Auto", "auto"), ("7", 7):
        assert (command("scale", target, typed)[0], run.commands.actors) == (0, meant)
    for typed, words in ("4096", "do not fit"), ("4097", "0 to 4096"), ("-1", "or auto"):
        status, output = command("scale", target, typed)
        assert (status, words in output) == (2, True)
    assert command("stop", target) == command("stop", target) == (0, "Stopping\n")
    assert command("noise", target, 0.5)[0] == 0
    task = read_task(resolve_setup(run.request).env)
    run.commands.open(resolve(run.request, task, Machine()), task, Machine())
    assert command("set", target, "algo.lr=1e-4", "env.attributes.g=3")[0] == 0
    for assignment, words in [
        ("algo.hidden=8", "algo.hidden cannot change while the run is live"),
        ("algo.lrr=1", "The nearest is algo.lr"),
        ("algo.tau=7", "algo.tau"),
        ("env.attributes.max_speeed=1", "has no max_speeed. Did you mean max_speed?"),
        ("env.attributes.g=high", "is a number, and 'high' is text"),
        ("algo.lr", "set takes section.key=value"),
    ]:
        status, output = command("set", target, "algo.lr=0.5", assignment)
        assert (status, words in output) == (2, True), output
    plan = run.commands.wanted.plan
    assert (plan.actors.count, plan.exploration.multiplier, run.commands.stops) == (7, 0.5, 2)
    assert (plan.algo.lr, plan.algo.final_lr, plan.env.attributes) == (1e-4, 1e-5, {"g": 3})


@pytest.mark.parametrize(
    ("text", "code"),
    [
        *((text, "INVALID_ARGUMENT") for text in ("", "[]", "{}", "[" * 9999, " " * 2**17)),
        *((f'{{"actors": {{"count": {n}}}}}', "INVALID_ARGUMENT") for n in (-1, 4096, 4097)),
        ('{"algo": {"lr": 0.1}}', "ABORTED"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_or_early_change_gets_its_code(run, text, code):
    with open_channel(run.address, ACCESS) as channel, pytest.raises(grpc.RpcError) as refusal:
        ControlStub(channel).Set(pb.SetRequest(json=text), metadata=ACCESS.metadata, timeout=5)
    assert (refusal.value.code().name, run.commands.actors) == (code, None)


def test_commands_need_only_the_token_for_tls_and_one_prints_the_certificate(
    starting, command, monkeypatch
):
    starting.listen(secure := ACCESS.for_server("0.0.0.0"))
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    for target in starting.address, starting.directory.path:
        assert command("stop", target) == (0, "Stopping\n")
        assert command("certificate", target) == (0, secure.certificate.decode())


def test_clear_text_beyond_loopback_takes_a_flag_or_the_directory(run, command, monkeypatch):
    monkeypatch.setattr(transport, "is_loopback", lambda host: False)
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    status, output = command("stop", run.address)
    assert (status, "--no-tls" in output, run.commands.stops) == (2, True, 0)
    assert command("stop", run.address, "--no-tls") == command("stop", run.directory.path)
    assert run.commands.stops == 2


def test_an_exported_token_serves_where_the_directorys_cannot_be_read(run, command, monkeypatch):
    run.directory.token.unlink()
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    assert (command("stop", run.directory.path)[0], run.commands.stops) == (0, 1)


@pytest.mark.parametrize(("ending", "exit_status"), [("stopped", 0), ("failed", 1)])
def test_stop_waits_for_the_last_save_and_says_how_it_ended(
    run, target, command, ending, exit_status
):
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(command, "stop", target, "--wait", "--timeout", 20)
        eventually(lambda: run.commands.stops)
        run.show(status=ending, reason="the cause")
        time.sleep(0.3)  # The mirror is still being written.
        assert not stopping.done()
        run.stack.close()
    status, output = stopping.result()
    assert (status, run.commands.stops) == (exit_status, 1)
    assert f"{ending} at 1,200 env steps and 30 updates: the cause" in output.lower()


def test_a_run_that_dies_while_it_stops_is_not_called_stopped(run, target, command):
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(command, "stop", target, "--wait", "--timeout", 20)
        eventually(lambda: run.commands.stops)
        # A dead driver holds no lock by the time its caller hears that the connection is gone.
        run.lock.close()
        run.server._server.stop(None)
    status, output = stopping.result()
    assert status == 1
    assert "the driver died" in output or "did not say how it ended" in output


def test_the_wait_has_a_deadline_and_names_what_holds_the_run_up(run, target, command):
    run.show(waiting_for="the last evaluation")
    status, output = command("stop", target, "--wait", "--timeout", 0.5)
    assert status == 1
    assert "still stopping after 0.5 s (waiting for: the last evaluation)" in output


@pytest.mark.parametrize("flags", ["--timeout 5", "--wait --timeout 0", "--wait --timeout nan"])
def test_a_bad_timeout_stops_nothing(run, command, flags):
    assert (command("stop", run.directory.path, *flags.split())[0], run.commands.stops) == (2, 0)


def test_callers_that_wait_are_bounded_and_leave_room_for_others(run):
    with open_channel(run.address, ACCESS) as channel:
        stub, options = ControlStub(channel), {"metadata": ACCESS.metadata, "timeout": 20}
        calls = [stub.Stop.future(pb.StopRequest(wait=True), **options) for _ in range(MAX_WAITERS)]
        eventually(lambda: run.commands.stops == MAX_WAITERS)
        with pytest.raises(grpc.RpcError, match="already wait"):
            stub.Stop(pb.StopRequest(wait=True), **options)
        assert not stub.Status(pb.StatusRequest(), **options).ended
        run.server.close()
        assert all(call.result().ended for call in calls)


def test_a_command_waits_for_a_run_that_is_starting_but_not_for_ever(
    starting, command, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(client, "START_WAIT_S", 0.1)
        status, output = command("stop", starting.directory.path)
    assert (status, "still starting" in output) == (1, True)
    threading.Timer(0.2, starting.listen).start()
    assert command("scale", starting.directory.path, 3)[0] == 0
    assert starting.commands.actors == 3


def test_status_shows_rates_and_addresses_only_while_the_run_is_running(starting, command):
    def shown():
        status, output = command("status", starting.directory.path)
        assert (status, "1,200" in output, "None" in output) == (0, True, False)
        return output.split()[1], [each for each in LIVE_LINES if each in output], output

    assert shown()[:2] == ("starting", [])
    starting.listen()
    assert shown()[:2] == ("running", LIVE_LINES)
    assert "waiting for" not in shown()[2]
    starting.show(waiting_for="a node with a GPU")
    assert "waiting for  a node with a GPU" in shown()[2]
    starting.stack.close()
    assert shown()[:2] == ("lost:", [])
    starting.show(status="stopped", reason="asked")
    assert shown()[:2] == ("stopped:", [])
    assert "waiting for" not in shown()[2]


def test_status_warns_when_a_live_run_does_not_answer(run, command, caplog):
    run.server.close()
    assert "running" in command("status", run.directory.path)[1]
    assert "may be out of date" in caplog.text


@pytest.mark.slow
def test_a_real_run_has_saved_its_last_update_when_the_wait_ends(tmp_path, command, monkeypatch):
    monkeypatch.setenv("REPERTORY_TOKEN", ACCESS.token)
    with start(tmp_path / "run", f"{COUNTER} --inline --time-limit 100") as run:
        run.until_learning()
        directory = RunDirectory(run.dir)
        address = directory.read_summary()["control_address"]
        status, output = command("stop", address, "--wait", "--timeout", 60)
        summary, saved = directory.read_summary(), latest_checkpoint(directory.checkpoints).totals
    assert (status, summary["status"], summary["updates"]) == (0, "stopped", saved.updates)
    assert f"Stopped at {saved.env_steps:,} env steps and {saved.updates:,} updates" in output
