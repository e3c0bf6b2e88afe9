"""The names of a run's files, and what a copy of a run holds: which run it is, and how far along.

A copy is a run directory or a mirror. Only the first bytes of files are read here.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

IDENTITY = "repertory-run.json"
CONFIG, SUMMARY = "config.yaml", "summary.json"
JOURNAL, CHANGES = "metrics.jsonl", "changes.jsonl"
PARTIAL_SUFFIX = ".partial"
FOLDERS = ("checkpoints", "videos")

# Patterns for paths inside a copy.
EVENTS = r"events\.out\.tfevents\.[^/]+"
VIDEO = r"videos/\d{12}\.mp4"
CHECKPOINT = r"checkpoints/\d{8,}\.safetensors"
EARLIER_POLICY = r"checkpoints/policies/\d{12,}\.safetensors"
MANIFEST = r"checkpoints/replay(-\d{8})?/manifest\.json"
# These names are random, so one name never stands for two contents.
CHUNK = r"checkpoints/replay/(rows|priorities)-[0-9a-f]{16}\.safetensors"
FORMAT_1_CHUNK = r"checkpoints/replay-\d{8}/\d{3,}-\d{6}\.safetensors"
REPLAY = f"{MANIFEST}|{CHUNK}|{FORMAT_1_CHUNK}"
APPENDED = rf"metrics\.jsonl|changes\.jsonl|{EVENTS}"
MIRRORED = (
    rf"repertory-run\.json|config\.yaml|summary\.json|(policy|demos|best|best-\d{{12}})\.safetensors|"
    f"{APPENDED}|{VIDEO}|{CHECKPOINT}|{EARLIER_POLICY}|{REPLAY}"
)
OURS = rf"({MIRRORED}|token|certificate\.pem|lock)(\.partial)?"

_MAX_HEADER_BYTES = 2**24
_SUMMARY_KEYS = {"format", "status", "env_steps", "weights_version", "control_address"}
_UNREADABLE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


def local_names(folder: Path) -> list[str]:
    """The paths in a run directory that have one of a run's names."""
    names, folders = [], [""]
    while folders:
        prefix = folders.pop()
        try:
            entries = [prefix + name for name in os.listdir(folder / prefix)]  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            continue
        names += [name for name in entries if re.fullmatch(OURS, name)]
        inner = r"videos|checkpoints(/policies|/replay(-\d{8})?)?"
        folders += [f"{name}/" for name in entries if re.fullmatch(inner, name)]
    return sorted(names)


def checkpoint_header(file: BinaryIO, number: int) -> dict[str, Any] | None:
    """The header, with the size in bytes that it implies, if a run wrote this as that number."""
    try:
        if (length := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
            return None
        tensors = json.loads(file.read(length))
        envelope = json.loads(tensors.pop("__metadata__")["repertory"])
        header = envelope["header"]
        # Another number means that somebody made this copy, to keep it.
        if envelope["kind"] != "checkpoint" or header.get("number", number) != number:
            return None
        data_bytes = max((tensor["data_offsets"][1] for tensor in tensors.values()), default=0)
        return header | {"size_bytes": 8 + length + data_bytes}
    except _UNREADABLE:
        return None


@dataclass(frozen=True)
class Contents:
    """A run directory or a mirror, as the names of its files and a way to read them."""

    names: Collection[str]
    open: Callable[[str], BinaryIO]

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(local_names(folder), lambda name: (folder / name).open("rb"))

    def matching(self, pattern: str) -> list[str]:
        return sorted(name for name in self.names if re.fullmatch(pattern, name))

    def is_ours(self) -> bool:
        """Whether a run wrote here. The first release left no identity, so its files must tell."""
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
        """The id of the run. One without an id is known by the start of its records."""
        if run_id := self.read_json(IDENTITY).get("id"):
            return str(run_id)
        if JOURNAL not in self.names:
            return None
        with self.open(JOURNAL) as file:
            first_record = file.read(4096).partition(b"\n")[0]
        first_events = "".join(self.matching(EVENTS)[:1])
        return hashlib.sha256(first_record + os.fsencode(first_events)).hexdigest()[:32]

    def progress(self) -> tuple[int, ...]:
        """Orders the copies of one run. It is empty without a checkpoint.

        It holds counters, because the clocks of two nodes need not agree.
        """
        for name in reversed(self.matching(CHECKPOINT)):
            if (header := self._header(name)) and header["is_whole"]:
                totals, saves = header["totals"], map(self._save_number, self.matching(MANIFEST))
                return totals["env_steps"], totals["updates"], _number(name), max(saves, default=0)
        return ()

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty unless the file holds a JSON object."""
        if name not in self.names:
            return {}
        try:
            with self.open(name) as file:
                return {**json.loads(file.read(_MAX_HEADER_BYTES))}
        except (*_UNREADABLE, IsADirectoryError):
            return {}

    def _header(self, name: str) -> dict[str, Any] | None:
        try:
            with self.open(name) as file:
                header = checkpoint_header(file, _number(name))
                return header and header | {
                    "is_whole": file.seek(0, os.SEEK_END) == header["size_bytes"]
                }
        except (FileNotFoundError, IsADirectoryError):  # A live run prunes its checkpoints.
            return None

    def _save_number(self, manifest: str) -> int:
        in_name = re.search(r"\d{8}", manifest)
        return int(in_name[0] if in_name else self.read_json(manifest).get("number", 0))


def _number(checkpoint: str) -> int:
    return int(Path(checkpoint).stem)
