"""Harm to stored files, and the invariant that nothing sound is lost to anything but that harm.

Files are known by their content, wherever they lie: in any copy of the run, in its mirror, or set
aside in either. One may vanish from everywhere only if something newer has taken its place.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy

from repertory.store.archive import is_intact
from tests.simulation.invariants import require


class Archive(NamedTuple):
    kind: str
    header: dict
    rows: frozenset


def files_in(folder):
    return sorted(f"{at}/{name}" for at, _, names in os.walk(folder) for name in names)


class Auditor:
    """Watches `root`, which holds the directories and the mirror, through all invocations."""

    def __init__(self, root):
        self.root = root
        self.is_harmed = self.has_overwritten_rows = False
        # For each checkpoint, the directory that wrote it and the checkpoints that led to it.
        self.writers, self._ancestors = {}, {}
        self._line, self._writer = set(), None
        self._archives, self._digests, self._checksums = {}, {}, {}
        # The sound archives, each with the names that it has.
        self._held = {}
        # A chunk that no manifest ever listed is a write that was cut short.
        self._listed = set()

    def begin(self, directory):
        """An invocation has opened its directory. Returns the checkpoint that it goes on from."""
        self.audit()
        paths = (str(directory.path / name) for name in directory.contents().checkpoints()[::-1])
        resumed = next(filter(None, map(self._digest, paths)), None)
        self._line = {resumed, *self._ancestors[resumed]} if resumed else set()
        self._writer = directory.path.name
        return resumed

    def audit(self):
        before, now = self._held, self._scan()
        for digest in before.keys() - now.keys():
            lost, names = self._archives[digest], before[digest]
            require(self._is_replaced(digest, lost, names), "what was sound is still there", names)

    def harm(self, folder, how, rng):
        if not (paths := files_in(folder)):
            return
        self.audit()
        # By kind first, or the many policies and parts would take most of the blows.
        kinds = {path: (os.path.dirname(path), path[-4:]) for path in paths}  # noqa: PTH120
        # In the order in which they were made, since their names are random.
        paths.sort(key=lambda path: os.stat(path).st_ino)  # noqa: PTH116
        kind = rng.choice(list(dict.fromkeys(map(kinds.get, paths))))
        path = folder / rng.choice([path for path in paths if kinds[path] == kind])
        data = bytearray(path.read_bytes())
        if how == "delete its folder" and path.parent != folder:
            shutil.rmtree(path.parent)
        elif how == "flip a bit" and data:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            path.write_bytes(data)
        elif how == "cut it short":
            path.write_bytes(data[: rng.randint(0, len(data))])
        else:
            path.unlink()
        self.is_harmed = True
        self._digests = {key: v for key, v in self._digests.items() if key[0] != str(path)}
        self._scan()

    def _is_replaced(self, digest, lost, names):
        held = [(self._archives[each], each, found) for each, found in self._held.items()]
        if lost.kind == "checkpoint":
            return any(digest in self._ancestors.get(each, ()) for each in self._held)
        if lost.kind == "replay":
            kept = frozenset().union(*(archive.rows for archive, _, _ in held))
            return self.has_overwritten_rows or not names & self._listed or lost.rows <= kept
        policies = [archive.header for archive, _, _ in held if archive.kind == "policy"]
        if "best.safetensors" in names:
            return any((p["eval_return"] or -1) >= lost.header["eval_return"] for p in policies)
        # The series of earlier policies is thinned out, and a resume undoes its end.
        is_last = "policy.safetensors" in names
        return not is_last or any(p["version"] >= lost.header["version"] for p in policies)

    def _scan(self):
        self._held = {}
        for path in files_in(self.root):
            if path.endswith("/manifest.json"):
                text = Path(path).read_text("latin-1")
                self._listed.update(re.findall(r"rows-\w+\.safetensors", text))
            if digest := self._digest(path):
                self._held.setdefault(digest, set()).add(path.rpartition("/")[2])
        found = (d for d in self._held if self._archives[d].kind == "checkpoint")
        for digest in [each for each in found if each not in self._ancestors]:
            self._ancestors[digest], self.writers[digest] = set(self._line), self._writer
            self._line.add(digest)
        return self._held

    def _digest(self, path):
        """None unless the file is a sound archive."""
        if not (path.endswith(".safetensors") or "/repertory-parts/" in path) or ".partial" in path:
            return None
        stat = os.stat(path)  # noqa: PTH116
        if (key := (path, stat.st_ino, stat.st_mtime_ns)) not in self._digests:
            data = Path(path).read_bytes()
            if (content := hash(data)) not in self._checksums and is_intact(data):
                tensors = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
                envelope = json.loads(tensors["__metadata__"]["repertory"])
                numbers = safetensors.numpy.load(data).get("obs.vector")
                rows = frozenset(() if numbers is None else numbers[:, 0].tolist())
                # By checksum, since a flipped bit may spell the same header in another way.
                digest = self._checksums[content] = envelope["sha256"]
                self._archives[digest] = Archive(envelope["kind"], envelope["header"], rows)
            self._digests[key] = self._checksums.get(content)
        return self._digests[key]
