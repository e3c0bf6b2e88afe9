"""Chooses a GPU's trials, runs them against a deadline, and says which settings pay.

Trials run in other processes, since a kernel may hang, or leave CUDA unusable. All that is printed
is one config in YAML, with the findings as its comments.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.tuning.trials import Finding, Trial
from repertory.protos.support.errors import InputError, RunFailedError

# What every setting is measured against.
BASE = Trial()
LARGE = Trial("sac", "Humanoid", batch_size=2048), Trial("rainbow", "frames", (512,), 32)
CRITIC_WIDTHS = (512, 1024)
# A setting pays if it is this much faster. Width is nearly free if it costs no more.
MARGIN = 1.1
# Of the time limit, what is kept for fused kernels.
_FUSED_SHARE = 0.4
_PROGRAM = (sys.executable, "-P", "-m", "repertory.learner.tuning.trials")
_OUT_OF_TIME = "the time limit came first"

Findings = dict[Trial, Finding]


def tune(out: Path | None, time_limit_s: float) -> None:
    """Raises if there is no usable GPU, or if any of its plain graphs has not passed."""
    if not time_limit_s > 0:
        raise InputError("--time-limit must be above 0")
    deadline = time.monotonic() + time_limit_s
    checks = [BASE, *(BASE._replace(algorithm=n) for n in ALGORITHMS if n != BASE.algorithm)]
    checks += [trial._replace(capacity=20_000) for trial in LARGE]
    options = [BASE._replace(bf16=True)]
    options += [BASE._replace(critic_width=n, bf16=b) for n in CRITIC_WIDTHS for b in (False, True)]
    found = _run_all([*checks, *options], deadline - _FUSED_SHARE * time_limit_s)
    found |= _run_all([each._replace(fuse=True) for each in (*checks, options[0])], deadline)
    if failed := [trial for trial in checks if found[trial].fault]:
        raise RunFailedError(
            f"{len(failed)} of {len(checks)} checks of CUDA graphs have not passed. The first is "
            f"{failed[0]}: {found[failed[0]].fault}. learner.graphs=false does without them"
        )
    print(config := recommend(found), end="")
    try:
        if out:
            out.write_text(config, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--out: {error}") from None


def recommend(found: Findings) -> str:
    """A config. Fused kernels must have passed every one of their trials."""

    def pays(trial: Trial, rival: Trial) -> bool:
        return found[trial].rate >= MARGIN * found[rival].rate

    can_fuse = not any(finding.fault for trial, finding in found.items() if trial.fuse)
    best = BASE._replace(fuse=can_fuse and pays(BASE._replace(fuse=True), BASE))
    best = best._replace(bf16=pays(best._replace(bf16=True), best))
    lines = ["learner:", f"  fuse: {json.dumps(best.fuse)}", f"  bf16: {json.dumps(best.bf16)}"]
    free = [each for each in found if each.critic_width and not pays(BASE, each)]
    if widest := max(free, key=lambda each: (each.critic_width, not each.bf16), default=None):
        # As a setting, it would be refused by the algorithms that have no critics.
        lines += [
            f"# Critics this wide are nearly free{' with bf16' * widest.bf16}:",
            f"# algo: {{critic_hidden: {[widest.critic_width] * len(widest.hidden)}}}",
        ]
    return "\n".join([*lines, ""])


def _run_all(trials: Sequence[Trial], deadline: float) -> Findings:
    found: Findings = {}
    for answer in map(json.loads, _answers(json.dumps(trials), deadline)):
        if "problem" in answer:
            raise InputError(f"there is no GPU to try: {answer['problem']}")
        if "card" in answer:
            print(f"# {answer['card']}", flush=True)
        else:
            _note(found, trials[len(found)], Finding(**answer))
    cause = _OUT_OF_TIME if time.monotonic() >= deadline else "the trials' process has crashed"
    for trial in trials[len(found) :]:
        _note(found, trial, Finding(fault=cause))
    return found


def _note(found: Findings, trial: Trial, finding: Finding) -> None:
    found[trial] = finding
    rates = f"{finding.rate:,.0f} updates/s, and {finding.eager_rate:,.0f} eagerly"
    print(f"# {trial}: {finding.fault or rates}", flush=True)


def _answers(request: str, deadline: float) -> Iterator[str]:
    # From a clone that is not installed, only this process's own path leads to the code.
    command, env = [*_PROGRAM, request], os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        assert process.stdout
        timer = threading.Timer(deadline - time.monotonic(), process.kill)
        timer.start()
        try:
            # A library may print too.
            yield from (line for line in process.stdout if line[0] + line[-2:] == "{}\n")
        finally:
            timer.cancel()
            process.kill()
