"""A policy with all that is needed to run it."""

from dataclasses import dataclass
from pathlib import Path

from repertory.actors.settings import EnvSettings
from repertory.learner.algorithms import find_entry
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.data import Weights
from repertory.protos.spec import EnvSpec
from repertory.store.archive import NEWEST_FORMATS, DamagedFileError, read_archive, write_archive
from repertory.store.migrate_settings import lift_policy_env


@dataclass(frozen=True)
class StoredPolicy:
    env: EnvSettings
    spec: EnvSpec
    algo: AlgorithmSettings
    weights: Weights
    eval_return: float | None = None
    # What made it the best, in a run without an evaluator.
    training_return: float | None = None


def write_policy(path: Path, policy: StoredPolicy) -> None:
    header = {
        "env": policy.env.model_dump(mode="json"),
        "spec": policy.spec.model_dump(mode="json"),
        "algo": policy.algo.model_dump(mode="json"),
        "version": policy.weights.version,
        "updates": policy.weights.updates,
        "eval_return": policy.eval_return,
        "training_return": policy.training_return,
    }
    write_archive(path, "policy", header, policy.weights.arrays, NEWEST_FORMATS["policy"])


def read_policy(path: Path) -> StoredPolicy:
    header, arrays = read_archive(path, "policy")
    try:
        return StoredPolicy(
            EnvSettings(**lift_policy_env(header["env"])),
            EnvSpec(**header["spec"]),
            find_entry(header["algo"]["name"]).Settings(**header["algo"]),
            Weights(int(header["version"]), int(header["updates"]), arrays),
            None if header["eval_return"] is None else float(header["eval_return"]),
            header.get("training_return"),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(path, error) from None
