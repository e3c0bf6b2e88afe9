"""Demonstrations: the transitions of `replay.demos`, and the copy of them that a run keeps."""

import logging
from collections.abc import Iterator
from pathlib import Path

from repertory.actors.datasets.reading import Dataset
from repertory.adders import plain_adder
from repertory.config.plan import Plan, Workload
from repertory.learner.sizes import row_schema
from repertory.machine import available_bytes
from repertory.memory import Need, require_room
from repertory.protos.data import Rows, concatenate, count_rows
from repertory.protos.support.errors import InputError
from repertory.store.archive import DamagedFileError, read_archive, write_archive

logger = logging.getLogger(__name__)

# The driver's, the two that writing a file takes, and the learner's.
_COPIES = 4


def load_demos(plan: Plan, kept: Path) -> Rows:
    """From the copy at `kept` if it is of the same data sets, so that a resume needs no other."""
    if not (names := plan.replay.demos):
        return {}
    rows = _kept_rows(kept, names) or concatenate([*_read(plan)])
    share = plan.replay.demo_share
    logger.info(f"Demonstrations: {count_rows(rows):,} transitions, for {share:.0%} of each batch")
    return rows


def keep_demos(plan: Workload, rows: Rows, kept: Path) -> None:
    if rows and not _kept_rows(kept, plan.replay.demos):
        write_archive(kept, "demos", {"names": plan.replay.demos}, rows)


def _kept_rows(path: Path, names: tuple[str, ...]) -> Rows:
    try:
        header, rows = read_archive(path, "demos") if path.exists() else ({}, {})
    except DamagedFileError as error:
        logger.warning("%s. The data sets will replace it", error)
        return {}
    return rows if header.get("names") == list(names) else {}


def _read(plan: Plan) -> Iterator[Rows]:
    adder, row_bytes = plain_adder(plan, 1), row_schema(plan.spec, plan.algo).row_bytes
    for name in plan.replay.demos:
        try:
            dataset = Dataset(name, plan.env, plan.spec)
            size_bytes = int(_COPIES * row_bytes * dataset.steps * min(1, plan.rows_per_env_step))
            need = Need(size_bytes, f"{dataset.steps:,} steps", "the number of its episodes")
            require_room([need], available_bytes(), "it", "this machine")
            yield from dataset.rows(adder)
        except InputError as error:
            raise InputError(f"replay.demos: {name}: {error}") from None
