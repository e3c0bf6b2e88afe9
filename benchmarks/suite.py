"""Trains every variant of a plan on every task and seed, and tabulates normalised scores.

A plan is a YAML file, or the name of one in benchmarks/plans. Each finished run is kept, so the
same command goes on where it was stopped, and a longer plan reuses what a shorter one measured.
After a change to the code, `--again` forgets the plan's runs.
"""

import argparse
import json
import math
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import accumulate
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, Literal, NamedTuple

import yaml
from matplotlib.figure import Figure
from pydantic import BaseModel, ConfigDict

from benchmarks import runs
from benchmarks.report import RESULTS, report, scratch_run
from repertory import load_curves
from repertory.store.directory import write_atomically

PLANS = Path(__file__).parent / "plans"
SEALED = Path(__file__).parent.parent / "scripts" / "sealed"
JOURNAL = RESULTS / "suite.jsonl"


class Task(BaseModel):
    """A score is 0 where the `measure` is at `floor`, and 1 at `reference`."""

    model_config = ConfigDict(extra="forbid")
    measure: Literal["return", "success_rate"] = "return"
    reference: float
    floor: float = 0
    arguments: str = ""


class Plan(BaseModel):
    """`variants` gives each one's arguments, which come after the plan's and before the task's.

    With a `revision`, each is also run with the code of that commit. `jobs` runs go side by side,
    which suits inline runs, since each uses one core.
    """

    model_config = ConfigDict(extra="forbid")
    seconds: float
    seeds: list[int] = [0]
    episodes: int = 20
    jobs: int = 1
    arguments: str = ""
    tasks: dict[str, Task]
    variants: dict[str, str] = {"defaults": ""}
    revision: str | None = None


class Trial(NamedTuple):
    task: str
    variant: str
    seed: int
    arguments: list[str]
    episodes: int
    revision: str | None

    @property
    def key(self) -> str:
        """All that decides its result, apart from today's code."""
        return shlex.join([self.revision or "today", str(self.episodes), *self.arguments])


def trials(plan: Plan) -> Iterator[Trial]:
    """Seed by seed, so that a table of part of them still compares like with like."""
    for seed in plan.seeds:
        for env, task in plan.tasks.items():
            for variant, arguments in plan.variants.items():
                common = "--env", env, "--seed", str(seed), "--time-limit", f"{plan.seconds:g}"
                own = shlex.split(f"{plan.arguments} {arguments} {task.arguments}")
                yield (trial := Trial(env, variant, seed, [*common, *own], plan.episodes, None))
                if revision := plan.revision:
                    yield trial._replace(variant=f"{variant}@{revision}", revision=revision)


def variants(plan: Plan) -> list[str]:
    return list(dict.fromkeys(trial.variant for trial in trials(plan)))


def finished() -> dict[str, dict[str, Any]]:
    lines = JOURNAL.read_text().splitlines() if JOURNAL.exists() else []
    return {result["key"]: result for result in map(json.loads, lines)}


def measure(trial: Trial, timeout_s: float) -> dict[str, Any]:
    run_dir = scratch_run(f"{trial.task.replace('/', '-')}-{trial.variant}-{trial.seed}")
    source = runs.source_of(trial.revision)
    with runs.LiveRun([*trial.arguments, "--set", "replay.save=false"], run_dir, **source) as run:
        summary = run.finish(timeout_s)
    evaluations = load_curves(run_dir).evaluations
    scores = runs.fresh_scores(run_dir, trial.episodes)
    return {
        "return": scores["mean_return"],
        "success_rate": scores.get("success_rate"),
        **{name: summary[name] for name in ("env_steps", "updates", "wall_s")},
        "curve": [evaluations.wall_s.tolist(), evaluations.returns.round(2).tolist()],
    }


def keep(results: dict[str, dict[str, Any]]) -> None:
    write_atomically(JOURNAL, "".join(f"{json.dumps(r)}\n" for r in results.values()).encode())


def forget(plan: Plan) -> None:
    keys = {trial.key for trial in trials(plan)}
    keep({key: result for key, result in finished().items() if key not in keys})


