"""The inline schedule: every role in this process, in an order that no clock affects."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from threadpoolctl import threadpool_limits

from learner.errors import DivergedError
from protos.data import Weights
from repertory.errors import RunFailedError
from repertory.runtime.messages import LearningOrder, RolloutOrder
from repertory.runtime.roles.actor import ActorRole
from repertory.runtime.roles.evaluator import EvaluatorRole
from repertory.runtime.roles.learner import LearnerRole
from repertory.runtime.session import FINAL_EVALUATION_S, Session
from repertory.runtime.worker import identify
from replay_server.client.links import Link, LocalLink
from replay_server.memory import available_bytes
from replay_server.shard import Shard

ROUND_ENV_STEPS = 256
UNPACED_ROUND_UPDATES = 16
# An evaluation is cut this short to look at limits and signals. A cut does not change any result.
TURN_S = 0.25


def run_inline(session: Session) -> None:
    threads = session.config.learner.threads
    # The bits of a sum depend on the threads that share it, so `auto` must not follow the machine.
    with _thread_limits(1 if threads == "auto" else threads), ExitStack() as stack:
        schedule = _InlineSchedule(session, stack)
        try:
            while session.tick():
                schedule.play_round()
        finally:
            schedule.wind_up()


@contextmanager
def _thread_limits(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    with threadpool_limits(1, "blas"):
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


class _InlineSchedule:
    """A round is a turn for each actor, the updates that those rows earn, and an evaluation if
    one is due. With a range of samples per insert, it keeps to the low end."""

    def __init__(self, session: Session, stack: ExitStack) -> None:
        self._session = session
        plan = session.make_plan(ActorRole.probe(session.config.env))
        config, replay = plan.config, plan.config.replay
        session.check_replay_memory(replay.shards, available_bytes())
        self._links: dict[int, Link] = {}
        for index in range(replay.shards):
            shard = Shard(replay.shard_capacity, replay.exponent, plan.rng("shard", index))
            link = self._links[index] = LocalLink(shard)
            if session.snapshot is not None:
                session.saver.restore_replay(index, link, lambda: False)

        use_gpu = config.learner.device != "cpu"
        donor = session.inheritance.donor
        sizes = (link.stats().result().size for link in self._links.values())
        rows_to_come = sum(replay.shard_capacity - size for size in sizes)
        self._learner = LearnerRole(
            plan, use_gpu, session.snapshot, donor, rows_to_come=rows_to_come, links=self._links
        )
        self._evaluator = EvaluatorRole(plan)
        stack.callback(self._evaluator.leave)
        self._actors = [
            ActorRole(plan, i, links=self._links) for i in range(config.actors.first_count)
        ]
        session.progress.actors = len(self._actors)
        roles = ["learner", "evaluator"] + ["shard"] * replay.shards + ["actor"] * len(self._actors)
        session.progress.workers = [identify().describe(role) for role in roles]
        session.record_learning(self._learner.run(LearningOrder(0, snapshot=True)))
        self._observe_shards()

    def play_round(self) -> None:
        session = self._session
        session.note_first_step()
        for index, actor in enumerate(self._actors):
            self._roll_out(index, actor)
        self._observe_shards()
        paced = session.config.pacing.samples_per_insert is not None
        owed = session.pacer.updates_owed() if paced else UNPACED_ROUND_UPDATES
        self._learn(math.floor(owed) if session.pacer.is_warm else 0)
        while (weights := session.weights_to_evaluate()) and session.ending is None:
            self._evaluate(weights, math.inf)
        session.save_replay_if_due(self._links)

    def _roll_out(self, index: int, actor: ActorRole) -> None:
        session = self._session
        steps = min(-(-ROUND_ENV_STEPS // len(self._actors)), session.env_steps_left)
        if steps > 0:
            noise = session.outlets.commands.noise_scale
            order = RolloutOrder(steps, session.totals.env_steps, noise)
            report = actor.run(order, session.acting_weights)
            session.record_rollout(index, report)
            if report.error:
                raise RunFailedError(f"actor {index} failed:\n{report.error}")

    def _learn(self, updates: int) -> None:
        if updates > 0:
            order = LearningOrder(updates, self._session.take_snapshot_turn())
            self._session.record_learning(self._learner.run(order))

    def _evaluate(self, weights: Weights, timeout_s: float) -> None:
        session, deadline = self._session, time.monotonic() + timeout_s
        is_final = session.ending is not None
        evaluation = self._evaluator.run(weights, TURN_S)
        while evaluation is None:
            goes_on = not session.signals.received if is_final else session.tick()
            if not goes_on or time.monotonic() > deadline:
                return
            evaluation = self._evaluator.run(None, TURN_S)
        session.record_evaluation(weights, evaluation)

    def _observe_shards(self) -> None:
        stats = {index: link.stats().result() for index, link in self._links.items()}
        self._session.record_shards({**stats}, self._session.pacer.env_steps)

    def wind_up(self) -> None:
        session = self._session
        try:
            session.record_learning(self._learner.run(LearningOrder(0, snapshot=True)))
        except DivergedError:
            session.commit()
            raise
        if weights := session.final_weights_to_evaluate():
            try:
                self._evaluate(weights, FINAL_EVALUATION_S)
            except BaseException:
                session.commit()
                raise
        session.commit()
        self._learner.leave()
        for actor in self._actors:
            actor.leave()
        self._observe_shards()
        session.save_replay(self._links)
        session.wait_for_replay()
