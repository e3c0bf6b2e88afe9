"""Checkpoints of the learner and the run's counters: `checkpoints/NUMBER.safetensors`."""

import logging
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt

from repertory.protos.data import Arrays, split_opponents, with_opponents
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError
from repertory.store import migrate
from repertory.store.archive import DamagedFileError, read_archive, write_archive
from repertory.store.contents import Contents

logger = logging.getLogger(__name__)

ROLES = ("actor", "shard", "learner", "evaluator")


class Totals(BaseModel):
    """What a run has done, across resumes."""

    env_steps: NonNegativeInt = 0
    rows: NonNegativeInt = 0
    updates: NonNegativeInt = 0
    # Those of them that were made on logged data alone.
    offline_updates: NonNegativeInt = 0
    episodes: NonNegativeInt = 0
    wall_s: NonNegativeFloat = 0.0
    weights_version: NonNegativeInt = 0
    invocations: NonNegativeInt = 0
    eval_return: float | None = None
    # What the task reported in that evaluation.
    success_rate: float | None = None
    eval_info: dict[str, float] = {}
    eval_tasks: dict[str, dict[str, float]] = {}
    # Those that `env.task_key` has named, as far as they have figures of their own.
    tasks: tuple[str, ...] = ()
    # The lines of episodes.jsonl that belong to the run so far.
    episode_blocks: NonNegativeInt = 0
    restarts: dict[str, NonNegativeInt] = dict.fromkeys(ROLES, 0)


class PastPolicy(BaseModel):
    """One of a game's pool of opponents. It goes by the updates behind it."""

    updates: NonNegativeInt
    rating: float
    # The share of the points that the learner last took from it, and the updates that it then had.
    points: float = 0.5
    met_at: NonNegativeInt = 0


@dataclass(frozen=True)
class Checkpoint:
    spec: EnvSpec
    totals: Totals
    learner: Arrays
    pool: tuple[tuple[PastPolicy, Arrays], ...] = ()


def _files(folder: Path) -> list[Path]:
    """Oldest first."""
    numbered = (path for path in folder.glob("*.safetensors") if path.stem.isdecimal())
    return sorted(filter(Path.is_file, numbered), key=lambda path: int(path.stem))


def last_number(folder: Path) -> int:
    return max((int(path.stem) for path in _files(folder)), default=0)


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int, after: int = 0) -> int:
    """Returns its number, which is above `after` even if that checkpoint has been deleted."""
    folder.mkdir(exist_ok=True)
    number = max(after, last_number(folder)) + 1
    header = {
        "number": number,
        "spec": checkpoint.spec.model_dump(mode="json"),
        "totals": checkpoint.totals.model_dump(),
        "pool": [member.model_dump() for member, _ in checkpoint.pool],
    }
    arrays = with_opponents(checkpoint.learner, {m.updates: own for m, own in checkpoint.pool})
    write_archive(folder / f"{number:08}.safetensors", "checkpoint", header, arrays)
    for name in Contents.of(folder.parent).checkpoints()[:-keep]:
        (folder.parent / name).unlink(missing_ok=True)
    return number


def read_checkpoint(path: Path) -> Checkpoint:
    header, arrays = read_archive(path, "checkpoint")
    try:
        totals = Totals(**migrate.totals(header["totals"]))
        (learner, past), members = split_opponents(arrays), header.get("pool", ())
        pool = tuple((PastPolicy(**each), past[each["updates"]]) for each in members)
        return Checkpoint(EnvSpec(**header["spec"]), totals, learner, pool)
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(path, error) from None


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that is whole, or None if none was ever written."""
    files = _files(folder)
    for path in reversed(files):
        try:
            return read_checkpoint(path)
        except DamagedFileError as error:
            logger.warning("%s. Trying the checkpoint before it", error)
    if files:
        raise InputError(f"every checkpoint in {folder} is damaged")
    return None
