"""Applies every check to a case, or to a run's files."""

import os
from collections.abc import Callable

from repertory.config.files import read_config
from repertory.control.client import RunClient
from repertory.diagnosis import learning, spending
from repertory.diagnosis.case import Case, Finding
from repertory.diagnosis.history import History
from repertory.store.journal import read_journal

# Causes come before their symptoms. Each has the name of its finding.
CHECKS: tuple[Callable[[Case], Finding | None], ...] = (
    learning.diverged,
    learning.still_inputs,
    spending.long_warmup,
    spending.few_updates,
    learning.still_weights,
    learning.no_reward,
    learning.runaway_values,
    learning.ending_early,
    learning.collapsed,
    learning.saturated,
    learning.wrong_values,
    spending.costly_evaluation,
    spending.wrong_bottleneck,
    learning.no_better_than_random,
)


def findings_of(case: Case) -> list[Finding]:
    checks = CHECKS if case.history.progress and case.settings else ()
    return [finding for check in checks if (finding := check(case))]


def diagnose(run: str | os.PathLike[str] | RunClient) -> list[Finding]:
    """What is wrong with a live run or an ended one, the likeliest cause first. `run` is its
    directory, or HOST:PORT."""
    client = run if isinstance(run, RunClient) else RunClient(os.fspath(run))
    summary, directory = client.status(), client.directory
    if directory is None or not directory.holds_a_run():
        return [Finding(**each) for each in summary.get("findings", ())]
    history, settings = History(read_journal(directory.journal)), read_config(directory.config)
    return findings_of(Case(history, settings.values, summary["status"], summary["reason"]))
