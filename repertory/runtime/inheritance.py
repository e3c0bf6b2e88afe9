"""What an invocation takes over: from its own run with `--resume`, or with `--init-from`."""

import logging
from dataclasses import dataclass, field

from protos.data import Arrays
from protos.errors import InputError
from protos.spec import EnvSpec
from repertory.config.changes import check_warm_start
from repertory.config.schema import Config
from repertory.runtime.plan import require_same_spaces
from repertory.store.archive import DamagedFileError
from repertory.store.checkpoints import Totals, latest_checkpoint
from repertory.store.directory import RunDirectory, anchor
from repertory.store.policy_file import read_policy
from repertory.store.replay_manifest import find_manifest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inheritance:
    totals: Totals = field(default_factory=Totals)
    spec: EnvSpec | None = None
    snapshot: Arrays | None = None
    donor: Arrays | None = None
    best_return: float | None = None

    def check_spaces(self, spec: EnvSpec) -> None:
        if self.spec is not None:
            require_same_spaces(spec, self.spec, "the stored run")


def resumed(config: Config, directory: RunDirectory) -> Inheritance | None:
    """From the run's latest checkpoint, if it has one."""
    if (checkpoint := latest_checkpoint(directory.checkpoints)) is None:
        return None
    totals = checkpoint.totals
    logger.info(f"Resuming at {totals.env_steps:,} env steps and {totals.updates:,} updates")
    if find_manifest(directory.checkpoints) is None and not config.replay.addresses:
        logger.warning("No replay was saved: the current policy will refill it first")
    best_return = _best_return(directory)
    return Inheritance(totals, checkpoint.spec, checkpoint.learner, best_return=best_return)


def started(config: Config) -> Inheritance:
    """Of a new run: nothing, or another run's networks."""
    if config.run.init_from is None:
        return Inheritance()
    source = RunDirectory(anchor(config.run.init_from))
    if (checkpoint := latest_checkpoint(source.checkpoints)) is None:
        raise InputError(f"--init-from: {source.path} holds no checkpoint")
    try:
        stored = read_policy(source.policy)
    except InputError as error:
        logger.warning("--init-from: only the networks' shapes can be checked: %s", error)
    else:
        check_warm_start(config, stored.env, stored.algo, stored.spec)
    return Inheritance(donor=checkpoint.learner)


def _best_return(directory: RunDirectory) -> float | None:
    try:
        return read_policy(directory.best).eval_return if directory.best.exists() else None
    except DamagedFileError as error:
        logger.warning("%s. The next evaluation will replace it", error)
        return None
