"""Sets aside what an invocation would otherwise overwrite, without having replaced it."""

from pathlib import Path
from typing import Any

from repertory.store.archive import DamagedFileError, read_archive
from repertory.store.directory import RunDirectory
from repertory.store.policy_series import PolicySeries


def clear_the_way(directory: RunDirectory) -> None:
    """For when the input has been accepted. It reads first, so a failing disk changes nothing."""
    damaged = []

    def header(path: Path, kind: str) -> dict[str, Any]:
        try:
            return read_archive(path, kind)[0] if path.exists() else {}
        except DamagedFileError:
            damaged.append(path)
            return {}

    newest_first = (directory.path / name for name in directory.contents().checkpoints()[::-1])
    resumed = next(filter(None, (header(path, "checkpoint") for path in newest_first)), None)
    totals = resumed["totals"] if resumed else {"env_steps": -1, "updates": -1}
    is_ahead = header(directory.policy, "policy").get("updates", -1) > totals["updates"]
    header(directory.best, "policy")
    header(directory.demos, "demos")
    directory.set_aside(damaged, "damaged")

    later = PolicySeries(directory.checkpoints).after(totals["env_steps"])
    if not resumed:
        directory.set_aside([directory.best, *later], "from a start that reached no checkpoint")
    elif is_ahead or damaged:
        policies = [directory.policy, *later] if is_ahead else later
        directory.set_aside(policies, "newer than the checkpoint that the run goes on from")
    else:
        for path in later:  # A resume undoes the steps since the last checkpoint.
            path.unlink()
