"""An actor, with its policy and its replay writer."""

import time
import traceback
from collections.abc import Callable

from actors.actor import Actor
from actors.environments import Environments, read_spec
from actors.exploration import Explorer
from actors.n_step import TransitionBuilder
from learner.acting import RolloutPolicy
from protos.data import Weights
from protos.errors import InputError
from repertory.runtime.messages import RolloutOrder, RolloutReport
from repertory.runtime.plan import Plan, require_same_spaces
from repertory.runtime.roles.connections import LEAVE_WAIT_S, POLL_S, Connections
from replay_server.client.links import Link
from replay_server.client.writer import ReplayWriter

SEND_WAIT_S = 0.1


class ActorRole:
    def __init__(
        self, plan: Plan, index: int, life: int = 0, links: dict[int, Link] | None = None
    ) -> None:
        config, rng = plan.config, plan.rng("actor", index, life)
        envs = Environments(config.env, config.actors.envs, rng, worker_index=index)
        require_same_spaces(envs.spec, plan.spec, "the first actor")
        self._connections = Connections(plan.access, links)
        self._writer = ReplayWriter(
            self._connections.links, first_shard=index % config.replay.shards
        )
        self._policy = RolloutPolicy(plan.spec, config.algorithm, seed=int(rng.integers(2**62)))
        self._policy_updates: int | None = None
        explorer = Explorer(config.exploration, plan.spec.actions, envs.size, rng)
        builder = TransitionBuilder(config.algorithm, envs.size)
        self._actor = Actor(envs, explorer, builder, self._writer)
        self._adds_noise = config.exploration.kind != "none"

    probe = staticmethod(read_spec)

    def run(self, order: RolloutOrder, weights: Weights | None) -> RolloutReport:
        """Every turn ends with a flush, so no row waits out a pause or grows old."""
        self._connections.follow(order.shards)
        if weights is not None:
            self._policy.load(weights.arrays)
            self._actor.policy, self._policy_updates = self._policy, weights.updates
        report = RolloutReport(policy_updates=self._policy_updates)
        started = time.monotonic()
        deadline = started + order.duration_s
        try:
            while report.env_steps < order.max_env_steps and time.monotonic() < deadline:
                now = order.run_env_steps + report.env_steps
                if (steps := self._actor.step(now, order.noise_multiplier)) is None:
                    report.waited_s += _wait_until(self._writer.has_room, SEND_WAIT_S)
                else:
                    report.env_steps += steps
        except InputError:
            raise
        except Exception:
            report.error = traceback.format_exc()
        self._actor.flush(drain=report.error is not None)
        if report.error:
            _wait_until(self._writer.all_stored, LEAVE_WAIT_S)
        report.waited_s += _wait_until(self._writer.all_sent, SEND_WAIT_S)
        if self._adds_noise:
            scales = self._actor.explorer.scales(order.run_env_steps)
            report.noise_scale = float(scales.mean()) * order.noise_multiplier
        envs = self._actor.envs
        report.episodes, envs.episodes = envs.episodes, []
        report.faults, envs.faults = envs.faults, []
        report.lost_rows, self._writer.lost_rows = self._writer.lost_rows, 0
        report.latencies = self._connections.take_latencies()
        report.elapsed_s = time.monotonic() - started
        return report

    def leave(self) -> None:
        """Gives replay every step that it has made."""
        self._actor.flush(drain=True)
        _wait_until(self._writer.all_stored, LEAVE_WAIT_S)
        self._actor.envs.close()


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> float:
    started = time.monotonic()
    while not condition() and time.monotonic() - started < timeout_s:
        time.sleep(POLL_S)
    return time.monotonic() - started
