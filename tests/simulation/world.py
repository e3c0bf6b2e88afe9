"""The world of one simulated invocation: it builds the real driver, and injects the faults."""

import errno
import math
import os
import random
import shutil
import signal
from contextlib import ExitStack, suppress
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from repertory.backends.base import Node, Resources
from repertory.config.resolver import resolve_setup
from repertory.config.values import Request
from repertory.control.limits import StillStartingError
from repertory.driver.checkpointer import Checkpointer
from repertory.driver.distributed import run_distributed
from repertory.driver.restore import restore
from repertory.driver.run import Run
from repertory.driver.scaling import ScaleLimits
from repertory.driver.signals import SignalWatch
from repertory.driver.steering import Steering
from repertory.monitor.monitor import Monitor
from repertory.protos.support.errors import InputError, RunFailedError
from repertory.protos.transport import Access
from repertory.replay_server.client import writer
from repertory.store import directory, replay_export
from repertory.store.directory import RunDirectory
from repertory.store.mirror import Mirror
from repertory.store.opening import open_run
from tests.simulation.backend import FakeBackend
from tests.simulation.clock import SimulatedClock
from tests.simulation.invariants import Invariants
from tests.simulation.outside import Dialer
from tests.simulation.storage import Auditor, files_in


class DriverKilled(BaseException):
    """As by SIGKILL: nothing that the driver does afterwards has any effect."""


class FakeMirror:
    activity = uploads = 0

    def upload(self, *_):
        self.uploads += 1


