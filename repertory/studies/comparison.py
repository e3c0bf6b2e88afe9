"""`compare`: the final scores of groups of seeds, and whether they can be told apart."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from repertory.protos.support.errors import InputError
from repertory.store.directory import RunDirectory
from repertory.studies import groups
from repertory.studies.statistics import bootstrap_interval, interquartile_mean

logger = logging.getLogger(__name__)

# With fewer, a bootstrap interval is much narrower than its confidence claims.
ENOUGH_SEEDS = 5
# Returns compare only where these are the same.
_TASK = ("env.id", "env.kwargs", "env.wrappers", "env.max_episode_steps")


@dataclass(frozen=True)
class Group:
    """The seeds of one config. A score is the mean return of a run's last evaluation."""

    env: str
    algo: str
    # Those in which it differs from another group. `label` leaves out what other tasks or
    # algorithms bring with them.
    settings: dict[str, Any]
    label: str
    runs: tuple[str, ...]
    seeds: tuple[int, ...]
    scores: tuple[float, ...]
    # Each of these is None without a score, and the interval also with only one.
    iqm: float | None
    interval: tuple[float, float] | None
    mean: float | None
    success_rate: float | None
    # Medians over the seeds.
    env_steps: float | None
    wall_s: float | None
    too_few_seeds: bool
    notes: tuple[str, ...]
    # Beside the group with the highest `iqm` on the same task.
    verdict: str = ""


def compare(*folders: str | os.PathLike[str]) -> list[Group]:
    """Each folder is a run or holds runs. The best group of each task comes first."""
    found = groups.group_seeds(_readable(groups.find_runs(folders)))
    if not found:
        raise InputError("none of these runs has begun to train")
    everyone = [members[0].settings for members in found]
    by_task: dict[str, list[Group]] = {}
    for members in found:
        group, kind = _score(members, everyone)
        task = json.dumps([*map(members[0].settings.get, _TASK), kind], sort_keys=True)
        by_task.setdefault(task, []).append(group)
    for rivals in by_task.values():
        rivals.sort(key=lambda group: (group.iqm is None, -(group.iqm or 0)))
    return [
        replace(group, verdict=_verdict(group, rivals))
        for _, rivals in sorted(by_task.items())
        for group in rivals
    ]


def _readable(paths: list[Path]) -> Iterator[groups.StoredRun]:
    """A final score depends on the limits, so here they count as settings."""
    for path in paths:
        try:
            run = groups.read_run(path)
            RunDirectory(path).read_summary()
        except InputError as error:
            has_begun = RunDirectory(path).config.exists()
            logger.warning("Left out: %s", error if has_begun else f"{path} has not trained yet")
        else:
            yield run._replace(settings=run.settings | run.limits)


def _score(members: list[groups.StoredRun], everyone: list[dict[str, Any]]) -> tuple[Group, str]:
    """With the key of its scores in a summary."""
    settings, members = members[0].settings, sorted(members, key=lambda run: run.seed)
    counted, key, notes = _counted(
        {run.path: RunDirectory(run.path).read_summary() for run in members}
    )
    summaries = list(counted.values())
    scores = [summary[key] for summary in summaries]
    rates = [rate for each in summaries if (rate := each.get("success_rate")) is not None]
    differing = members[0].differing(everyone)
    named = {key: differing[key] for key in groups.ALWAYS_NAMED if key in differing}
    shown = named | members[0].differing(groups.kin_of(settings, everyone))
    label = " ".join(f"{key}={_typed(value)}" for key, value in shown.items())
    return Group(
        env=settings["env.id"],
        algo=settings["algo.name"],
        settings=differing,
        label=label or (str(members[0].path) if everyone[1:] else settings["algo.name"]),
        runs=tuple(map(str, counted)),
        seeds=tuple(run.seed for run in members if run.path in counted),
        scores=tuple(scores),
        iqm=float(interquartile_mean(scores)) if scores else None,
        interval=bootstrap_interval(scores) if scores[1:] else None,
        mean=fmean(scores) if scores else None,
        success_rate=float(interquartile_mean(rates)) if rates else None,
        env_steps=median(each["env_steps"] for each in summaries) if scores else None,
        wall_s=median(each["wall_s"] for each in summaries) if scores else None,
        too_few_seeds=len(scores) < ENOUGH_SEEDS,
        notes=tuple(notes),
    ), key


def _counted(
    summaries: dict[Path, dict[str, Any]],
) -> tuple[dict[Path, dict[str, Any]], str, list[str]]:
    """The runs whose scores are alike in kind, the key of that score, and notes on the rest."""
    key, notes = "eval_return", []
    if all(each.get(key) is None for each in summaries.values()):
        key = "episode_return"
    scored = {path: each for path, each in summaries.items() if each.get(key) is not None}
    finished = {path: each for path, each in scored.items() if each["status"] == "finished"}
    counted = finished or scored
    if counted and key == "episode_return":
        notes.append("no evaluation was made, so these are training returns")
    if counted and not finished:
        notes.append("none has finished, so these are their scores so far")
    for path, summary in summaries.items():
        if path not in counted:
            cause = f"it is {summary['status']}" if path in scored else "it has no score"
            notes.append(f"{path} is left out: {cause}")
    return counted, key, notes


def _verdict(group: Group, rivals: list[Group]) -> str:
    best = rivals[0]
    if group.iqm is None or len(rivals) == 1:
        return ""
    if group is best:
        return "highest"
    if group.too_few_seeds or best.too_few_seeds:
        return "too few seeds to tell"
    assert group.interval and best.interval
    return "lower" if group.interval[1] < best.interval[0] else "cannot be told from the highest"


def _typed(value: Any) -> str:
    """As `--set` would take it."""
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_typed(item)}' for key, item in value.items())}}}"
    return value if isinstance(value, str) else json.dumps(value)
