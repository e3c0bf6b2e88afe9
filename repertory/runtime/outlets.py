"""Everything through which a run is watched and steered: files, servers and the display."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing

from actors.environments import Episode
from protos.errors import InputError
from protos.transport import join_address
from repertory.config.layers import to_yaml
from repertory.config.schema import Config
from repertory.control.access import given_token, required_token, server_access
from repertory.control.server import Commands, ControlServer
from repertory.monitor.display import Display
from repertory.monitor.exporter import Exporter
from repertory.monitor.progress import Progress
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.journal import Journal

logger = logging.getLogger(__name__)

LOOPBACK, EVERY_INTERFACE = "127.0.0.1", "0.0.0.0"
REFRESH_EVERY_S = 0.5
RECORD_EVERY_S = 2.0
# Episodes are also recorded when the run has grown by this share, so that short runs get curves.
EPISODE_RECORD_GROWTH = 0.005


class Outlets:
    """Until `begin`, nothing is written that would make the directory hold a run."""

    def __init__(
        self,
        config: Config,
        directory: RunDirectory,
        progress: Progress,
        display: Display | None,
        on_cluster: bool,
        stack: ExitStack,
    ) -> None:
        self.directory = directory
        self.commands = Commands()
        self._progress = progress
        self._display = display
        self._stack = stack
        self._journal: Journal | None = None
        self._refreshed_at = self._recorded_at = 0.0
        self._new_episodes = self._new_lengths = self._episodes_recorded_at = 0
        self._new_returns = 0.0

        token = required_token("replay.addresses") if config.replay.addresses else given_token()
        self.access = server_access(token, config.cluster.tls_certificate, config.cluster.tls_key)
        host = EVERY_INTERFACE if on_cluster else LOOPBACK
        self._metrics_host = config.metrics.host or host
        exporter = Exporter(progress, directory.path.name, self._metrics_host, config.metrics.port)
        self.exporter = stack.enter_context(closing(exporter))

        def check_scale(actors: int | str) -> None:
            if config.run.inline:
                raise InputError("an inline run cannot be scaled")
            if actors == "auto" and config.actors.count != "auto":
                raise InputError("this run was not started with --actors auto")

        control = ControlServer(self.commands, progress.summary, self.access, host, 0, check_scale)
        self._control = stack.enter_context(closing(control))

        directory.write_credentials(self.access.token, self.access.certificate)
        self.advertise(LOOPBACK)

    def advertise(self, host: str) -> None:
        """`host` is this machine's address as others see it."""
        metrics_host = host if self._metrics_host == EVERY_INTERFACE else self._metrics_host
        self._progress.metrics_url = (
            f"http://{join_address(metrics_host, self.exporter.port)}/metrics"
        )
        self._progress.control_address = join_address(host, self._control.port)
        self._write_summary()

    def begin(self, config: Config) -> None:
        progress = self._progress
        write_atomically(self.directory.config, to_yaml(config).encode())
        self._journal = self._stack.enter_context(closing(Journal(self.directory)))
        progress.status = "running"
        logger.info(
            "Training %s on %s, learning on %s", progress.algorithm, config.env.id, progress.device
        )
        logger.info("Run directory: %s", self.directory.path)
        logger.info("Metrics: %s", progress.metrics_url)

    def note_episodes(self, episodes: Sequence[Episode]) -> None:
        self._progress.returns.extend(episode.total_reward for episode in episodes)
        self._progress.lengths.extend(episode.length for episode in episodes)
        self._new_episodes += len(episodes)
        self._new_returns += sum(episode.total_reward for episode in episodes)
        self._new_lengths += sum(episode.length for episode in episodes)
        env_steps = self._progress.totals.env_steps
        if env_steps - self._episodes_recorded_at >= EPISODE_RECORD_GROWTH * env_steps:
            self._record_episodes()

    def _record_episodes(self) -> None:
        if count := self._new_episodes:
            returns, lengths = self._new_returns, self._new_lengths
            self.write_record(
                {"episode_return": returns / count, "episode_length": lengths / count}
            )
            self._new_episodes, self._new_returns, self._new_lengths = 0, 0.0, 0
            self._episodes_recorded_at = self._progress.totals.env_steps

    def write_record(self, values: dict[str, float]) -> None:
        totals = self._progress.totals
        if self._journal:
            counters = {"updates": totals.updates, "wall_s": round(totals.wall_s, 3)}
            self._journal.write(totals.env_steps, counters | values)

    def tick(self) -> None:
        now = time.monotonic()
        if now - self._refreshed_at < REFRESH_EVERY_S:
            return
        self._refreshed_at = now
        self._progress.noise_multiplier = self.commands.noise_scale
        self._progress.measure_rates()
        self._write_summary()
        if now - self._recorded_at >= RECORD_EVERY_S:
            self._recorded_at = now
            self._record_progress()
        if self._display:
            self._display.refresh()

    def conclude(self, status: str, reason: str) -> None:
        self._progress.status, self._progress.reason = status, reason
        self._write_summary()
        self._record_progress()

    def _write_summary(self) -> None:
        text = json.dumps(self._progress.summary(), indent=2) + "\n"
        write_atomically(self.directory.summary, text.encode(), durable=False)

    def _record_progress(self) -> None:
        progress = self._progress
        values = progress.learning | {
            "episodes": progress.totals.episodes,
            "env_steps_per_s": round(progress.env_steps_per_s, 1),
            "updates_per_s": round(progress.updates_per_s, 1),
            "replay_size": progress.replay_size,
            "actors": progress.actors,
        }
        self._record_episodes()
        self.write_record(values)
