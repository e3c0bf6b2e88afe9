"""What an invocation starts from: its own run with `--resume`, or another with `--init-from`."""

import logging
import reprlib
from dataclasses import dataclass, field
from typing import Any

from repertory.config.changes import check_warm_start
from repertory.config.defaults import SHAPING
from repertory.config.schema import Config
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.data import Arrays
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError
from repertory.protos.wording import bound_differences, differences, require_same_spaces
from repertory.store.archive import DamagedFileError
from repertory.store.checkpoints import Checkpoint, Totals, latest_checkpoint
from repertory.store.contents import SUMMARY
from repertory.store.directory import RunDirectory, anchor
from repertory.store.env_changes import Changes, find_changes
from repertory.store.policy_file import StoredPolicy, read_policy
from repertory.store.replay_manifest import find_manifest

logger = logging.getLogger(__name__)

_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxstring, _BRIEFLY.maxdict, _BRIEFLY.maxlist = 120, 20, 20


@dataclass(frozen=True)
class StoredState:
    """Stored state. For a new run from scratch, all of it is empty."""

    totals: Totals = field(default_factory=Totals)
    spec: EnvSpec | None = None
    snapshot: Arrays | None = None
    # Another run's snapshot, of which only the networks are taken.
    initial_networks: Arrays | None = None
    best_return: float | None = None
    changes: Changes = field(default_factory=dict)
    # The settings that go with those networks, where the user has given none.
    inherited: dict[str, dict[str, Any]] = field(default_factory=dict)
    best_training_return: float | None = None

    def adapt(self, config: Config) -> Config:
        return config.replace(**self.inherited) if self.inherited else config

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


def restore(config: Config, directory: RunDirectory) -> StoredState:
    if config.run.resume and (checkpoint := latest_checkpoint(directory.checkpoints)):
        return _resumed(config, directory, checkpoint)
    if config.run.init_from is not None:
        return _warm_started(config, RunDirectory(anchor(config.run.init_from)))
    return StoredState()


def _resumed(config: Config, directory: RunDirectory, checkpoint: Checkpoint) -> StoredState:
    totals = checkpoint.totals
    logger.info(f"Resuming at {totals.env_steps:,} env steps and {totals.updates:,} updates")
    totals.wall_s = _time_reached(directory, totals)
    if find_manifest(directory.checkpoints) is None and not config.replay.addresses:
        logger.warning("No replay was saved: the current policy will refill it first")
    changes = find_changes(directory, config)
    for key, (old, new) in changes.items():
        logger.warning(
            "%s changes from %s to %s. Replay keeps its earlier rows, and best.safetensors starts "
            "afresh beside the earlier best",
            key,
            _BRIEFLY.repr(old),
            _BRIEFLY.repr(new),
        )
    if changes:
        totals.eval_return, totals.success_rate, totals.eval_info = None, None, {}
    best = None if changes else _best_policy(directory)
    return StoredState(
        totals,
        checkpoint.spec,
        checkpoint.learner,
        best_return=best.eval_return if best else None,
        changes=changes,
        best_training_return=best.training_return if best else None,
    )


def _time_reached(directory: RunDirectory, totals: Totals) -> float:
    """A run goes on recording after its last checkpoint. Unless training was lost, those records
    stand, so time must not go back behind them."""
    last = directory.contents().read_json(SUMMARY)
    is_whole = (last.get("env_steps"), last.get("updates")) == (totals.env_steps, totals.updates)
    return max(totals.wall_s, last.get("wall_s", 0.0)) if is_whole else totals.wall_s


def _warm_started(config: Config, source: RunDirectory) -> StoredState:
    if (checkpoint := latest_checkpoint(source.checkpoints)) is None:
        raise InputError(f"--init-from: {source.path} holds no checkpoint")
    inherited: dict[str, dict[str, Any]] = {}
    is_legacy = checkpoint.spec.images and not checkpoint.spec.pads_images
    if is_legacy and "legacy_reading" not in config.given()["env"]:
        inherited["env"] = {"legacy_reading": True}
    try:
        stored = read_policy(source.policy)
    except InputError as error:
        logger.warning("--init-from: only the networks' shapes can be checked: %s", error)
    else:
        inherited["algo"] = _inherited_shape(config, stored.algo)
        check_warm_start(config.replace(**inherited), stored.env, stored.algo)
    return StoredState(
        spec=checkpoint.spec, initial_networks=checkpoint.learner, inherited=inherited
    )


def _inherited_shape(config: Config, stored: AlgorithmSettings) -> dict[str, Any]:
    """The source's choices, which those for another task or machine may not match."""
    is_unnamed = config.algo.name == "auto"
    shape: dict[str, Any] = {"name": stored.name} if is_unnamed else {}
    if config.run.defaults != "plain" and (is_unnamed or type(config.algo) is type(stored)):
        shape |= stored.model_dump(include=set(SHAPING) - set(config.given().get("algo", ())))
    return shape


def _best_policy(directory: RunDirectory) -> StoredPolicy | None:
    try:
        return read_policy(directory.best) if directory.best.exists() else None
    except DamagedFileError as error:
        logger.warning("%s. The next evaluation will replace it", error)
        return None
