"""A copy of the run directory elsewhere, for when the driver's disk is lost."""

import logging
from contextlib import suppress
from pathlib import Path

import fsspec

from protos.errors import InputError
from repertory.store.directory import PARTIAL_SUFFIX, RunDirectory
from repertory.store.saved_replay import MANIFEST

logger = logging.getLogger(__name__)


class Mirror:
    def __init__(self, uri: str, directory: RunDirectory) -> None:
        self._uri = uri
        self._directory = directory
        self._sent: dict[str, tuple[int, int]] = {}
        try:
            self._fs, root = fsspec.core.url_to_fs(uri)
        except (ValueError, ImportError, OSError) as error:
            raise InputError(f"checkpoint.mirror {uri}: {error}") from None
        self._root = root.rstrip("/")
        here = directory.path.resolve()
        if "file" in self._fs.protocol and (
            Path(root).resolve().is_relative_to(here) or here.is_relative_to(Path(root).resolve())
        ):
            raise InputError("checkpoint.mirror and the run directory must not contain each other")

    def holds_a_run(self) -> bool:
        try:
            return bool(self._fs.exists(f"{self._root}/{self._directory.config.name}"))
        except Exception as error:  # Each kind of storage raises errors of its own.
            raise InputError(f"cannot reach checkpoint.mirror {self._uri}: {error!r}") from None

    def download(self) -> None:
        if not self.holds_a_run():
            return
        logger.info("Fetching the run from %s", self._uri)
        # The config comes last: with it, the directory counts as holding a run.
        names = sorted(self._remote_names(), key=lambda name: name == self._directory.config.name)
        with self._directory.locked():
            for name in names:
                target = self._directory.path / name
                partial = target.with_name(target.name + PARTIAL_SUFFIX)
                try:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    self._fs.get_file(f"{self._root}/{name}", str(partial))
                except Exception as error:
                    raise InputError(f"cannot fetch {name} from {self._uri}: {error!r}") from None
                partial.replace(target)

    def upload(self) -> None:
        """Sends what has changed, then removes the checkpoints that have been pruned here.

        A failure is only a warning, since the next call makes up for it.
        """
        try:
            names = self._local_names()
            if all([self._send(name) for name in names]):  # noqa: C419
                checkpoints = f"{self._directory.checkpoints.name}/"
                for name in set(self._remote_names()) - set(names):
                    if name.startswith(checkpoints):
                        self._fs.rm_file(f"{self._root}/{name}")
                        self._sent.pop(name, None)
        except Exception as error:
            logger.warning("The mirror %s is behind: %r", self._uri, error)

    def _send(self, name: str) -> bool:
        """Returns False if the file was pruned meanwhile, so that its successor is not there."""
        source, target = self._directory.path / name, f"{self._root}/{name}"
        with suppress(FileNotFoundError):
            stat = source.stat()
            if self._sent.get(name) != (version := (stat.st_mtime_ns, stat.st_size)):
                self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._fs.put_file(str(source), target + PARTIAL_SUFFIX)
                self._fs.mv(target + PARTIAL_SUFFIX, target)
                self._sent[name] = version
            return True
        return False

    def _local_names(self) -> list[str]:
        """Checkpoints before replay, and a replay's manifest after its chunks."""
        directory = self._directory
        files = [directory.config, *sorted(directory.checkpoints.glob("*.safetensors"))]
        files += [directory.policy, directory.best, directory.summary, directory.journal]
        files += directory.path.glob("events.out.tfevents.*")
        files += directory.videos.glob("*.mp4")
        for manifest in directory.checkpoints.glob(f"*/{MANIFEST}"):
            files += [*sorted(manifest.parent.glob("*.safetensors")), manifest]
        return [path.relative_to(directory.path).as_posix() for path in files if path.exists()]

    def _remote_names(self) -> list[str]:
        self._fs.invalidate_cache()
        names = (path.removeprefix(f"{self._root}/") for path in self._fs.find(self._root))
        return [n for n in names if not n.endswith(PARTIAL_SUFFIX) and ".." not in n.split("/")]
