"""`create_dataset`: a user's own logs as a Minari data set."""

from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from repertory.actors.datasets.recording import require_free_id, write_dataset
from repertory.actors.datasets.tables import Columns, Names, StepTable
from repertory.actors.envs.copies import Copies, Purpose
from repertory.actors.envs.seeding import global_generators_restored
from repertory.config.loading import Config
from repertory.protos.support.errors import InputError
from repertory.protos.support.extras import require


def create_dataset(
    dataset_id: str,
    steps: Any,
    *,
    action_space: gym.Space | None = None,
    observation_space: gym.Space | None = None,
    env: Any = None,
    truncate: bool = False,
    **columns: Names,
) -> Path:
    """Writes logged steps into Minari's local store, and returns the data set's folder.

    `steps` is a pandas DataFrame or a mapping of arrays, with a row for each step. Its columns are
    `observation`, `action` and `reward`, and any of `terminated`, `truncated`, `next_observation`,
    `action_mask`, `episode` and `time`. A keyword of that name gives another column, or several:
    `observation=["level", "flow"]`.

    `env` supplies the spaces, and is what runs are evaluated on. Without it, `action_space` is
    needed. A gap or a missing end raises `InputError`, unless `truncate` cuts the episode there.
    """
    require("minari", "h5py")
    for name in columns.keys() - set(Columns._fields):
        raise InputError(f"a step has no {name}. Its parts are: {', '.join(Columns._fields)}")
    named: Any = columns
    folder, table = require_free_id(dataset_id), StepTable(steps, Columns(**named))
    if settings := Config(env=env).env if env else None:
        rng = np.random.default_rng(0)
        with global_generators_restored(), closing(Copies(settings, 1, rng, Purpose())) as copies:
            observation_space, action_space = copies.observation_space, copies.action_space
    if action_space is None:
        raise InputError(
            "logs do not tell what actions are allowed: give action_space, such as "
            "gymnasium.spaces.Box(-1, 1, (2,)), or env"
        )
    spaces = observation_space or table.observation_space(), action_space
    write_dataset(dataset_id, spaces, settings, [table.episodes(*spaces, truncate)], "logged steps")
    return folder
