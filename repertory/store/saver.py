"""Writes a run's files in the background, so that no disk holds up training."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial

from repertory.config.schema import Config
from repertory.store.checkpoints import Checkpoint, save_checkpoint
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.mirror import Mirror, MirrorError
from repertory.store.policy_file import StoredPolicy, write_policy
from repertory.store.saved_replay import SavedReplay
from replay_server.client.links import Link

logger = logging.getLogger(__name__)


class Lane:
    """Runs jobs in turn on a thread. A job replaces a waiting one of the same name."""

    def __init__(self) -> None:
        self._jobs: dict[str, Callable[[], object]] = {}
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        self._error: Exception | None = None

    @property
    def is_idle(self) -> bool:
        return self._idle.is_set()

    def submit(self, name: str, job: Callable[[], object]) -> None:
        with self._lock:
            self._jobs[name] = job
            if self.is_idle:
                self._idle.clear()
                threading.Thread(target=self._work, daemon=True).start()

    def check(self) -> None:
        """Raises what a job raised, once."""
        error, self._error = self._error, None
        if error:
            raise error

    def wait(self, timeout_s: float) -> bool:
        finished = self._idle.wait(timeout_s)
        self.check()
        return finished

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._idle.set()
                    return
                job = self._jobs.pop(next(iter(self._jobs)))
            try:
                job()
            except Exception as error:
                self._error = self._error or error


class Saver:
    """Checkpoints, replay and the mirror have a lane each, so a long job delays no checkpoint."""

    def __init__(self, directory: RunDirectory, config: Config) -> None:
        settings = config.checkpoint
        self._saved = SavedReplay(directory.checkpoints, config.replay.shards, settings.keep)
        self._directory = directory
        self._keep = settings.keep
        self.mirror = Mirror(settings.mirror, directory) if settings.mirror else None
        self.files, self.replay, self.uploads = Lane(), Lane(), Lane()
        self.checkpointed_at = time.monotonic()
        self._replay_saves = 0

    def save(self, checkpoint: Checkpoint, policy: StoredPolicy) -> None:
        def job() -> None:
            save_checkpoint(self._directory.checkpoints, checkpoint, self._keep)
            write_policy(self._directory.policy, policy)
            self.checkpointed_at = time.monotonic()
            self.upload()

        self.files.submit("checkpoint", job)

    def save_best(self, policy: StoredPolicy) -> None:
        self.files.submit("best", partial(write_policy, self._directory.best, policy))

    def save_video(self, env_steps: int, video: bytes) -> None:
        def job() -> None:
            self._directory.videos.mkdir(exist_ok=True)
            write_atomically(self._directory.videos / f"{env_steps:012}.mp4", video, durable=False)

        self.files.submit("video", job)

    def restore_replay(self, shard: int, link: Link, cancelled: Callable[[], bool]) -> None:
        rows, age_s = self._saved.restore(shard, link, cancelled)
        if rows:
            logger.info(f"Shard {shard} restored {rows:,} rows, saved {age_s:,.0f} s ago")

    def save_replay(self, links: Mapping[int, Link], paced: Callable[[], bool]) -> None:
        """Cancels a save that is still going."""
        self.cancel_replay()
        number = self._replay_saves

        def job() -> None:
            saved = self._saved.save(links, lambda: self._replay_saves != number, paced)
            for shard, cause in saved.left_out.items() if self._replay_saves == number else ():
                logger.warning("Shard %d keeps its part of the last replay save: %s", shard, cause)
            self.upload()

        self.replay.submit("replay", job)

    def cancel_replay(self) -> None:
        self._replay_saves += 1

    def upload(self) -> None:
        def job(mirror: Mirror) -> None:
            try:
                mirror.upload()
            except MirrorError as error:
                logger.warning("The mirror is behind: %s", error)

        if self.mirror:
            self.uploads.submit("upload", partial(job, self.mirror))

    def check(self) -> None:
        self.files.check()
        self.replay.check()