class World:
    """After `play`, `error` is what the run raised, and `statuses` all that it published."""

    LOCAL_NODE = Node(Resources(2, 0, 8e9), {})
    cores = 2

    def __init__(self, scenario, run_dir, earlier=None):
        self.scenario, self.earlier, self.auditor = scenario, earlier, None
        if scenario.place:
            self.auditor = earlier.auditor if earlier else Auditor(run_dir)
            run_dir = run_dir / scenario.place
        self.dialers = [each for each in earlier.dialers if not each.is_leaving] if earlier else []
        # The checkpoints from before the run was copied, if it has been.
        self.common_past = earlier.common_past if earlier else None
        self._amid_writes, self._after_the_end = [], []
        self.config = scenario.config(run_dir)
        self.directory = RunDirectory(run_dir)
        self.rng = random.Random(scenario.seed)
        self.clock = SimulatedClock(self._job_delay_s)
        self.backend = FakeBackend(self, scenario.nodes)
        self.signals = SignalWatch()
        self.mirror = FakeMirror() if self.config.checkpoint.mirror else None
        self.servers, self.statuses = {}, []
        self.rows_made = earlier.rows_made if earlier else 0
        self.error = self.refusal = None
        if scenario.has_mirror:
            self.mirror = Mirror(str(self.auditor.root / "mirror"), self.directory)
        # The kinds of fault that have struck.
        self.struck = set()
        self._paused_at, self._paused_s = None, 0.0
        self.is_disk_full = self.is_driver_dead = self.is_mirror_stalled = False
        self._cuts, self._pauses = [], []
        self.checks = Invariants(self)
        self.on_call, self.on_event = self.checks.on_call, self.checks.on_event

    @property
    def awake_s(self):
        """The time so far, without that for which the driver was held up."""
        return self.clock.time - self._paused_s if self._paused_at is None else self._paused_at

    @property
    def is_driver_paused(self):
        return self._paused_at is not None

    @property
    def last(self):
        return self.statuses[-1]

    @property
    def restarts(self):
        return {role: count for role, count in self.last.totals.restarts.items() if count}

    def status_at(self, time_s):
        began_s = self.statuses[0].totals.wall_s
        return next(s for s in self.statuses if s.totals.wall_s - began_s >= time_s)

    def play(self):
        with ExitStack() as stack:
            stack.enter_context(patch.object(os, "fsync", lambda _: None))
            stack.enter_context(patch.object(replay_export, "REST_PER_WORK", 0))
            stack.enter_context(
                patch.object(writer, "time", SimpleNamespace(monotonic=self.clock.now))
            )
            if not self._start(stack):
                return self
            stack.enter_context(patch.object(directory, "open", self._open, create=True))
            try:
                with self.run.concluding():
                    run_distributed(self.run, self.backend)
            except (RunFailedError, OSError, DriverKilled) as error:
                self.error = error
        self.checks.at_end()
        for action in self._after_the_end:
            action()
        return self

    def _start(self, stack):
        """Returns whether the command was accepted."""
        request, clock = Request(self.config.given()), self.clock
        setup, before = resolve_setup(request), self._stored_files()
        mirror, withdraw = self.mirror if self.scenario.has_mirror else None, None
        try:
            withdraw = stack.enter_context(open_run(self.directory, mirror, resume=True))
            restored = restore(setup, self.directory)
        except InputError as error:
            if withdraw:
                withdraw()
            self.refusal = error
            self.checks.on_refusal(error, is_unchanged=self._stored_files() == before)
            return False
        self.steering = Steering(request, ScaleLimits(setup, is_local=False))
        checkpointer = Checkpointer(setup, self.directory, self.mirror, clock)
        parts = self.steering, self.signals, checkpointer, Monitor("td3", [self])
        self.run = Run(
            request, setup, restored, Access(""), *parts, clock, self.scenario.on_evaluation
        )
        self.checks.at_start()
        for at_s, kind, args in self.scenario.faults:
            clock.after(at_s, partial(self._strike, kind, args))
        for dialer in self.dialers:
            dialer.dial(self)
        return True

    def _stored_files(self):
        return files_in(self.auditor.root) if self.auditor else []

    def show(self, status):
        """The run's only sink."""
        self.statuses.append(status)
        self.checks.on_status(status)
        if self.auditor and status.records and not self.is_driver_dead:
            with self.directory.journal.open("a") as journal:
                print(status.records, file=journal)

    def new_rows(self, count):
        self.rows_made += count
        return list(range(self.rows_made - count, self.rows_made))

    def living(self, role):
        return [w for w in self.backend.workers if w.role == role and w.node and not w.is_dead]

    def error_between(self, caller, address):
        server = self.servers[address]
        is_cut = any(role == caller and index in (None, server.index) for role, index in self._cuts)
        if server.is_dead or server.is_hung or is_cut:
            return f"shard {address}: {'Connection refused' if server.is_dead else 'no answer'}"
        return None

    def before_job_call(self, server):
        if self.rng.random() < self.scenario.job_call_deaths:
            self.struck.add("kill")
            server.die()

    def before_wait(self):
        if self.is_driver_dead:
            raise DriverKilled
        self.checks.on_step()

    def after_wait(self):
        while self._pauses:
            duration_s, is_everyone = self._pauses.pop()
            self._paused_at = self.awake_s
            if is_everyone:
                self.clock.freeze(duration_s)
            else:
                self.clock.run_until(self.clock.time + duration_s)
            self._paused_at, self._paused_s = None, self._paused_s + duration_s

    def _job_delay_s(self, name):
        return math.inf if name == "upload" and self.is_mirror_stalled else self.rng.uniform(0, 0.3)

    def _open(self, path, *args, **kwargs):
        if self._amid_writes and self.rng.random() < 0.3:
            self._amid_writes.pop()()
        # A small file may still fit a full disk.
        if self.is_driver_dead or (self.is_disk_full and self.rng.random() < 0.7):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(path, *args, **kwargs)  # noqa: PTH123

    def _strike(self, kind, args):
        self.struck.add(kind)
        getattr(self, kind)(*args)

    def _victims(self, role):
        living = self.living(role)
        return [self.rng.choice(living)] if living else []

    # The faults.

    def do(self, action):
        action()

    def kill(self, role):
        for worker in self._victims(role):
            worker.die()

    def hang(self, role):
        for worker in self._victims(role):
            worker.hang()

    def terminate(self, role):
        for worker in self._victims(role):
            worker.harm()
            worker.signal = "SIGTERM"

    def slow_down(self, role, factor):
        for worker in self._victims(role):
            worker.slowness = factor
            if (
                role == "actor"
                and factor * self.scenario.env.step_s > self.config.actors.step_timeout_s
            ):
                worker.harm()

    def delay_replies(self, role, delay_s):
        for worker in self._victims(role):
            worker.reply_delay_s = delay_s
            if delay_s > 1:
                worker.harm()

    def lose_node(self, for_s, name=None):
        nodes = self.backend.nodes
        if name := name or self.rng.choice([name for name in nodes if name != "head"] or [None]):
            node = nodes.pop(name)
            for worker in self.backend.workers:
                if worker.node == name:
                    worker.die()
            self.clock.after(for_s, partial(self.add_node, f"{name}'", node))

    def add_node(self, name, node):
        self.backend.nodes[name] = node
        self.backend.place()

    def cut_off(self, role, for_s, only_shard_0=False):
        """A firewall between this role and the shards."""
        self._cuts.append(cut := (role, 0 if only_shard_0 else None))
        self.clock.after(for_s, partial(self._cuts.remove, cut))

    def scale(self, actors, zero_for_s=math.inf):
        self.set("actors", "count", actors)
        if actors == 0:
            self.clock.after(zero_for_s, partial(self.scale, 1))

    def set(self, section, key, value):
        with suppress(InputError, StillStartingError):
            self.steering.change({section: {key: value}})
            self.checks.on_change(section, key, value)

    def pause(self, for_s):
        self.steering.pause(True)
        self.clock.after(for_s, self.go_on)

    def go_on(self):
        self.steering.pause(False)

    def pause_driver(self, duration_s):
        self._pauses.append((duration_s, False))

    def freeze_all(self, duration_s):
        self._pauses.append((duration_s, True))

    def signal(self):
        self.signals.received.append(signal.SIGTERM)
        self.checks.on_signal()

    def signal_all(self):
        """The backend goes down with all its workers, and tells of none."""
        self.signal()
        self.backend.is_down = True
        for worker in self.backend.workers:
            worker.hang()

    def stop(self):
        self.steering.stop()

    def fill_disk(self, for_s):
        self.is_disk_full = True
        self.clock.after(for_s, partial(setattr, self, "is_disk_full", False))

    def stall_mirror(self):
        self.is_mirror_stalled = True

    def harm_file(self, side, how, when):
        folder = self.directory.path if side == "directory" else self.auditor.root / "mirror"
        action = partial(self.auditor.harm, folder, how, self.rng)
        if when == "at once":
            action()
        else:
            (self._amid_writes if when == "amid writes" else self._after_the_end).append(action)

    def copy_run(self):
        self.auditor.audit()
        self.common_past = set(self.auditor.writers)
        shutil.copytree(self.directory.path, self.auditor.root / "copy", dirs_exist_ok=True)

    def join_outside(self, loss):
        self.dialers.append(dialer := Dialer(f"{self.scenario.seed}-{len(self.dialers)}", loss))
        dialer.dial(self)

    def stall_outside(self, for_s):
        for dialer in self.dialers[:1]:
            dialer.silent_until = self.clock.time + for_s

    def leave_outside(self):
        for dialer in self.dialers[-1:]:
            dialer.is_leaving = True

    def kill_amid_writes(self):
        self._amid_writes.append(self.kill_driver)

    def kill_driver(self):
        self.is_driver_dead = True
