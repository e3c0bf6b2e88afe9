"""Outside actors: the real outbox, and calls to the real roster over a network that loses some."""

from functools import partial

from repertory.backends.remote import wire
from repertory.backends.remote.outbox import Outbox
from repertory.protos import gateway_pb2 as pb
from repertory.protos.spec import Task
from repertory.roles.messages import RolloutReport
from tests.simulation.invariants import require
from tests.simulation.roles import SPEC, numbered_rows

TURN_S, TURN_ENV_STEPS = 0.15, 16


class Dialer:
    """One outside actor. It outlives the driver, and dials the next invocation too."""

    def __init__(self, name, loss):
        """`loss` is the chance that a call is lost on its way, and again on the way back."""
        self.name, self.loss = name, loss
        self.is_leaving = self.has_left = False
        self.most_allowed = 0
        self._outbox = Outbox()
        # The numbers in each batch that is not yet confirmed, by its sequence number.
        self._batches, self._sequence = {}, 0

    def dial(self, world):
        self._world, self.silent_until = world, 0.0
        self._allowance, self._is_reachable, self._is_known = 0, True, False
        self.confirmed = []
        world.clock.after(TURN_S, self._turn)

    def _turn(self):
        world = self._world
        if self.has_left or world.is_driver_dead:
            return
        world.clock.after(TURN_S, self._turn)
        if world.clock.time < self.silent_until or world.is_driver_paused:
            return
        steps = min(TURN_ENV_STEPS, self._allowance - self._outbox.env_steps)
        if steps > 0 and not self.is_leaving:
            self._sequence += 1
            numbers = self._batches[self._sequence] = world.new_rows(steps)
            report = RolloutReport(env_steps=steps, elapsed_s=TURN_S)
            self._outbox.put([numbered_rows(numbers)], report)
        if member := world.run.roster.find(self.name):
            self._exchange(member)
        else:
            self._join()

    def _join(self):
        request = pb.JoinRequest(protocol=wire.PROTOCOL, id=self.name, host=self.name)
        if self._world.run.roster.join(request, Task(SPEC)).HasField("terms"):
            require(not self._is_known, "a run forgets no outside actor")
            self._is_known = True
            self._outbox.drop_those_in_doubt()
            self._forget_sent()

    def _exchange(self, member):
        outbox, is_lost = self._outbox, lambda: self._world.rng.random() < self.loss
        request = pb.ExchangeRequest(
            id=self.name,
            batches=outbox.to_send(self._allowance) if self._is_reachable else [],
            queued_rows=outbox.rows,
            is_paused=self._allowance <= outbox.env_steps,
            last_env_steps=outbox.env_steps if self.is_leaving else None,
            leaves=self.is_leaving and not outbox.rows,
        )
        call, reply = partial(self._world.run.roster.exchange, member, request), None
        if not is_lost():
            reply = call()
        elif not request.leaves:  # It may yet arrive, after the calls that repeat it.
            self._world.clock.after(self._world.rng.choice([0.5, 1, 1000]), call)
        self._is_reachable = reply is not None and not is_lost()
        if self._is_reachable:
            outbox.confirm(reply.sequence)
            self.confirmed += self._forget_sent()
            self._allowance, self.has_left = reply.allowance, request.leaves
            self.most_allowed = max(self.most_allowed, reply.allowance)
            self.is_leaving |= reply.ended

    def _forget_sent(self):
        """Returns the numbers that the outbox has let go of."""
        gone = []
        while sum(map(len, self._batches.values())) > self._outbox.rows:
            gone += self._batches.pop(min(self._batches))
        return gone
