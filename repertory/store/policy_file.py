"""A policy file: all that is needed to act. It is deployed and shared, so it holds no kwargs of
the environment or its wrappers, where keys and passwords go."""

from dataclasses import dataclass, field
from pathlib import Path

from repertory.actors.settings import EnvSettings, Training
from repertory.learner.algorithms import find_entry
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.data import Weights
from repertory.protos.spec import EnvSpec
from repertory.store import migrate
from repertory.store.archive import DamagedFileError, read_archive, write_archive


@dataclass(frozen=True)
class StoredPolicy:
    env: EnvSettings
    spec: EnvSpec
    algo: AlgorithmSettings
    weights: Weights
    eval_return: float | None = None
    # What made it the best, in a run without an evaluator.
    training_return: float | None = None
    training: Training = field(default_factory=Training)
    # The one that wrote it. The run's `changes.jsonl` leads from there to its arguments.
    invocation: int = 0
    # Those of `kwargs` and `wrappers` in `env` that are without arguments that training had.
    lacking: frozenset[str] = frozenset()
    # What made it the best, in a game that has no opponent of the user's.
    rating: float | None = None


def write_policy(path: Path, policy: StoredPolicy) -> None:
    env = policy.env.model_dump(mode="json")
    bare = env | {
        "kwargs": {},
        "wrappers": [{"id": each["id"], "kwargs": {}} for each in env["wrappers"]],
    }
    header = {
        "env": bare,
        "lacking": sorted(policy.lacking | {key for key in env if bare[key] != env[key]}),
        "training": policy.training[:2],
        "tasks": policy.training.tasks,
        "invocation": policy.invocation,
        "spec": policy.spec.model_dump(mode="json"),
        "algo": policy.algo.model_dump(mode="json"),
        "version": policy.weights.version,
        "updates": policy.weights.updates,
        "eval_return": policy.eval_return,
        "training_return": policy.training_return,
        "rating": policy.rating,
    }
    write_archive(path, "policy", header, policy.weights.arrays)


def read_policy(path: Path) -> StoredPolicy:
    header, arrays = read_archive(path, "policy")
    try:
        env = EnvSettings(**migrate.policy_env(header["env"]))
        actors, envs_each = map(int, migrate.policy_training(header))
        return StoredPolicy(
            env,
            EnvSpec(**header["spec"]),
            find_entry(header["algo"]["name"]).Settings(**header["algo"]),
            Weights(int(header["version"]), int(header["updates"]), arrays),
            None if header["eval_return"] is None else float(header["eval_return"]),
            header.get("training_return"),
            Training(actors, envs_each, tuple(map(str, header.get("tasks", ())))),
            int(header.get("invocation", 0)),
            frozenset(header.get("lacking", ())),
            header.get("rating"),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(path, error) from None
