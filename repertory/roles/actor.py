"""The actor's role: a batch of environments, with its policy and its replay writer."""

import math
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Protocol

from repertory.actors.actor import Actor, Writer
from repertory.actors.envs.closing import closed_on_error
from repertory.actors.envs.copies import Purpose
from repertory.actors.envs.environments import Environments, Expected, read_task
from repertory.actors.exploration.explorer import Explorer
from repertory.actors.heartbeat import StepAbandoned
from repertory.actors.policy_state import PolicyState
from repertory.actors.restarts import Restarts
from repertory.adders import actors_adder
from repertory.learner.acting import RolloutPolicy
from repertory.learner.networks.users import import_networks
from repertory.machine import core_wait_s
from repertory.memory import require_room_for_actor
from repertory.opponents import Opponents
from repertory.protos.data import Weights, split_opponents
from repertory.protos.support.errors import InputError
from repertory.replay_server.client.links import Link
from repertory.replay_server.client.writer import ReplayWriter
from repertory.roles.connections import POLL_S, Connections
from repertory.roles.messages import LEAVE_WAIT_S, Conditions, LastRows, RolloutOrder, RolloutReport
from repertory.roles.parts import RolloutPlan

SEND_WAIT_S = 0.1
MAX_RESTARTS_SHARE = 0.2
BUILD_S = 3.0


class QueuedWriter(Writer, Protocol):
    """What an actor needs of its writer, as `ReplayWriter` has it."""

    lost_rows: int

    @property
    def unstored_rows(self) -> int: ...

    def all_sent(self) -> bool: ...

    def all_stored(self) -> bool: ...


