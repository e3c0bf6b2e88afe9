"""Stand-ins for the roles, with the real ones' methods. They take simulated time, and no more.

Shards are real. Each row holds a number of its own, so that a repeat or a loss shows.
"""

import math

import numpy as np

from repertory.actors.envs.episodes import Episodes
from repertory.actors.evaluator import Evaluation
from repertory.protos.actions import BoxActions
from repertory.protos.data import blank_rows
from repertory.protos.spec import EnvSpec, Leaf, Task
from repertory.roles.messages import LastRows, LearningReport, RolloutReport

SPEC = EnvSpec(
    leaves=(Leaf(path=(), kind="real", shape=(1,)),),
    actions=BoxActions(shape=(1,), dtype="float32", low=(-1,), high=(1,)),
)
MAX_HELD_ROWS = 400
_BLANK = blank_rows(SPEC, 2**16)


def numbered_rows(numbers):
    rows = {name: column[: len(numbers)] for name, column in _BLANK.items()}
    return rows | {"obs.vector": np.array(numbers, np.float32)[:, None]}


class HangError(Exception):
    """The call never returns."""


class Role:
    """`worker` is set before the constructor runs. `worker.spend` makes a call take time."""

    worker = None

    def _unreachable(self, shards):
        world = self.worker.world
        errors = {a: world.error_between(self.worker.role, a) for a in (shards or {}).values()}
        return {address: error for address, error in errors.items() if error}


class ActorRole(Role):
    def __init__(self, plan, index, life=0, links=None, writer=None, most_copies=None):
        self._env = self.worker.world.scenario.env
        self._envs = most_copies or plan.actors.envs
        self._steps = self._turns = 0
        self._updates, self._conditions = None, plan.conditions
        self._held, self._shards = [], {}
        self.worker.spend(self._env.step_s, steps=self._envs)

    @staticmethod
    def probe(settings):
        return Task(SPEC)

    def run(self, order, weights, is_recalled=bool):
        env, worker, report = self._env, self.worker, RolloutReport()
        self._shards, self._conditions = order.shards, order.conditions or self._conditions
        self._updates = weights.updates if weights else self._updates
        self._send()
        batch_s = env.step_s * self._envs * worker.slowness
        batches = math.ceil(min(order.max_env_steps / self._envs, order.duration_s / batch_s))
        batches *= len(self._held) < MAX_HELD_ROWS
        if batches:
            worker.world.checks.on_rollout(order, self._conditions)
        if batches and env.fault == "hangs":
            raise HangError
        before, ended = self._steps, 0
        if batches and env.fault == "second reset" and before + batches >= env.length:
            batches, report.error = env.length - 1 - before, "the second reset broke"
            ended = 1
            worker.harm()
        self._steps += batches
        ended += self._steps // env.length - before // env.length
        if ended:
            report.episodes = Episodes.of([1.0] * min(ended, 3), env.length)
        report.has_passed_a_reset = bool(batches) and self._steps > env.length
        report.env_steps, report.policy_updates = batches * self._envs, self._updates
        report.elapsed_s = worker.spend(env.step_s, steps=report.env_steps)
        report.busy_share = env.busy_share
        self._held += worker.world.new_rows(report.env_steps)
        self._send()
        report.waited_s = worker.spend(0.1) if self._held else 0
        report.unstored_rows, report.unreachable = len(self._held), self._unreachable(order.shards)
        return report

    def leave(self):
        self._send()
        return LastRows(0, len(self._held))

    def close(self):
        pass

    def _send(self):
        cut_off = self._unreachable(self._shards)
        if self._held and (open_to := [a for a in self._shards.values() if a not in cut_off]):
            self._turns += 1
            shard = self.worker.world.servers[open_to[self._turns % len(open_to)]].shard
            shard.insert(str(self.worker.number), self._turns, numbered_rows(self._held))
            self._held = []


class LearnerRole(Role):
    def __init__(
        self,
        plan,
        use_gpu,
        snapshot,
        initial_networks,
        life=0,
        rows_to_come=0,
        demos=None,
        links=None,
    ):
        self._warmup_rows, self._algo = plan.replay.warmup_rows, plan.algo
        self._updates = int(snapshot["updates"]) if snapshot else 0
        self.worker.spend(0.3)

    @staticmethod
    def finds_gpu(required):
        return True

    def run(self, order):
        worker, world = self.worker, self.worker.world
        cut_off, updates = self._unreachable(order.shards), 0
        self._warmup_rows = order.warmup_rows or self._warmup_rows
        seen = (world.servers[a].shard for a in (order.shards or {}).values() if a not in cut_off)
        update_s, self._algo = world.scenario.update_s, order.algo or self._algo
        if order.max_updates:
            world.checks.on_learning(order, self._algo)
        if order.max_updates and sum(shard.stats().size for shard in seen) >= self._warmup_rows:
            updates = math.ceil(
                min(order.max_updates, order.duration_s / update_s / worker.slowness)
            )
        elapsed_s = worker.spend(update_s, steps=updates)
        waited_s = worker.spend(order.duration_s) if order.max_updates and not updates else 0
        self._updates += updates
        state = {"updates": np.array(self._updates)}
        return LearningReport(
            updates=updates,
            elapsed_s=elapsed_s + waited_s,
            waited_s=waited_s,
            device="cpu",
            metrics={},
            gpu={},
            weights=state if updates or order.snapshot else None,
            snapshot=state if order.snapshot else None,
            latencies=[],
            unreachable=cut_off,
        )

    def leave(self):
        pass


class EvaluatorRole(Role):
    """A policy's return is the number of its updates."""

    def __init__(self, plan, life=0):
        self.worker.spend(0.2)

    def run(self, weights, duration_s=math.inf, training=None, plan=None):
        if weights is not None:
            self._score, self._left_s = weights.updates, self.worker.world.scenario.evaluation_s
        self._left_s -= self.worker.spend(min(self._left_s, max(duration_s, 0.4)))
        return Evaluation((float(self._score),), 100, 0) if self._left_s <= 1e-9 else None

    def close(self):
        pass

    leave = close


class ShardRole(Role):
    def __init__(self, plan, index, life, host):
        self.worker.shard, self.worker.index = plan.new_shard(index, life), index
        self._address = f"{host}:{10_000 + self.worker.number}"
        self.worker.world.servers[self._address] = self.worker

    def address(self, node_ip):
        return self._address


ROLES = {"actor": ActorRole, "learner": LearnerRole, "evaluator": EvaluatorRole, "shard": ShardRole}
