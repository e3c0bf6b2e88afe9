"""Checkpoints of the learner and the run's counters: `checkpoints/NUMBER.safetensors`."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt

from repertory.protos.data import Arrays
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError
from repertory.store.archive import NEWEST_FORMATS, DamagedFileError, read_archive, write_archive
from repertory.store.contents import CHECKPOINT, checkpoint_header

logger = logging.getLogger(__name__)

ROLES = ("actor", "shard", "learner", "evaluator")


class Totals(BaseModel):
    """What a run has done, across resumes."""

    env_steps: NonNegativeInt = 0
    rows: NonNegativeInt = 0
    updates: NonNegativeInt = 0
    episodes: NonNegativeInt = 0
    wall_s: NonNegativeFloat = 0.0
    weights_version: NonNegativeInt = 0
    invocations: NonNegativeInt = 0
    eval_return: float | None = None
    # What the task reported in that evaluation.
    success_rate: float | None = None
    eval_info: dict[str, float] = {}
    restarts: dict[str, NonNegativeInt] = dict.fromkeys(ROLES, 0)


@dataclass(frozen=True)
class Checkpoint:
    spec: EnvSpec
    totals: Totals
    learner: Arrays


def _files(folder: Path) -> list[Path]:
    """Oldest first."""
    numbered = (path for path in folder.glob("*.safetensors") if path.stem.isdecimal())
    return sorted(filter(Path.is_file, numbered), key=lambda path: int(path.stem))


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    folder.mkdir(exist_ok=True)
    earlier = _files(folder)
    number = int(earlier[-1].stem) + 1 if earlier else 1
    header = {
        "number": number,
        "spec": checkpoint.spec.model_dump(mode="json"),
        "totals": checkpoint.totals.model_dump(),
    }
    file, version = folder / f"{number:08}.safetensors", NEWEST_FORMATS["checkpoint"]
    write_archive(file, "checkpoint", header, checkpoint.learner, version)
    for path in [path for path in earlier if _is_ours(path)][: 1 - keep]:
        path.unlink()


def _is_ours(path: Path) -> bool:
    """A user's file may have a number for a name too, such as a date."""
    if not re.fullmatch(CHECKPOINT, f"checkpoints/{path.name}"):
        return False
    with path.open("rb") as file:
        return checkpoint_header(file, int(path.stem)) is not None


def read_checkpoint(path: Path) -> Checkpoint:
    header, arrays = read_archive(path, "checkpoint")
    try:
        # Format 1 has no count of rows, and made one for each env step.
        totals = {"rows": header["totals"]["env_steps"]} | header["totals"]
        return Checkpoint(EnvSpec(**header["spec"]), Totals(**totals), arrays)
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