class ActorRole:
    """An actor, which collects transitions in turns. `links` are for shards in this process. Others
    come with each order. An outside actor reaches no shard, and brings a `writer`.
    With `most_copies`, it makes do with the environments that it can build quickly."""

    def __init__(
        self,
        plan: RolloutPlan,
        index: int,
        life: int = 0,
        links: dict[int, Link] | None = None,
        writer: QueuedWriter | None = None,
        most_copies: int | None = None,
    ) -> None:
        self._rng = rng = plan.rng("actor", index, life)
        self._exploration = plan.exploration
        self._restarts_end = MAX_RESTARTS_SHARE * (plan.budget_env_steps or math.inf)
        require_room_for_actor(plan)
        import_networks(plan.algo)
        purpose = Purpose(index, first_copy_index=plan.first_copy_index(index))
        expected = Expected(plan.spec, "the first actor")
        self._policy_updates: int | None = None
        self._connections = Connections(plan.access, links)
        self._error: str | None = None
        envs = Environments(
            plan.env,
            most_copies or plan.actors.envs,
            rng,
            purpose,
            expected,
            build_s=BUILD_S if most_copies else math.inf,
        )
        with closed_on_error(envs):
            self._writer: QueuedWriter = writer or ReplayWriter(
                self._connections.links, index % plan.replay.shards, plan.row_origin
            )
            seed = int(rng.integers(2**62))
            self._policy = RolloutPolicy(plan.spec, plan.algo, seed, plan.learner.graphs)
            self._restarts = Restarts(envs, rng)
            self._opponents = Opponents.compiled(plan, rng)
            explorer = Explorer(plan.exploration, plan.spec.actions, envs.size, rng)
            self._actor = Actor(envs, explorer, actors_adder(plan, envs, rng), self._writer)
            # Compiled now, so that a robot's first weights cause no pause in an episode.
            if writer:
                PolicyState(envs.size).act(self._policy, explorer.for_policy(envs.obs), 1.0)

    probe = staticmethod(read_task)

    def run(
        self, order: RolloutOrder, weights: Weights | None, is_recalled: Callable[[], bool] = bool
    ) -> RolloutReport:
        """Every turn ends with a flush, so no transition waits out a pause or grows old. An inline
        turn has no duration, and `is_recalled` cuts it short."""
        if self._error:  # The order was on its way already.
            return RolloutReport(error=self._error)
        self._connections.follow(order.shards)
        self._actor.realized.gamma = order.gamma
        if order.conditions:
            self._follow(order.conditions)
        if weights is not None:
            own, past = split_opponents(weights.arrays)
            self._policy.load(own)
            if self._actor.envs.spec.game:
                self._actor.envs.play_against(self._opponents.for_training(own, past))
            self._actor.policy, self._policy_updates = self._policy, weights.updates
        is_young = (self._policy_updates or 0) < self._exploration.restart_updates
        is_early = order.run_env_steps < self._restarts_end
        self._actor.restarts = self._restarts if is_young and is_early else None
        report = RolloutReport(policy_updates=self._policy_updates)
        started, busy_s = time.monotonic(), _busy_s()
        try:
            with suppress(StepAbandoned):
                deadline = started + order.duration_s
                self._collect(order, report, lambda: time.monotonic() >= deadline or is_recalled())
        except InputError:
            raise
        except Exception:
            report.error = self._error = traceback.format_exc()
        self._actor.flush(drain=report.error is not None)
        if report.error:
            _wait_until(self._writer.all_stored, LEAVE_WAIT_S)
        is_sent = self._writer.all_sent if order.max_env_steps else self._writer.all_stored
        report.waited_s += _wait_until(is_sent, SEND_WAIT_S)
        self._complete(order, report)
        report.elapsed_s = time.monotonic() - started
        report.busy_share = (_busy_s() - busy_s) / max(report.elapsed_s - report.waited_s, 1e-9)
        return report

    def leave(self) -> LastRows:
        """Writes every step that it has made to the replay buffer."""
        with closing(self):
            self._actor.flush(drain=True)
            _wait_until(self._writer.all_stored, LEAVE_WAIT_S)
        return LastRows(self._actor.rows, self._writer.lost_rows + self._writer.unstored_rows)

    def close(self) -> None:
        self._actor.envs.close()

    def _follow(self, conditions: Conditions) -> None:
        envs, settings = self._actor.envs, conditions.exploration
        envs.set_attributes(conditions.attributes)
        if settings is not self._exploration and settings != self._exploration:
            self._exploration = settings
            self._actor.explore_with(Explorer(settings, envs.spec.actions, envs.size, self._rng))

    def _collect(
        self, order: RolloutOrder, report: RolloutReport, is_over: Callable[[], bool]
    ) -> None:
        while report.env_steps < order.max_env_steps and not is_over():
            had_ended_episode = self._actor.envs.finished_episodes > 0
            now, left = (
                order.run_env_steps + report.env_steps,
                order.max_env_steps - report.env_steps,
            )
            steps = self._actor.step(now, self._exploration.multiplier, left)
            if steps is None:
                report.waited_s += _wait_until(self._writer.has_room, SEND_WAIT_S)
            else:
                report.env_steps += steps
                # A `VectorEnv` may reset only in the step after the one that ends an episode.
                report.has_passed_a_reset = had_ended_episode

    def _complete(self, order: RolloutOrder, report: RolloutReport) -> None:
        """Moves into the report what has gathered during the turn."""
        envs, writer = self._actor.envs, self._writer
        if self._actor.explorer.adds_noise:
            scales = self._actor.explorer.scales(order.run_env_steps)
            report.noise_scale = float(scales.mean()) * self._exploration.multiplier
        report.episodes, report.realized = envs.take_episodes(), self._actor.realized.take()
        report.rows, self._actor.rows = self._actor.rows, 0
        report.faults, envs.faults = envs.faults, []
        report.lost_rows, writer.lost_rows = writer.lost_rows, 0
        report.unstored_rows = writer.unstored_rows
        report.unreachable = self._connections.unreachable()
        report.latencies = self._connections.take_latencies()


def _busy_s() -> float:
    return time.process_time() + core_wait_s()


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> float:
    started = time.monotonic()
    while not condition() and time.monotonic() - started < timeout_s:
        time.sleep(POLL_S)
    return time.monotonic() - started
