"""One policy for the ten tasks of Meta-World's MT10: each one's success on fresh episodes."""

import argparse

from benchmarks import runs
from benchmarks.report import report, scratch_run

TRAIN = "--env benchmarks.tasks.mt10:MT10 --set env.task_key=task --set replay.save=false"
# The factory picks a copy's task by its number.
COPIES = "--set actors.envs=10"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    args, more = parser.parse_known_args()
    arguments = [*f"{TRAIN} {COPIES} --seed 41 --time-limit {args.seconds}".split(), *more]
    with runs.LiveRun(arguments, run_dir := scratch_run("mt10"), **runs.source_of()) as run:
        env_steps = run.finish(args.seconds + 600)["env_steps"]
    scores = runs.fresh_scores(run_dir, 100)
    whole = {"task": "all", "success_rate": scores["success_rate"], "env steps": env_steps}
    report("many-tasks", [*({"task": k, **own} for k, own in scores["tasks"].items()), whole])
