"""The fake backend: workers, nodes and links to shards, all in simulated time."""

from collections import deque
from concurrent.futures import Future
from functools import partial

from repertory.backends.base import Cluster, Death, Heartbeat, Resources
from repertory.driver.placement import matches
from repertory.replay_server.client.links import CALL_TIMEOUT_S, LocalLink, ShardUnavailableError
from repertory.roles.messages import HEARTBEAT_EVERY_S, Answer, Identity
from tests.simulation.roles import ROLES, HangError

LATENCY_S = 0.002


class Worker:
    """Works through its calls in order, once it has a node."""

    def __init__(self, world, number, role, request):
        self.world, self.number, self.role, self.request = world, number, role, request
        self.node = self.signal = self.shard = self.index = None
        self.is_dead = self.is_hung = self.is_harmed = self.is_killed = self.has_left = False
        self.is_given_up = self.has_closed = False
        self.slowness, self.reply_delay_s = 1.0, 0.0
        self.calls = deque()
        self._target = ROLES[role]
        self._is_busy = False
        self._spent_s = self._last_reply_at = 0.0
        self._beats = []

    def spend(self, step_s, steps=1):
        """Makes the present call longer, with a heartbeat between steps as a real worker sends."""
        step_s *= self.slowness
        if step_s * steps > HEARTBEAT_EVERY_S:
            every = int(HEARTBEAT_EVERY_S / step_s) + 1
            self._beats += [self._spent_s + step_s * step for step in range(every, steps, every)]
        self._spent_s += step_s * steps
        return step_s * steps

    def harm(self):
        """From now on, the driver has a reason to replace it."""
        self.is_harmed = True

    def hang(self):
        self.is_hung = self.is_harmed = True

    def die(self):
        if not self.is_dead:
            self.is_dead = self.is_harmed = True
            self.world.backend.release(self)
            self.work()

    def work(self):
        if self.calls and self.is_dead:
            self.calls.clear()
            self._send(Death("its process exited, crashed or was killed"))
        elif self.calls and self.node and not (self._is_busy or self.is_hung):
            self._is_busy, self._spent_s, self._beats = True, 0.0, []
            method, args = self.calls[0]
            try:
                value = self._do(method, args)
            except HangError:
                self.hang()
                return
            for at_s in self._beats:
                self.world.clock.after(at_s, self._beat)
            self.world.clock.after(self._spent_s, partial(self._finish, value))

    def _do(self, method, args):
        if method == "hello":
            return Identity(self.node, self.number, 2**40, self.node, self.node, self.world.cores)
        if method == "prepare":
            self.spend(self.world.rng.uniform(0.05, 0.5))
        elif method == "start":
            self._target = self._target.__new__(self._target)
            self._target.worker = self
            self._target.__init__(*args)
        elif method == "own_memory_bytes":
            return 10**8
        elif method == "close":
            self.spend(self.world.scenario.env.close_s)
            self.has_closed = True
        elif method not in ("ping", "limit_threads"):
            self.has_left = self.has_left or method == "leave"
            return getattr(self._target, method)(*args)
        return None

    def _beat(self):
        if not (self.is_dead or self.is_hung):
            self._send(Heartbeat())

    def _finish(self, value):
        if not (self.is_dead or self.is_hung):
            self.calls.popleft()
            self._is_busy = False
            self._send(Answer(value, signal=self.signal))
            self.work()

    def _send(self, event):
        clock = self.world.clock
        self._last_reply_at = max(self._last_reply_at, clock.time + LATENCY_S + self.reply_delay_s)
        self._last_reply_at += 1e-6  # Or rounding could swap two replies.
        deliver = partial(self.world.backend.inbox.append, (self, event))
        clock.after(self._last_reply_at - clock.time, deliver)


