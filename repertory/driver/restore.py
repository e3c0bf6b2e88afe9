"""What an invocation starts from: its own run with `--resume`, or another with `--init-from`."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from repertory.config.plan import Setup
from repertory.protos.data import Arrays
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError
from repertory.protos.wording import bound_differences, differences, require_same_spaces
from repertory.store.archive import DamagedFileError
from repertory.store.checkpoints import Checkpoint, PastPolicy, Totals, latest_checkpoint
from repertory.store.contents import SUMMARY
from repertory.store.directory import RunDirectory, anchor
from repertory.store.journal import read_journal
from repertory.store.policy_file import StoredPolicy, read_policy
from repertory.store.replay_files import read_manifest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredState:
    """The state that a run starts from. For a new run from scratch, all of it is empty."""

    totals: Totals = field(default_factory=Totals)
    spec: EnvSpec | None = None
    snapshot: Arrays | None = None
    # Another run's snapshot, of which only the networks are taken.
    initial_networks: Arrays | None = None
    best_return: float | None = None
    best_training_return: float | None = None
    records: Iterable[dict[str, float]] = ()
    pool: tuple[tuple[PastPolicy, Arrays], ...] = ()

    def check_spaces(self, spec: EnvSpec) -> None:
        if self.spec is None:
            return
        if self.initial_networks is None:
            require_same_spaces(spec, self.spec, "the stored run")
            if spec.mask != self.spec.mask:
                now, before = (
                    each.mask.name if each.mask else "none" for each in (spec, self.spec)
                )
                raise InputError(
                    f"the action mask is {now}, and that of the stored run is {before}"
                )
        elif changes := [*differences(spec, self.spec), *bound_differences(spec, self.spec)]:
            logger.warning(
                "--init-from: the networks were trained on other spaces, and may act wrongly at "
                "first: %s",
                "; ".join(changes[:10]),
            )


def restore(setup: Setup, directory: RunDirectory) -> StoredState:
    if setup.run.resume and (checkpoint := latest_checkpoint(directory.checkpoints)):
        return _resumed(setup, directory, checkpoint)
    if setup.run.init_from is not None:
        return _warm_started(RunDirectory(anchor(setup.run.init_from)))
    return StoredState()


def _resumed(setup: Setup, directory: RunDirectory, checkpoint: Checkpoint) -> StoredState:
    totals = checkpoint.totals
    logger.info(f"Resuming at {totals.env_steps:,} env steps and {totals.updates:,} updates")
    totals.wall_s = _time_reached(directory, totals)
    if not read_manifest(directory.checkpoints).files() and not setup.replay.addresses:
        logger.warning("No replay buffer was saved: the current policy will refill it first")
    best = _best_policy(directory)
    return StoredState(
        totals,
        checkpoint.spec,
        checkpoint.learner,
        best_return=(best.eval_return if best.rating is None else best.rating) if best else None,
        best_training_return=best.training_return if best else None,
        records=_records(directory, totals.wall_s),
        pool=checkpoint.pool,
    )


def _records(directory: RunDirectory, until_s: float) -> Iterator[dict[str, float]]:
    """Those of the journal that still stand. They are read when they are wanted."""
    yield from (
        each for each in read_journal(directory.journal) if each["wall_s"] <= until_s + 1e-3
    )


def _time_reached(directory: RunDirectory, totals: Totals) -> float:
    """A run goes on recording after its last checkpoint. Unless training was lost, those records
    stand, so time must not go back behind them."""
    last = directory.contents().read_json(SUMMARY)
    is_whole = (last.get("env_steps"), last.get("updates")) == (totals.env_steps, totals.updates)
    return max(totals.wall_s, last.get("wall_s", 0.0)) if is_whole else totals.wall_s


def _warm_started(source: RunDirectory) -> StoredState:
    if (checkpoint := latest_checkpoint(source.checkpoints)) is None:
        raise InputError(f"--init-from: {source.path} holds no checkpoint")
    return StoredState(spec=checkpoint.spec, initial_networks=checkpoint.learner)


def _best_policy(directory: RunDirectory) -> StoredPolicy | None:
    try:
        return read_policy(directory.best) if directory.best.exists() else None
    except DamagedFileError as error:
        logger.warning("%s. It is set aside", error)
        return None
