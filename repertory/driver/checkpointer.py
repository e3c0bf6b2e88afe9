"""The checkpointer: it writes a run's files in the background, so that no disk delays training."""

import errno
import logging
import math
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial

from repertory.backends.clock import Clock, Jobs
from repertory.config.plan import Plan, Setup
from repertory.logged import Logged, keep_logged, load_logged
from repertory.monitor.status import SaveStatus
from repertory.protos.support.errors import RunFailedError, warn_once
from repertory.replay_server.client.links import Link
from repertory.store.changes import Change, record_changes
from repertory.store.checkpoints import Checkpoint, Totals, last_number, save_checkpoint
from repertory.store.directory import RunDirectory, write_atomically
from repertory.store.episode_log import Block, EpisodeLog
from repertory.store.mirror import Mirror, MirrorError
from repertory.store.policy_file import StoredPolicy, write_policy
from repertory.store.policy_series import PolicySeries
from repertory.store.recovery import clear_the_way
from repertory.store.saved_replay import SavedReplay

logger = logging.getLogger(__name__)

CHECKPOINT_WAIT_S = 120.0
REPLAY_WAIT_S = 3600.0
# At the end, an upload is awaited for as long as it moves, and this long once it has stalled.
MIRROR_STALL_S, HURRIED_MIRROR_STALL_S = 30.0, 5.0
_ANNOUNCE_AFTER_S = 3.0
MAX_UNSAVED_CHANGES = 64
_POLL_S = 0.004