class Link:
    """The driver's link to a shard. Background jobs get their answers at once."""

    def __init__(self, world, address):
        self.address, self.last_error, self.is_closed = address, None, False
        self._world = world

    def __getattr__(self, method):
        return partial(self._call, method)

    def close(self):
        self.is_closed = True

    def _call(self, method, *args, origin=None):
        world, future = self._world, Future()
        server = world.servers[self.address]

        def finish():
            self.last_error = world.error_between("driver", self.address)
            if self.last_error or self.is_closed:
                future.set_exception(ShardUnavailableError(self.last_error or "closed"))
            elif method == "insert" and not world.clock.is_in_job:
                before = server.shard.stats().inserted
                future.set_result(stats := LocalLink(server.shard).insert(*args).result())
                if stats.inserted > before:
                    world.checks.on_outside_rows(args[2])
            else:
                future.set_result(getattr(LocalLink(server.shard), method)(*args).result())

        if world.clock.is_in_job:
            world.before_job_call(server)
            finish()
        else:
            world.clock.after(CALL_TIMEOUT_S if server.is_hung else LATENCY_S, finish)
        return future


class FakeBackend:
    """`nodes` maps names to `Node`s. Without them, it is one machine that takes any worker."""

    def __init__(self, world, nodes):
        self.clock, self.is_local = world.clock, nodes is None
        self.nodes = dict(nodes or {})
        self.workers, self.links, self.inbox = [], [], []
        self.is_down, self.longest_wait_s = False, 0.2
        self._world = world
        self._reserved = {}
        self._pending = []
        self._is_woken = False

    def spawn(self, role, request):
        self.workers.append(worker := Worker(self._world, len(self.workers), role, request))
        self._pending.append(worker)
        self.clock.after(0.02, self.place)
        return worker

    def call(self, handle, method, args):
        assert not handle.is_killed, "a call to a worker that the driver has killed"
        self._world.on_call(handle, method, args)
        handle.is_given_up |= method == "close"
        handle.calls.append((method, args))
        self.clock.after(LATENCY_S, handle.work)

    def wait(self, timeout_s):
        self._world.before_wait()
        # Any wait may overrun, and this one does so to make fewer steps.
        end = self.clock.time + max(timeout_s, self.longest_wait_s)
        self.clock.run_until(end, lambda: self.inbox or self._is_woken)
        self._world.after_wait()
        events, self.inbox[:], self._is_woken = list(self.inbox), [], False
        return self._one_by_one(events)

    def _one_by_one(self, events):
        """One answer may make the driver give its worker up, and so miss the next."""
        for worker, event in events:
            self._world.on_event(worker, event)
            yield worker, event

    def wake(self):
        self._is_woken = True

    def kill(self, handle):
        handle.is_killed = handle.is_dead = True
        self.release(handle)

    def put(self, value):
        return value

    def link(self, address, access):
        self.links.append(link := Link(self._world, address))
        return link

    def cluster(self):
        if self.is_local:
            return Cluster({"here": self._world.LOCAL_NODE}, "here", Resources())
        free = [self._free(name) for name in self.nodes]
        return Cluster(dict(self.nodes), "head", Resources(*map(sum, zip(*free, strict=True))))

    def place(self):
        waiting, self._pending = self._pending, []
        for worker in (each for each in waiting if not each.is_dead):
            if self.is_down or not (node := self._node_for(worker.request)):
                self._pending.append(worker)
            else:
                worker.node = node
                self._reserve(worker, 1)
                worker.work()

    def release(self, worker):
        if worker.node and worker.request:
            self._reserve(worker, -1)
            worker.request = None
            self.clock.after(0.02, self.place)

    def _reserve(self, worker, times):
        held = self._reserved.get(worker.node, Resources())
        self._reserved[worker.node] = held.plus(worker.request.resources, times)

    def _free(self, name):
        return self.nodes[name].resources.plus(self._reserved.get(name, Resources()), -1)

    def _node_for(self, request):
        if self.is_local:
            return "here"
        fitting = [
            name
            for name, node in self.nodes.items()
            if self._free(name).covers(request.resources) and matches(request.labels, node.labels)
        ]
        return request.preferred_node if request.preferred_node in fitting else max(fitting or [""])
