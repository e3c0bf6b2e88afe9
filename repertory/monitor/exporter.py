"""The run's one Prometheus scrape target."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from prometheus_client import CollectorRegistry, Histogram, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from protos.errors import InputError
from repertory.monitor.progress import Progress

DEFAULT_PORT = 9464
RPC_HISTOGRAM = "rpc_duration_seconds"
RPC_HISTOGRAM_HELP = "Time from a worker's call to a shard until its reply."
_RPC_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)


class Series(NamedTuple):
    """`read` gives a number or None, or with `labels` a mapping from their values to numbers."""

    name: str
    kind: Literal["counter", "gauge"]
    help: str
    read: Callable[[Progress], Any]
    labels: tuple[str, ...] = ()


def _learning(name: str) -> Callable[[Progress], float | None]:
    return lambda p: p.learning.get(name)


def _by_shard(name: str) -> Callable[[Progress], dict[int, float]]:
    return lambda p: {shard: getattr(s, name) for shard, s in list(p.shards.items()) if s}


# fmt: off
SERIES = (
    Series("run_info", "gauge", "1, with the algorithm, device and status as labels.",
           lambda p: {(p.algorithm, p.device or "", p.status): 1}, ("algo", "device", "status")),
    Series("env_steps_total", "counter", "Env steps of training, across resumes.",
           lambda p: p.totals.env_steps),
    Series("updates_total", "counter", "Learner updates, across resumes.",
           lambda p: p.totals.updates),
    Series("episodes_total", "counter", "Training episodes finished.",
           lambda p: p.totals.episodes),
    Series("dropped_episodes_total", "counter", "Episodes dropped for a NaN or infinite value.",
           lambda p: p.dropped_episodes),
    Series("episode_return", "gauge", "Mean return of the last 50 training episodes.",
           lambda p: p.episode_return),
    Series("episode_length_steps", "gauge", "Mean length of the last 50 training episodes.",
           lambda p: p.episode_length),
    Series("eval_return", "gauge", "Mean return of the latest evaluation, without noise.",
           lambda p: p.totals.eval_return),
    Series("loss", "gauge", "Loss of the latest update.",
           lambda p: {n: p.learning.get(f"{n}_loss") for n in ("critic", "policy")}, ("network",)),
    Series("q_value", "gauge", "Mean Q of the latest batch, in the environment's units.",
           _learning("q")),
    Series("temperature", "gauge", "SAC's entropy weight.", _learning("temperature")),
    Series("entropy", "gauge", "Entropy of SAC's policy, in nats.", _learning("entropy")),
    Series("clipped_mass_ratio", "gauge", "Share of categorical target mass outside the support.",
           _learning("clipped_mass")),
    Series("noise_scale", "gauge", "Mean sigma or epsilon of added noise, multiplier included.",
           lambda p: p.noise_scale),
    Series("noise_multiplier", "gauge", "The factor last given to `repertory noise`.",
           lambda p: p.noise_multiplier),
    Series("samples_per_insert", "gauge", "Rows learned from per row collected, over 5 s.",
           lambda p: p.samples_per_insert),
    Series("weights_version", "gauge", "Version of the newest published weights.",
           lambda p: p.totals.weights_version),
    Series("policy_lag_updates", "gauge", "Updates by which the latest rollout's weights trailed.",
           lambda p: p.policy_lag),
    Series("wait_seconds_total", "counter",
           "Time that the learner, or the average actor, waited for pacing, replay or a core.",
           lambda p: dict(p.waited_s), ("role", "cause")),
    Series("bottleneck", "gauge", "1 for the role that the others wait for, else 0.",
           lambda p: {r: p.bottleneck == r for r in ("actors", "learner", "replay", "cpu", "none")},
           ("role",)),
    Series("shard_up", "gauge", "1 if the shard answers, else 0.",
           lambda p: {shard: s is not None for shard, s in list(p.shards.items())}, ("shard",)),
    Series("replay_rows", "gauge", "Rows held.", _by_shard("size"), ("shard",)),
    Series("replay_capacity_rows", "gauge", "Rows that fit.", _by_shard("capacity"), ("shard",)),
    Series("replay_bytes", "gauge", "Memory that the rows take.",
           _by_shard("size_bytes"), ("shard",)),
    Series("replay_age_seconds", "gauge", "Age of the oldest row.", _by_shard("age_s"), ("shard",)),
    Series("stale_priorities_total", "counter", "Priorities that came after their row had gone.",
           _by_shard("stale_priorities"), ("shard",)),
    Series("lost_rows_total", "counter", "Rows that were on their way to a shard when it was lost.",
           lambda p: p.lost_rows),
    Series("actors", "gauge", "Actors at work.", lambda p: p.actors),
    Series("pending_actors", "gauge", "Actors that are starting, or waiting for a node.",
           lambda p: p.pending_actors),
    Series("restarts_total", "counter", "Workers replaced, across resumes.",
           lambda p: dict(p.totals.restarts), ("role",)),
    Series("checkpoint_age_seconds", "gauge", "Time since the last checkpoint, or since the start.",
           lambda p: p.checkpoint_age_s),
    Series("gpu_memory_bytes", "gauge", "GPU memory that the learner has reserved.",
           lambda p: p.gpu.get("memory_bytes")),
    Series("gpu_utilization_ratio", "gauge", "Share of time that the learner's GPU was busy.",
           lambda p: p.gpu.get("utilization")),
)
# fmt: on


class _ProgressCollector(Collector):
    def __init__(self, progress: Progress, run: str) -> None:
        self._progress = progress
        self._run = run

    def collect(self) -> Iterator[Metric]:
        for series in SERIES:
            kind = CounterMetricFamily if series.kind == "counter" else GaugeMetricFamily
            family = kind(f"repertory_{series.name}", series.help, labels=("run", *series.labels))
            values = series.read(self._progress)
            for labels, value in (values if isinstance(values, Mapping) else {(): values}).items():
                if value is not None:
                    texts = map(str, labels if isinstance(labels, tuple) else [labels])
                    family.add_metric([self._run, *texts], float(value))
            yield family


class Exporter:
    """With no `port`, it takes the default one, or a free one if that is taken."""

    def __init__(self, progress: Progress, run: str, host: str, port: int | None) -> None:
        self._run = run.encode(errors="replace").decode()
        registry = CollectorRegistry()
        registry.register(_ProgressCollector(progress, self._run))
        self._latency = Histogram(
            f"repertory_{RPC_HISTOGRAM}",
            RPC_HISTOGRAM_HELP,
            ("run", "method"),
            buckets=_RPC_BUCKETS,
            registry=registry,
        )
        for candidate in (DEFAULT_PORT, 0) if port is None else (port,):
            try:
                self._server, _ = start_http_server(candidate, host, registry)
                break
            except OSError as error:
                cause = f"cannot serve metrics on port {candidate} of {host}: {error.strerror}"
        else:
            raise InputError(cause)
        self.port = self._server.server_port

    def observe_calls(self, latencies: list[tuple[str, float]]) -> None:
        for method, seconds in latencies:
            self._latency.labels(self._run, method).observe(seconds)

    def close(self) -> None:
        with suppress(OSError):  # This wakes the server's loop, which polls only twice a second.
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._server.shutdown()
        self._server.server_close()
