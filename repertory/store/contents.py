"""The names of a run's files, and what a copy of a run holds: which run it is, and how far along.

A copy is a run directory or a mirror. Only the first bytes of files are read here.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from repertory.store import migrate

IDENTITY, SYNCED = "repertory-run.json", "repertory-synced.json"
CONFIG, SUMMARY = "config.yaml", "summary.json"
JOURNAL, CHANGES, EPISODES = "metrics.jsonl", "changes.jsonl", "episodes.jsonl"
POLICY, BEST, DEMOS = "policy.safetensors", "best.safetensors", "demos.safetensors"
REPLAY_MANIFEST = "checkpoints/replay/manifest.json"
REPLAY_MANIFEST_COPY = "checkpoints/replay/manifest-copy.json"
PARTIAL_SUFFIX = ".partial"
FOLDERS = ("checkpoints", "videos")

# Patterns for paths inside a copy.
EVENTS = r"events\.out\.tfevents\.[^/]+"
LOG = rf"(metrics|changes|episodes)\.jsonl|{EVENTS}"
VIDEO = r"videos/\d{12}\.mp4"
CHECKPOINT = r"checkpoints/\d{8,}\.safetensors"
EARLIER_POLICY = r"checkpoints/policies/\d{12,}\.safetensors"
# These names are random, so one name never stands for two contents.
CHUNK = r"checkpoints/replay/(rows|priorities)-[0-9a-f]{16}\.safetensors"
REPLAY = rf"checkpoints/replay/manifest(-copy)?\.json|{CHUNK}|{migrate.REPLAY_FILE}"
MIRRORED = (
    rf"repertory-run\.json|config\.yaml|summary\.json|(policy|demos|best|best-\d{{12}})\.safetensors|"
    f"{LOG}|{VIDEO}|{CHECKPOINT}|{EARLIER_POLICY}|{REPLAY}"
)
OURS = rf"({MIRRORED}|repertory-synced\.json|token|certificate\.pem|lock)(\.partial)?"
_INNER_FOLDERS = f"videos|checkpoints(/policies|/replay)?|{migrate.REPLAY_FOLDER}"

_MAX_HEADER_BYTES = 2**24
_SUMMARY_KEYS = {"format", "status", "env_steps", "weights_version", "control_address"}
# What parsing a damaged file can raise.
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return sorted(filter(re.compile(pattern).fullmatch, names))


@dataclass(frozen=True)
class Contents:
    """A run directory or a mirror, as the names of its files and a way to read them."""

    names: Collection[str]
    open: Callable[[str], BinaryIO]

    @classmethod
    def of(cls, folder: Path) -> Self:
        names, prefixes = [], [""]
        for prefix in prefixes:
            with suppress(FileNotFoundError, NotADirectoryError):
                found = [prefix + name for name in os.listdir(folder / prefix)]  # noqa: PTH208
                names += matching(OURS, found)
                prefixes += [f"{name}/" for name in matching(_INNER_FOLDERS, found)]
        return cls(sorted(names), lambda name: (folder / name).open("rb"))

    def matching(self, pattern: str) -> list[str]:
        return matching(pattern, self.names)

    def is_ours(self) -> bool:
        """Whether a run wrote here. Without its identity file, the other files must tell."""
        return (
            "id" in self.read_json(IDENTITY)
            or self.read_json(SUMMARY).keys() >= _SUMMARY_KEYS
            or bool(self.checkpoints())
        )

    def checkpoints(self) -> list[str]:
        """Oldest first, without users' files whose names are numbers too."""
        return [name for name in self.matching(CHECKPOINT) if self._header(name)]

    def has_results(self) -> bool:
        """Whether training has left anything here that would be a loss."""
        return bool(self.matching(rf"{CHECKPOINT}|policy\.safetensors"))

    def identity(self) -> str | None:
        """The id of the run."""
        if run_id := self.read_json(IDENTITY).get("id") or self.read_json(SYNCED).get("run_id"):
            return str(run_id)
        if JOURNAL not in self.names:
            return None
        with self.open(JOURNAL) as file:
            return migrate.run_id(file.read(4096), self.matching(EVENTS))

    def progress(self) -> tuple[int, ...]:
        """Orders the copies of one run. It is empty without a checkpoint.

        It holds counters, because the clocks of two nodes need not agree.
        """
        for name in reversed(self.matching(CHECKPOINT)):
            if header := self._header(name):
                with suppress(*MALFORMED):
                    counts = header["totals"]["env_steps"], header["totals"]["updates"]
                    saves = self.read_json(REPLAY_MANIFEST).get("number", 0)
                    return tuple(map(int, (*counts, Path(name).stem, saves)))
        return ()

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty unless the file holds a JSON object."""
        if name not in self.names:
            return {}
        try:
            with self.open(name) as file:
                return {**json.loads(file.read(_MAX_HEADER_BYTES))}
        except (*MALFORMED, IsADirectoryError):
            return {}

    def _header(self, checkpoint: str) -> dict[str, Any] | None:
        """None unless a run wrote the file under this name."""
        # A live run prunes its checkpoints.
        with suppress(*MALFORMED, FileNotFoundError, IsADirectoryError), self.open(checkpoint) as f:
            length = min(int.from_bytes(f.read(8), "little"), _MAX_HEADER_BYTES)
            envelope = json.loads(json.loads(f.read(length))["__metadata__"]["repertory"])
            header, number = envelope["header"], int(Path(checkpoint).stem)
            # Another number means that somebody made this copy, to keep it.
            if envelope["kind"] == "checkpoint" and header.get("number", number) == number:
                return header
        return None