class Checkpointer:
    """Saves checkpoints, the replay buffer and the mirror. They have a job queue each, so that none
    delays another."""

    def __init__(
        self, setup: Setup, directory: RunDirectory, mirror: Mirror | None, clock: Clock
    ) -> None:
        self._settings = setup.checkpoint
        self._replay_settings = setup.replay
        self._directory = directory
        self._mirror = mirror
        self._clock = clock
        self._replay = SavedReplay(directory.checkpoints, setup.replay.shards, self._settings.keep)
        self._series = PolicySeries(directory.checkpoints)
        self._episodes = EpisodeLog(directory.episodes)
        self._has_new_episodes = False
        self._changes = self._saved_changes = 0
        self._files, self._replay_saves, self._uploads = clock.jobs(), clock.jobs(), clock.jobs()
        now = clock.now()
        self._checkpoint_asked_at = self._checkpointed_at = now
        self._replay_asked_at = self._replay_saved_at = self._mirrored_at = now
        self._mirror_failures = 0
        self._number, self._config_text = last_number(directory.checkpoints), b""
        self._has_begun = self._is_last_save = self._is_cancelled = False
        self.run_id = directory.contents().identity() or ""

    @property
    def is_due(self) -> bool:
        return self._clock.now() - self._checkpoint_asked_at >= self._settings.every_s

    @property
    def has_replay(self) -> bool:
        return self._replay.exists()

    @property
    def takes_changes(self) -> bool:
        return self._changes - self._saved_changes < MAX_UNSAVED_CHANGES

    def status(self) -> SaveStatus:
        now = self._clock.now()
        return SaveStatus(
            checkpoint_age_s=now - self._checkpointed_at,
            replay_age_s=now - self._replay_saved_at if self._saves_replay else None,
            mirror_age_s=now - self._mirrored_at if self._mirror else None,
            mirror_failures=self._mirror_failures if self._mirror else None,
            unsaved_rows=self._replay.unsaved_rows,
        )

    def check(self) -> None:
        """Raises what has gone wrong in the background."""
        for jobs in self._files, self._replay_saves, self._uploads:
            jobs.check()

    def load_logged(self, plan: Plan) -> Logged:
        return load_logged(plan, self._directory.demos)

    def begin(self, plan: Plan, logged: Logged, totals: Totals) -> None:
        """Writes the config, with which the directory holds a run."""
        clear_the_way(self._directory)
        keep_logged(plan, logged, self._directory.demos)
        if plan.changes:
            record_changes(self._directory, plan.changes, totals)
        self._config_text = plan.text.encode()
        write_atomically(self._directory.config, self._config_text)
        self._has_begun = True

    def save_change(
        self, plan: Plan, changes: Mapping[str, Change], totals: Totals, then: Callable[[], None]
    ) -> None:
        """Of the live run. Each has a job of its own, between the best policies of its two
        tasks."""

        def job() -> None:
            if changes:
                record_changes(self._directory, changes, totals)
            write_atomically(self._directory.config, text := plan.text.encode())
            self._config_text = text
            self._saved_changes += 1
            then()
            self._upload()

        self._settings, self._changes = plan.checkpoint, self._changes + 1
        self._files.submit(f"change {self._changes}", job)

    def write_episodes_if_idle(self) -> None:
        """They never hold a checkpoint up. It writes those that are left."""
        if self._has_new_episodes and self._has_begun and self._files.is_idle:
            self._has_new_episodes = False
            self._files.submit("episodes", self._episodes.write)

    def add_episodes(self, block: Block) -> None:
        self._episodes.add(block)
        self._has_new_episodes = True

    def save(self, checkpoint: Checkpoint, policy: StoredPolicy) -> None:
        def job() -> None:
            folder, keep = self._directory.checkpoints, self._settings.keep
            self._episodes.write(durable=True)
            self._number = save_checkpoint(folder, checkpoint, keep, after=self._number)
            write_policy(self._directory.policy, policy)
            self._checkpointed_at = self._clock.now()
            self._upload()

        self._checkpoint_asked_at = self._clock.now()
        self._files.submit("checkpoint", job)

    def save_best(self, policy: StoredPolicy) -> None:
        self._files.submit(
            f"best {self._changes}", partial(write_policy, self._directory.best, policy)
        )

    def add_to_series(self, env_steps: int, policy: StoredPolicy) -> None:
        def job() -> None:
            try:
                self._series.add(env_steps, policy, self._settings.policies)
            except OSError as error:  # No resume needs it.
                warn_once(f"An earlier policy was not kept for `eval --at`: {error.strerror}")

        self._files.submit("series", job)

    def save_video(self, env_steps: int, video: bytes) -> None:
        def job() -> None:
            self._directory.videos.mkdir(exist_ok=True)
            write_atomically(self._directory.videos / f"{env_steps:012}.mp4", video, durable=False)

        self._files.submit("video", job)

    def make_replay_due(self) -> None:
        self._replay_asked_at = -math.inf

    def save_replay_if_due(self, links: Mapping[int, Link]) -> None:
        age_s = self._clock.now() - self._replay_asked_at
        if age_s >= self._settings.replay_every_s and self._replay_saves.is_idle:
            self._submit_replay(links)

    def save_replay(self, links: Mapping[int, Link]) -> None:
        """The last save. It, and any that is under way, go at full speed."""
        self._is_last_save = True
        self._submit_replay(links)

    def restore_shard(self, shard: int, link: Link, cancelled: Callable[[], bool]) -> int:
        """Fills an empty shard from the last save, on the caller's thread. Returns its size."""
        rows, age_s = self._replay.restore(shard, link, cancelled)
        if not cancelled():
            age = f", saved {timedelta(seconds=round(age_s))} ago" if rows else ""
            logger.info(f"Shard {shard} restored {rows:,} transitions{age}")
        return rows

    def wait_for_files(self) -> None:
        deadline = self._clock.now() + CHECKPOINT_WAIT_S
        if not self._wait(self._files, "the checkpoint", lambda: self._clock.now() < deadline):
            raise RunFailedError(
                f"the disk took more than {CHECKPOINT_WAIT_S:g} s for a checkpoint"
            )

    def wait_for_replay(self, goes_on: Callable[[], bool]) -> None:
        deadline = self._clock.now() + REPLAY_WAIT_S
        what = "the replay buffer to be saved. Ctrl-C or `stop` skips it"
        if not self._wait(
            self._replay_saves, what, lambda: goes_on() and self._clock.now() < deadline
        ):
            self._is_cancelled = True
            logger.warning("The replay buffer was not saved, and the last save stays")

    def wait_for_mirror(self, goes_on: Callable[[], bool], is_hurried: bool) -> None:
        if not (mirror := self._mirror) or not self._has_begun:
            return
        stall_s = HURRIED_MIRROR_STALL_S if is_hurried else MIRROR_STALL_S
        seen, moved_at = mirror.activity, self._clock.now()

        def is_moving() -> bool:
            nonlocal seen, moved_at
            if seen != mirror.activity:
                seen, moved_at = mirror.activity, self._clock.now()
            return goes_on() and self._clock.now() - moved_at < stall_s

        self._upload()
        if not self._wait(self._uploads, "the mirror. Ctrl-C skips it", is_moving):
            logger.warning("The mirror is behind: its last upload was left unfinished")

    @property
    def _saves_replay(self) -> bool:
        return self._replay_settings.save is not False and not self._replay_settings.addresses

    def _submit_replay(self, links: Mapping[int, Link]) -> None:
        self._replay_asked_at = self._clock.now()
        if self._saves_replay and self._has_begun:
            self._replay_saves.submit("replay", partial(self._save_replay, dict(links)))

    def _save_replay(self, links: Mapping[int, Link]) -> None:
        began_at = self._clock.now()
        try:
            saved = self._replay.save(
                links, lambda: self._is_cancelled, paced=lambda: not self._is_last_save
            )
        except OSError as error:
            if self._replay_settings.save:
                raise
            # Nobody asked for the buffer to be saved, so a disk too small for it ends no run.
            logger.warning(
                "The replay buffer was not saved, and the last save stays: %s", error.strerror
            )
            return
        for shard, cause in saved.left_out.items() if not self._is_cancelled else ():
            logger.warning(
                "Shard %d keeps its part of the replay buffer's last save: %s", shard, cause
            )
        if unsaved := self._replay.unsaved_rows:
            cause = (
                "No space left on device for the whole replay buffer, so only its newest part is "
                "saved"
            )
            if self._replay_settings.save:
                raise OSError(errno.ENOSPC, cause, str(self._directory.checkpoints))
            logger.warning(f"{cause}. {unsaved:,} transitions are left out")
        if not saved.left_out:
            self._replay_saved_at = began_at
        self._upload()

    def _upload(self) -> None:
        def job(mirror: Mirror) -> None:
            began_at = self._clock.now()
            try:
                mirror.upload(self._config_text, self._settings.keep)
            except MirrorError as error:
                self._mirror_failures += 1
                logger.warning("The mirror is behind: %s", error)
            else:
                self._mirrored_at = began_at

        if self._mirror:
            self._uploads.submit("upload", partial(job, self._mirror))

    def _wait(self, jobs: Jobs, what: str, goes_on: Callable[[], bool]) -> bool:
        """Returns whether the jobs have ended."""
        announce_at: float | None = self._clock.now() + _ANNOUNCE_AFTER_S
        while not jobs.is_idle and goes_on():
            if announce_at and self._clock.now() > announce_at:
                announce_at = None
                logger.info("Waiting for %s", what)
            self._clock.sleep(_POLL_S)
        is_over = jobs.is_idle
        jobs.check()
        return is_over
