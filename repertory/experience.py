"""What a run has played, as data: its episodes, and the transitions of its replay buffer."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.encoding import decode_observations
from repertory.actors.envs.episodes import join_columns, task_code
from repertory.learner.sizes import sequence_layout
from repertory.protos.data import Rows
from repertory.protos.rows import by_role
from repertory.protos.spec import MASK, TASK
from repertory.protos.support.errors import InputError
from repertory.store.directory import RunDirectory
from repertory.store.episode_log import read_blocks
from repertory.store.policy_file import StoredPolicy, read_policy
from repertory.store.replay_files import read_batches, read_manifest

_KINDS = {"env_steps": int, "wall_s": float, "phase": object, "return": float, "length": int}
_KINDS |= {"terminated": bool, "success": float, "task": object, "weight": float}


def load_episodes(run_dir: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The episodes of a run so far, as columns of one length that `pandas.DataFrame` takes.

    They are `env_steps`, `wall_s`, `phase` (`training` or `evaluation`), `return`, `length`,
    `terminated`, `success`, `task`, `weight`, and each of `env.info_keys` and `env.info_sums`.
    One of those whose name is taken is `info/KEY`.
    """
    blocks = [block for block in read_blocks(_directory(run_dir).episodes) if block.size]
    sizes = [block.size for block in blocks]

    def joined(is_text: bool) -> dict[str, np.ndarray]:
        parts = [
            {
                k.removeprefix("text/"): v
                for k, v in each.items()
                if k.startswith("text/") == is_text
            }
            for each in (block.columns for block in blocks)
        ]
        return join_columns([*parts], sizes, None if is_text else np.nan)

    found = {"task": np.full(sum(sizes), None)} | joined(is_text=False)
    for key, texts in joined(is_text=True).items():
        numbers = found[key] if key != TASK and key in found else np.full(len(texts), np.nan)
        is_number = ~np.isnan(numbers)
        texts[is_number] = numbers[is_number]
        found[key] = texts
    columns = {key: found.pop(key, np.zeros(0, kind)) for key, kind in _KINDS.items()}
    names = {key: key.removeprefix("info/") for key in found}
    return columns | {key if own in _KINDS else own: found[key] for key, own in names.items()}


def load_replay(run_dir: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """The last save of a run's replay buffer, a few megabytes at a time, in the task's own units.

    Each chunk has `obs`, `action`, `reward`, `discount` and `next_obs`, with a first axis of
    transitions. `reward` is the discounted sum of up to `algo.n_step`, and `discount` the factor on
    the value of `next_obs`. With memory they are sequences, with a second axis of time, the number
    of real `steps`, and no `next_obs`.
    """
    directory = _directory(run_dir)
    segments = [s for part in read_manifest(directory.checkpoints).parts for s in part.segments]
    if not segments:
        raise InputError(f"{directory.path} holds no saved replay buffer")
    policy = read_policy(directory.policy)
    return (_decoded(each.rows, policy) for each in read_batches(directory.checkpoints, segments))


def _directory(run_dir: str | os.PathLike[str]) -> RunDirectory:
    directory = RunDirectory(Path(run_dir).expanduser())
    if not directory.contents().is_ours():
        raise InputError(f"{directory.path} holds no run")
    return directory


def _decoded(rows: Rows, policy: StoredPolicy) -> dict[str, Any]:
    spec, fields = policy.spec, by_role(rows)
    layout, count = sequence_layout(spec, policy.algo), len(rows["reward"])
    axes = (count, layout.observations) if layout else (count,)
    chunk: dict[str, Any] = {
        key: fields[key] for key in ("reward", "discount", "steps") if key in fields
    }

    def timed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: timed(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(timed, value))
        value = value.reshape(*axes, *value.shape[1:])
        # Without the burn-in, step t goes with reward t.
        return value[:, layout.burn_in :] if layout else value

    for role in filter(fields.get, ("obs", "next_obs")):
        parts = {name: part.reshape(np.prod(axes), -1) for name, part in fields[role].items()}
        chunk[role] = timed(decode_observations(spec, parts))
        if MASK in parts:
            chunk[role.replace("obs", MASK)] = timed(parts[MASK].astype(bool))
    actions = fields["action"].reshape(np.prod(axes), -1)
    chunk["action"] = timed(ActionCodec(spec.actions).decode_batch(actions))
    if spec.has_tasks:
        names = {task_code(name): name for name in policy.training.tasks}
        codes = fields["obs"][TASK].reshape(count, -1)[:, -1].tolist()
        chunk[TASK] = np.array([names.get(code) for code in codes], object)
    return chunk
