"""The Prometheus sink: the run's one scrape target, and the list of its metrics."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from prometheus_client import CollectorRegistry, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from repertory.diagnosis.findings import CHECKS
from repertory.monitor.status import Status
from repertory.protos.support.errors import InputError

# deploy/prometheus/targets.yml lists these, so that Prometheus finds every run by itself.
PORTS = range(9464, 9496)
# At the end, the wait for one more scrape: if only one has been seen, and at the most.
FIRST_SCRAPE_GAP_S, MAX_LAST_SCRAPE_WAIT_S = 4.0, 20.0
RPC_HISTOGRAM = "rpc_duration_seconds"
RPC_HISTOGRAM_HELP = "Time from a worker's call to a shard until its reply."
_BOTTLENECKS = ("actors", "learner", "replay", "cpu", "none")
_RPC_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)


class Series(NamedTuple):
    """One metric. `read` gives a number or None, or with `labels` a mapping from their values to
    numbers."""

    name: str
    kind: Literal["counter", "gauge"]
    help: str
    read: Callable[[Status], Any]
    labels: tuple[str, ...] = ()


def _learning(name: str) -> Callable[[Status], float | None]:
    return lambda s: s.measures.learning.get(name)


def _by_shard(name: str) -> Callable[[Status], dict[int, float]]:
    return lambda s: {i: getattr(stats, name) for i, stats in s.measures.shards.items() if stats}


def _task_values(status: Status) -> dict[tuple[str, str], float]:
    phases = {"training": status.measures.episode_info, "evaluation": status.totals.eval_info}
    return {(key, phase): value for phase, own in phases.items() for key, value in own.items()}


def _by_task(figure: str) -> Callable[[Status], dict[tuple[str, str], float | None]]:
    def read(status: Status) -> dict[tuple[str, str], float | None]:
        phases = {"training": status.measures.episode_tasks, "evaluation": status.totals.eval_tasks}
        return {(k, phase): v.get(figure) for phase, own in phases.items() for k, v in own.items()}

    return read


# fmt: off
SERIES = (
    Series("run_info", "gauge", "1, with the algorithm, device and status as labels.",
           lambda s: {(s.measures.algorithm, s.measures.device or "", s.status): 1},
           ("algo", "device", "status")),
    Series("start_time_seconds", "gauge", "Unix time at which this invocation began.",
           lambda s: s.started_at),
    Series("end_time_seconds", "gauge",
           "Unix time at which this invocation ended. 0 while it runs, or if it was killed.",
           lambda s: s.ended_at),
    Series("env_steps_total", "counter", "Env steps of training, across resumes.",
           lambda s: s.totals.env_steps),
    Series("rows_total", "counter",
           "Transitions collected for the replay buffer, across resumes.",
           lambda s: s.totals.rows),
    Series("updates_total", "counter", "Learner updates, across resumes.",
           lambda s: s.totals.updates),
    Series("episodes_total", "counter", "Training episodes finished.",
           lambda s: s.totals.episodes),
    Series("dropped_episodes_total", "counter", "Episodes dropped for a NaN or infinite value.",
           lambda s: s.measures.dropped_episodes),
    Series("episode_return", "gauge", "Mean return of the last 50 training episodes.",
           lambda s: s.measures.episode_return),
    Series("episode_length_steps", "gauge", "Mean length of the last 50 training episodes.",
           lambda s: s.measures.episode_length),
    Series("eval_return", "gauge", "Mean return of the latest evaluation, without noise.",
           lambda s: s.totals.eval_return),
    Series("success_rate", "gauge",
           "Share of successes in the last 50 training episodes, or the latest evaluation.",
           lambda s: {"training": s.measures.episode_success_rate,
                      "evaluation": s.totals.success_rate}, ("phase",)),
    Series("task_value", "gauge",
           "Mean of each of `env.info_keys` and `env.info_sums` in the last 50 training episodes, "
           "or the latest evaluation.",
           _task_values, ("key", "phase")),
    Series("task_return", "gauge",
           "With `env.task_key`: each task's mean return in its last 20 training episodes, or the "
           "latest evaluation. Tasks beyond the first 64 share the label `(others)`.",
           _by_task("return"), ("task", "phase")),
    Series("task_success_rate", "gauge", "Likewise, each task's share of successes.",
           _by_task("success_rate"), ("task", "phase")),
    Series("last_change_time_seconds", "gauge", "Unix time at which a setting last changed.",
           lambda s: s.changed_at, ("setting",)),
    Series("finding", "gauge", "1 while this finding of `repertory diagnose` holds, else 0.",
           lambda s: {check.__name__: 0 for check in CHECKS} | {f.name: 1 for f in s.findings},
           ("name",)),
    Series("learning_rate", "gauge", "`algo.lr` as far as it has fallen.", _learning("lr")),
    Series("discount", "gauge", "The discount factor that the learner has reached.",
           _learning("gamma")),
    Series("gradient_norm", "gauge", "Norm of the latest gradient, before any clipping.",
           lambda s: {n: s.measures.learning.get(f"{n}_grad_norm") for n in ("critic", "policy")},
           ("network",)),
    Series("realized_q_value", "gauge",
           "Mean discounted return that really followed the steps of recent training episodes.",
           _learning("realized_q")),
    Series("loss", "gauge", "Loss of the latest update.",
           lambda s: {n: s.measures.learning.get(f"{n}_loss") for n in ("critic", "policy")},
           ("network",)),
    Series("q_value", "gauge", "Mean Q of the latest batch, in the environment's units.",
           _learning("q")),
    Series("temperature", "gauge", "SAC's entropy weight.", _learning("temperature")),
    Series("entropy", "gauge", "Entropy of SAC's policy, in nats.", _learning("entropy")),
    Series("clipped_mass_ratio", "gauge", "Share of categorical target mass outside the support.",
           _learning("clipped_mass")),
    Series("noise_scale", "gauge", "Mean sigma or epsilon of added noise, multiplier included.",
           lambda s: s.measures.noise_scale),
    Series("noise_multiplier", "gauge", "`exploration.multiplier`, which `repertory noise` sets.",
           lambda s: s.noise_multiplier),
    Series("samples_per_insert", "gauge",
           "Transitions sampled per transition collected, over 5 s.",
           lambda s: s.measures.samples_per_insert),
    Series("weights_version", "gauge", "Version of the newest published weights.",
           lambda s: s.totals.weights_version),
    Series("policy_lag_updates", "gauge", "Updates by which the latest rollout's weights trailed.",
           lambda s: s.measures.policy_lag_updates),
    Series("wait_seconds_total", "counter",
           "Time that the learner, or the average actor, waited for pacing, the shards or a core.",
           lambda s: s.measures.waited_s, ("role", "cause")),
    Series("bottleneck", "gauge", "1 for the role that the others wait for, else 0.",
           lambda s: {r: s.measures.bottleneck == r for r in _BOTTLENECKS}, ("role",)),
    Series("shard_up", "gauge", "1 if the shard answers, else 0.",
           lambda s: {i: stats is not None for i, stats in s.measures.shards.items()},
           ("shard",)),
    Series("replay_rows", "gauge", "Transitions in this shard of the replay buffer.",
           _by_shard("size"), ("shard",)),
    Series("replay_capacity_rows", "gauge", "Transitions that this shard can hold.",
           _by_shard("capacity"), ("shard",)),
    Series("replay_bytes", "gauge", "Memory that this shard's transitions take.",
           _by_shard("size_bytes"), ("shard",)),
    Series("replay_age_seconds", "gauge", "Age of this shard's oldest transition.",
           _by_shard("age_s"), ("shard",)),
    Series("stale_priorities_total", "counter",
           "Priority updates that came after their transition was overwritten.",
           _by_shard("stale_priorities"), ("shard",)),
    Series("lost_rows_total", "counter",
           "Transitions lost on their way to a shard. Those that a dead shard held do not count.",
           lambda s: s.measures.lost_rows),
    Series("actors", "gauge", "Actors at work.", lambda s: s.fleet.actors),
    Series("pending_actors", "gauge", "Actors that are starting, or waiting for a node.",
           lambda s: s.fleet.pending_actors),
    Series("outside_actors", "gauge", "Actors and evaluators outside Ray that are present.",
           lambda s: {role: sum(each.role == role for each in s.fleet.outside)
                      for role in ("actor", "evaluator")}, ("role",)),
    Series("outside_lag_updates", "gauge",
           "Updates by which the oldest weights of any outside actor or evaluator trail.",
           lambda s: max((each.lag_updates or 0 for each in s.fleet.outside), default=0)),
    Series("outside_lag_seconds", "gauge",
           "Age of the oldest transition that an outside actor has yet to deliver.",
           lambda s: max((each.lag_s for each in s.fleet.outside), default=0)),
    Series("outside_refusals_total", "counter",
           "Calls from outside actors and evaluators that had the token and were refused.",
           lambda s: s.fleet.refusals),
    Series("restarts_total", "counter", "Workers replaced, across resumes.",
           lambda s: s.totals.restarts, ("role",)),
    Series("checkpoint_age_seconds", "gauge", "Time since the last checkpoint, or since the start.",
           lambda s: s.saves.checkpoint_age_s),
    Series("replay_save_age_seconds", "gauge",
           "Time since the last save of the whole replay buffer, or since the start.",
           lambda s: s.saves.replay_age_s),
    Series("mirror_age_seconds", "gauge", "Time since the last whole upload, or since the start.",
           lambda s: s.saves.mirror_age_s),
    Series("mirror_failures_total", "counter", "Uploads to the mirror that failed.",
           lambda s: s.saves.mirror_failures),
    Series("waiting", "gauge", "1 while `status` names something that the run waits for, else 0.",
           lambda s: s.waiting_for is not None),
    Series("gpu_memory_bytes", "gauge", "GPU memory that the learner has reserved.",
           lambda s: s.measures.gpu.get("memory_bytes")),
    Series("gpu_utilization_ratio", "gauge", "Share of time that the learner's GPU was busy.",
           lambda s: s.measures.gpu.get("utilization")),
)
# fmt: on


def _label(value: object) -> str:
    return str(value).encode(errors="replace").decode()


class _StatusCollector(Collector):
    def __init__(self, run: str) -> None:
        self.status = Status()
        self._run = run

    def collect(self) -> Iterator[Metric]:
        status = self.status
        for series in SERIES:
            kind = CounterMetricFamily if series.kind == "counter" else GaugeMetricFamily
            family = kind(f"repertory_{series.name}", series.help, labels=("run", *series.labels))
            values = series.read(status)
            for labels, value in (values if isinstance(values, Mapping) else {(): values}).items():
                if value is not None:
                    texts = map(_label, labels if isinstance(labels, tuple) else [labels])
                    family.add_metric([self._run, *texts], float(value))
            yield family


class PrometheusSink:
    """Serves the latest status. With no `port` it takes the first free one of `PORTS`, or any."""

    def __init__(self, run: str, host: str, port: int | None) -> None:
        self._run = _label(run)
        registry = CollectorRegistry()
        self._collector = _StatusCollector(self._run)
        registry.register(self._collector)
        self._latency = Histogram(
            f"repertory_{RPC_HISTOGRAM}",
            RPC_HISTOGRAM_HELP,
            ("run", "method"),
            buckets=_RPC_BUCKETS,
            registry=registry,
        )
        for candidate in (*PORTS, 0) if port is None else (port,):
            try:
                self._server, _ = start_http_server(candidate, host, registry)
                break
            except OSError as error:
                cause = f"cannot serve metrics on port {candidate} of {host}: {error.strerror}"
        else:
            raise InputError(cause)
        self.port = self._server.server_port
        self._started_at = time.time()
        self._scraped_at: deque[float] = deque(maxlen=2)
        self._has_told_end = threading.Event()
        self._serve: Any = self._server.get_app()
        self._server.set_app(self._noting_scrapes)
        self.show(Status())

    def _noting_scrapes(self, request: dict[str, Any], respond: Any) -> Any:
        has_ended = bool(self._collector.status.ended_at)
        body = self._serve(request, respond)
        if "HTTP_X_PROMETHEUS_SCRAPE_TIMEOUT_SECONDS" in request:
            self._scraped_at.append(time.monotonic())
            if has_ended:
                self._has_told_end.set()
        return body

    def show(self, status: Status) -> None:
        before, now = self._collector.status, time.time()
        changed = dict(
            status.measures.change_counts.items() - before.measures.change_counts.items()
        )
        self._collector.status = replace(
            status,
            started_at=self._started_at,
            ended_at=before.ended_at or (now if status.has_ended else 0),
            changed_at={**before.changed_at, **dict.fromkeys(changed, now)},
        )
        for method, seconds in status.latencies:
            self._latency.labels(self._run, method).observe(seconds)

    def close(self) -> None:
        """Waits for Prometheus's next scrape, without which an end would look like a death."""
        last = self._collector.status
        self._collector.status = replace(last, ended_at=last.ended_at or time.time())
        if times := list(self._scraped_at):
            gap_s = times[-1] - times[0] or FIRST_SCRAPE_GAP_S
            due_in_s = times[-1] + gap_s + 1 - time.monotonic()
            if self._has_told_end.wait(due_in_s if due_in_s <= MAX_LAST_SCRAPE_WAIT_S else 0):
                time.sleep(0.05)  # The reply is still being written.
        with suppress(OSError):  # This wakes the server's loop, which polls only twice a second.
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._server.shutdown()
        self._server.server_close()
