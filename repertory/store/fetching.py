"""Replaces the run in a directory with fetched files, all of them or none.

They gather in a staging folder. A plan written there commits them, and from then on any process
that takes the lock can finish moving them into place.
"""

import json
import os
import shutil
from collections.abc import Iterable

from repertory.store.directory import RunDirectory, write_atomically

_FOLDER, _PLAN = "repertory-fetch", "plan.json"


class Staging:
    def __init__(self, directory: RunDirectory) -> None:
        self._target = directory.path
        self._folder = directory.path / _FOLDER

    def add(self, name: str, blocks: Iterable[bytes]) -> None:
        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(blocks)
            file.flush()
            os.fsync(file.fileno())

    def commit(self, added: list[str], removed: list[str]) -> None:
        self._folder.mkdir(exist_ok=True)
        plan = {"added": added, "removed": removed}
        write_atomically(self._folder / _PLAN, json.dumps(plan).encode())

    def finish(self) -> None:
        """Carries out a fetch that was committed, and discards one that was not."""
        if (self._folder / _PLAN).exists():
            plan = json.loads((self._folder / _PLAN).read_bytes())
            for name in plan["added"]:
                if (self._folder / name).exists():
                    (self._target / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self._folder / name, self._target / name)
            for name in plan["removed"]:
                (self._target / name).unlink(missing_ok=True)
        self.discard()

    def discard(self) -> None:
        if self._folder.exists():
            (self._folder / _PLAN).unlink(missing_ok=True)
            shutil.rmtree(self._folder)
