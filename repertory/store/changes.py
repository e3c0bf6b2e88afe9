"""`changes.jsonl`: a line for each time that settings were changed, live or by a resume."""

import itertools
import json
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from repertory.protos.support.errors import InputError
from repertory.store.checkpoints import Totals
from repertory.store.directory import RunDirectory, write_atomically

_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxstring = 120


class Change(NamedTuple):
    """A setting's old value and its new one."""

    old: Any
    new: Any
    # Whether later returns no longer compare with earlier ones.
    shapes_returns: bool
    is_secret: bool

    def __str__(self) -> str:
        old, new = _BRIEFLY.repr(self.old), _BRIEFLY.repr(self.new)
        return "changes" if self.is_secret else f"changes from {old} to {new}"


class ChangeRecord(NamedTuple):
    """The invocation that changed settings, and the values that it replaced, by whole names."""

    invocation: int
    replaced: dict[str, Any]
    env_steps: int
    wall_s: float | None


def record_changes(directory: RunDirectory, changes: Mapping[str, Change], totals: Totals) -> None:
    """Also sets the best policy so far aside, if no later score can be compared with its own."""
    kept = None
    if directory.best.exists() and any(change.shapes_returns for change in changes.values()):
        names = map(directory.earlier_best, itertools.count(totals.env_steps))
        kept = directory.best.rename(next(path for path in names if not path.exists())).name
    record = {
        "format": 1,
        "env_steps": totals.env_steps,
        "wall_s": round(totals.wall_s, 3),
        "invocation": totals.invocations,
        "changes": {key: {"from": each.old, "to": each.new} for key, each in changes.items()},
        "earlier_best": kept,
    }
    lines = [*_lines(directory), json.dumps(record).encode()]
    write_atomically(directory.changes, b"\n".join(lines) + b"\n")


def read_changes(directory: RunDirectory) -> list[ChangeRecord]:
    """Oldest first."""
    try:
        return [
            ChangeRecord(
                int(each["invocation"]),
                {key: v["from"] for key, v in each["changes"].items()},
                int(each["env_steps"]),
                each.get("wall_s"),
            )
            for each in map(json.loads, _lines(directory))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {directory.changes}: {error!r}") from None


def _lines(directory: RunDirectory) -> list[bytes]:
    text = directory.changes.read_bytes() if directory.changes.exists() else b""
    return [line for line in text.splitlines() if line.strip()]