def run_missing(plan: Plan) -> None:
    """A run that fails is reported and left out, so that the next command tries it again."""
    missing = [trial for trial in trials(plan) if trial.key not in finished()]
    pool = ThreadPoolExecutor(plan.jobs)
    started = {pool.submit(measure, trial, plan.seconds + 600): trial for trial in missing}
    try:
        for future in as_completed(started):
            trial = started[future]
            try:
                result = future.result()
            except (RuntimeError, subprocess.SubprocessError) as error:
                news = f"failed: {error}"
            else:
                keep(finished() | {trial.key: {"key": trial.key, **result}})
                news = f"scored {result['return']:.5g}"
            print(trial.task, trial.variant, trial.seed, news, file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def interquartile_mean(scores: list[float]) -> float:
    """Each score counts four times, so that a quarter of them is a whole number."""
    return fmean(sorted(4 * scores)[len(scores) : 3 * len(scores)])


def late_share(seconds: list[float], returns: list[float], floor: float) -> float:
    """The lowest evaluation of a run's second half, as a share of the best gain until then."""
    gains = [each - floor for each in returns]
    marks = zip(seconds, gains, accumulate(gains, max), strict=True)
    return min((g / best for at, g, best in marks if 2 * at > seconds[-1] and best > 0), default=1)


def table(plan: Plan, results: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """For each variant: each task's score with its seeds' own figures, the scores' means, and the
    deepest late fall of any run."""
    figures: dict[tuple[str, str], list[float]] = {}
    falls: dict[str, list[float]] = {}
    for trial in trials(plan):
        if result := results.get(trial.key):
            task = plan.tasks[trial.task]
            figures.setdefault((trial.variant, trial.task), []).append(result[task.measure])
            if task.measure == "return":
                falls.setdefault(trial.variant, []).append(late_share(*result["curve"], task.floor))
    rows = []
    for variant in variants(plan):
        row: dict[str, Any] = {"variant": variant}
        scores = []
        for env, task in plan.tasks.items():
            if own := figures.get((variant, env)):
                scores.append((fmean(own) - task.floor) / (task.reference - task.floor))
                row[env] = f"{scores[-1]:.2f} ({', '.join(f'{each:.5g}' for each in own)})"
        if len(scores) == len(plan.tasks):
            row |= {"mean": fmean(scores), "lowest": min(scores)}
            row["geometric mean"] = geometric_mean(scores) if min(scores) > 0 else 0.0
            row["interquartile mean"] = interquartile_mean(scores)
            row["lowest late share"] = min(falls.get(variant, [1.0]))
        rows.append(row)
    return rows


def draw(plan: Plan, results: dict[str, dict[str, Any]]) -> Figure:
    """A panel for each task, with each run's evaluations and the reference."""
    rows = math.ceil(len(plan.tasks) / (columns := min(len(plan.tasks), 6)))
    figure = Figure((2.6 * columns + 0.5, 2.3 * rows + 0.5), layout="constrained")
    panels = {env: figure.add_subplot(rows, columns, i) for i, env in enumerate(plan.tasks, 1)}
    lines = {}
    for trial in trials(plan):
        if result := results.get(trial.key):
            color = f"C{variants(plan).index(trial.variant)}"
            (lines[trial.variant],) = panels[trial.task].plot(*result["curve"], color=color)
    for env, panel in panels.items():
        panel.set(title=env, xlabel="seconds")
        if (task := plan.tasks[env]).measure == "return":
            lines["reference"] = panel.axhline(task.reference, color="gray", linestyle="--")
    figure.supylabel("evaluation return", fontsize="medium")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=8, frameon=False)
    return figure


def read_plan(options: argparse.Namespace) -> Plan:
    path = Path(options.plan) if Path(options.plan).suffix else PLANS / f"{options.plan}.yaml"
    plan = Plan(**yaml.safe_load(path.read_bytes()))
    plan.seconds = (options.seconds or plan.seconds) * options.stretch
    plan.seeds = options.seeds or plan.seeds
    plan.revision = options.revision or plan.revision
    for field in "tasks", "variants":
        known = getattr(plan, field)
        if unknown := set(names := getattr(options, field) or known) - set(known):
            raise ValueError(f"{path} has no {min(unknown)}. Its {field}: {', '.join(known)}")
        setattr(plan, field, {name: known[name] for name in names})
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("plan", help=", ".join(sorted(path.stem for path in PLANS.iterdir())))
    parser.add_argument("--tasks", nargs="+", help="only these")
    parser.add_argument("--variants", nargs="+", help="only these")
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of the plan's")
    parser.add_argument("--seconds", type=float, help="for each run, in place of the plan's")
    parser.add_argument("--stretch", type=float, default=1, help="times the seconds")
    parser.add_argument("--revision", type=runs.commit_of, help="also run this git revision")
    parser.add_argument("--again", action="store_true", help="forget these runs' results first")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--background", action="store_true", help="run it sealed, and return")
    action.add_argument("--table", action="store_true", help="show what has finished, and run none")
    options = parser.parse_args()
    try:
        plan = read_plan(options)
    except (OSError, ValueError, yaml.YAMLError) as error:
        parser.error(str(error))
    RESULTS.mkdir(parents=True, exist_ok=True)
    if options.background:
        _start_in_background([word for word in sys.argv[1:] if word != "--background"])
        return
    if options.again:
        forget(plan)
    if not options.table:
        run_missing(plan)
    name, results = Path(options.plan).stem, finished()
    report(name, table(plan, results))
    draw(plan, results).savefig(RESULTS / f"{name}.png")


def _start_in_background(arguments: list[str]) -> None:
    command = [str(SEALED), sys.executable, "-m", "benchmarks.suite", *arguments]
    with (path := RESULTS / "suite.log").open("a") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen(command, start_new_session=True, **streams)
    print(f"It writes to {path}. To stop it: kill -KILL {process.pid}")


if __name__ == "__main__":
    main()
