"""Logged data: the transitions of a run's data sets, and the copy of them that the run keeps."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from repertory.actors.datasets.reading import Dataset, Piece, transitions
from repertory.actors.envs.episodes import NO_EPISODES, Episodes
from repertory.adders import plain_adder
from repertory.config.plan import Plan, Setup, Workload
from repertory.learner.sizes import row_schema
from repertory.machine import available_bytes
from repertory.memory import Need, require_room
from repertory.protos.data import HELD_OUT, Rows, concatenate, count_rows
from repertory.protos.spec import Task
from repertory.protos.support.errors import InputError
from repertory.store.archive import DamagedFileError, read_archive, write_archive

logger = logging.getLogger(__name__)

# The driver's, the two that writing a file takes, and the learner's.
_COPIES = 4
_OF_EPISODES = ("returns", "lengths", "terminated")


class Logged(NamedTuple):
    rows: Rows
    episodes: Episodes = NO_EPISODES


def logged_task(setup: Setup) -> Task:
    """For a run with no environment: what its first data set tells of the task."""
    with _naming("offline.datasets", name := setup.offline.datasets[0]):
        return Task(Dataset(name, setup.env).spec)


def load_logged(plan: Plan, kept: Path) -> Logged:
    """From the copy at `kept` if it is of the same data sets, so that a resume needs no other."""
    if not plan.datasets:
        return Logged({})
    rows, episodes = logged = _kept(kept, plan) or _read(plan)
    count = f"{count_rows(rows):,} transitions"
    if not plan.offline.datasets:
        logger.info(f"Demonstrations: {count}, for {plan.replay.demo_share:.0%} of each batch")
        return logged
    held_out = np.count_nonzero(rows.get(HELD_OUT, ()))
    logger.info(
        f"Logged data: {count} in {len(episodes):,} episodes, whose returns average "
        f"{episodes.returns.mean():,.4g} and reach {episodes.returns.max():,.4g}"
        + f". {held_out:,} of the transitions are held out"
        * bool(held_out)
    )
    return logged


def keep_logged(plan: Workload, logged: Logged, kept: Path) -> None:
    if logged.rows and not _kept(kept, plan):
        episodes = {f"episodes.{key}": getattr(logged.episodes, key) for key in _OF_EPISODES}
        write_archive(kept, "demos", _header(plan), logged.rows | episodes)


def _header(plan: Workload) -> dict[str, Any]:
    offline = {"held_out": plan.offline.held_out} if plan.offline.datasets else {}
    return {"names": list(plan.datasets)} | offline


def _kept(path: Path, plan: Workload) -> Logged | None:
    try:
        header, rows = read_archive(path, "demos") if path.exists() else ({}, {})
    except DamagedFileError as error:
        logger.warning("%s. The data sets will replace it", error)
        return None
    if {key: header[key] for key in header.keys() & {"names", "held_out"}} != _header(plan):
        return None
    columns: Any = {key: rows.pop(f"episodes.{key}", ()) for key in _OF_EPISODES}
    return Logged(rows, Episodes.of(**columns))


def _read(plan: Plan) -> Logged:
    setting = "offline.datasets" if plan.offline.datasets else "replay.demos"
    row_bytes, new_adder = row_schema(plan.spec, plan.algo).row_bytes, partial(plain_adder, plan)
    step_bytes = _COPIES * row_bytes * min(1, plan.rows_per_env_step)
    datasets: dict[str, Dataset] = {}
    for name in plan.datasets:
        with _naming(setting, name):
            datasets[name] = Dataset(name, plan.env, plan.spec)
            steps = sum(each.steps for each in datasets.values())
            need = Need(int(step_bytes * steps), f"{steps:,} steps", "the number of its episodes")
            require_room([need], available_bytes(), "it", "this machine")
    parts: list[Rows] = []
    held_out: list[Piece] = []
    for name, dataset in datasets.items():
        with _naming(setting, name):
            pieces = _holding_out(dataset.pieces(), plan.offline.held_out, held_out)
            parts += transitions(pieces, new_adder)
    learned = sum(map(count_rows, parts))
    rows = concatenate([*parts, *transitions(held_out, new_adder)])
    marks = {HELD_OUT: np.arange(count_rows(rows)) >= learned} if held_out else {}
    return Logged(rows | marks, Episodes.join(each.episodes for each in datasets.values()))


def _holding_out(pieces: Iterable[Piece], share: float, held_out: list[Piece]) -> Iterator[Piece]:
    """Evenly, since a log's early episodes may differ from its late ones. The second is the first
    to go, so that a small set has one."""
    for place, piece in enumerate(pieces):
        if share and place and (place - 1) % round(1 / share) == 0:
            held_out.append(piece)
        else:
            yield piece


@contextmanager
def _naming(setting: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{setting}: {name}: {error}") from None
