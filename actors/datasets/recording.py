"""Plays episodes with a policy, and writes them as a Minari data set."""

import warnings
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from repertory.actors.datasets.origin import ORIGIN, origin_of
from repertory.actors.datasets.reading import RECORDED_MASK
from repertory.actors.envs import calls, masks
from repertory.actors.envs.dm_adapter import DISCOUNT
from repertory.actors.envs.infos import read_success
from repertory.actors.envs.simulator import EXECUTED_ACTION
from repertory.actors.settings import EnvSettings
from repertory.protos.spec import EnvSpec
from repertory.protos.support.errors import InputError


class RawPolicy(Protocol):
    def act(self, obs: Any, mask: Any = None) -> Any: ...

    def reset(self) -> None: ...


def play_episode(env: gym.Env, spec: EnvSpec, policy: RawPolicy, seed: int, max_steps: int) -> Any:
    """→ an `EpisodeBuffer`. It holds the actions that were executed."""
    from minari.data_collector import EpisodeBuffer

    policy.reset()
    obs, info = calls.reset(env, seed=seed)
    observations, rewards, notes = [], [], []
    actions: list[Any] = []
    terminated = truncated = False
    while True:
        mask = masks.fetch_mask(spec.mask, obs, info, env) if spec.mask else None
        observations.append(deepcopy(obs))
        notes.append(_noted(spec, info, mask))
        if terminated or truncated or len(actions) == max_steps:
            break
        action = policy.act(obs, mask)
        obs, reward, terminated, truncated, info = calls.step(env, deepcopy(action))
        executed = info.get(EXECUTED_ACTION)
        actions.append(action if executed is None else deepcopy(executed))
        rewards.append(float(calls.as_number(reward, "the reward")))
    before = [False] * (len(actions) - 1)
    return EpisodeBuffer(
        seed=seed,
        observations=_stacked(env.observation_space, observations),
        actions=_stacked(env.action_space, actions),
        rewards=rewards,
        terminations=[*before, bool(terminated)],
        truncations=[*before, bool(truncated or not terminated)],
        infos={key: np.array([each[key] for each in notes]) for key in notes[0]},
    )


def require_free_id(dataset_id: str) -> Path:
    """Returns the folder that it will take."""
    from minari.dataset.minari_dataset import parse_dataset_id
    from minari.storage import get_dataset_path

    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise InputError(
            f"{dataset_id!r} is not a Minari id. Write NAME-v0, or NAMESPACE/NAME-v0"
        ) from None
    if (folder := get_dataset_path(dataset_id)).exists():
        raise InputError(f"the data set {dataset_id} exists, in {folder}. Give a new version")
    return folder


def write_dataset(
    dataset_id: str,
    spaces: tuple[gym.Space, gym.Space],
    settings: EnvSettings | None,
    batches: Iterable[list[Any]],
    about: str,
) -> None:
    """A batch of episodes at a time, so that an interruption leaves a sound, shorter data set."""
    import minari

    dataset = None
    for episodes in batches:
        if dataset is not None:
            dataset.update_dataset_from_buffer(episodes)
            continue
        with warnings.catch_warnings(action="ignore"):  # They ask for an author and a link.
            dataset = minari.create_dataset_from_buffers(
                dataset_id,
                episodes,
                observation_space=spaces[0],
                action_space=spaces[1],
                description=about,
                jpeg_encoding=False,
            )
        if settings:
            dataset.storage.update_metadata({ORIGIN: origin_of(settings)})


def _noted(spec: EnvSpec, info: Any, mask: Any) -> dict[str, Any]:
    """Minari wants the same keys at every step, which an environment's own `info` seldom has."""
    noted: dict[str, Any] = {DISCOUNT: float(info.get(DISCOUNT, 1))}
    noted["is_success"] = bool(read_success([info]))
    if (source := spec.mask) and source.place != "obs":
        key = RECORDED_MASK if source.place == "method" else str(source.path[0])
        noted[key] = masks.flatten_mask(mask, spec.actions, source.name).astype(np.int8)
    return noted


def _stacked(space: gym.Space, items: list[Any]) -> Any:
    empty: Any = create_empty_array(space, len(items))
    return concatenate(space, items, empty)
