"""Turns a Minari data set into transitions, by the same encoding and adder as an actor's steps."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from repertory.actors.adders import Adder
from repertory.actors.envs.action_codec import ActionCodec
from repertory.actors.envs.dm_adapter import DISCOUNT
from repertory.actors.envs.encoding import FrameStack
from repertory.actors.envs.environments import Step
from repertory.actors.envs.episodes import task_code
from repertory.actors.envs.notes import task_of
from repertory.actors.envs.observer import Observer, item_of
from repertory.actors.envs.simulator import EXECUTED_ACTION
from repertory.actors.envs.spaces import describe
from repertory.actors.settings import EnvSettings
from repertory.protos.data import Rows
from repertory.protos.spec import TASK, EnvSpec, MaskSource
from repertory.protos.support.errors import InputError, warn_once
from repertory.protos.support.extras import missing_extra, require
from repertory.protos.wording import differences

# Where a data set keeps a mask that its environment gives by a method.
RECORDED_MASK = "action_mask"
# The entry in a data set's metadata that `repertory record` adds.
ORIGIN = "repertory"
# What Minari, h5py and Arrow raise for files that they cannot read.
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, AssertionError)


class Dataset:
    """A Minari data set. `name` is its folder, or else its id in Minari's local store."""

    def __init__(self, name: str, settings: EnvSettings, spec: EnvSpec) -> None:
        self._source = _open(name)
        self.steps = int(self._source.total_steps)
        if not self.steps:
            raise InputError("it holds no steps")
        space = self._source.observation_space
        found = describe(space, self._source.action_space, settings)
        # An episode of a data set is one agent's.
        if changes := list(differences(found, spec.model_copy(update={"is_multi_agent": False}))):
            raise InputError(f"its spaces differ from the environment's: {'; '.join(changes[:6])}")
        _check_origin(name, self._source, settings)
        if spec.mask and spec.mask.place == "method":
            spec = spec.model_copy(update={"mask": MaskSource(place="info", path=(RECORDED_MASK,))})
        elif not spec.mask:
            settings = settings.model_copy(update={"action_masks": False})
        self._observer = Observer(spec, space, settings, is_looking=False)
        self._codec = ActionCodec(spec.actions)
        self._frame_stack, self._task_key = spec.frame_stack, settings.task_key

    def rows(self, adder: Adder) -> Iterator[Rows]:
        """Those of each episode. `adder` is for one stream."""
        for index in range(len(self._source)):
            try:
                for step in self._steps(self._source[index]):
                    adder.add(step)
            except (InputError, *_UNREADABLE) as error:
                raise InputError(f"in episode {index}, {error}") from None
            if rows := adder.take(drain=True):
                yield rows

    def _steps(self, episode: Any) -> Iterator[Step]:
        count = len(episode)
        # An episode has one more observation than steps. Some leave out the first `info`.
        by_key = (episode.infos or {}).items()
        infos = {
            key: [None, *own] if len(own) == count and not isinstance(own, dict) else own
            for key, own in by_key
        }
        each_info = [item_of(infos, time, count + 1) for time in range(count + 1)]
        observed = [
            self._observer.read(
                item_of(episode.observations, time, count + 1), info, None, time == count
            )
            for time, info in enumerate(each_info)
        ]
        frames, rewards = self._observer.encode(observed), np.asarray(episode.rewards, np.float64)
        if not all(np.isfinite(values).all() for values in (rewards, *frames.values())):
            raise InputError("an observation or a reward is NaN or infinite")
        yes, no = np.array([[True], [False]])
        stack = FrameStack(self._frame_stack)
        code = self._task_key and task_code(task_of(each_info, self._task_key))
        task = {TASK: np.full((1, 1), code, np.float32)} if self._task_key else {}
        obs = stack.push({name: part[:1] for name, part in frames.items()}, yes)
        for time, info in enumerate(each_info[1:]):
            next_obs = stack.push({name: part[[time + 1]] for name, part in frames.items()}, no)
            executed = info.get(EXECUTED_ACTION)
            action = item_of(episode.actions, time, count) if executed is None else executed
            continuation = 0.0 if episode.terminations[time] else info.get(DISCOUNT, 1.0)
            yield Step(
                obs | task,
                self._codec.encode(action),
                rewards[time].reshape(1),
                np.array([continuation], np.float64),
                next_obs | task,
                valid=yes,
                last=yes if time == count - 1 else no,
                dropped=no,
            )
            obs = next_obs


def origin_of(settings: EnvSettings) -> dict[str, Any]:
    """What a data set is told of its environment. Data sets are shared, and arguments may hold
    passwords, so their digest is too short to give one away."""
    arguments = settings.model_dump(mode="json", include={"kwargs", "wrappers"})
    digest = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:4]
    return {"id": settings.id, "action_repeat": settings.action_repeat, "arguments": digest}


def _check_origin(name: str, source: Any, settings: EnvSettings) -> None:
    """Steps of another length can never be right. Another variant of the task may be meant."""
    own = origin_of(settings)
    theirs = source.storage.metadata.get(ORIGIN) or _origin_by_spec(source.env_spec, settings)
    if (repeat := theirs.get("action_repeat")) not in (None, settings.action_repeat):
        raise InputError(
            f"it was recorded with env.action_repeat {repeat}, and this run has "
            f"{settings.action_repeat}, so its steps have other dynamics and rewards"
        )
    if repeat is None and settings.action_repeat > 1:
        warn_once(
            f"The data set {name} does not say how often its actions were repeated. It must "
            f"match env.action_repeat, which is {settings.action_repeat}"
        )
    if theirs.get("id", own["id"]) != own["id"]:
        warn_once(f"The data set {name} is of {theirs['id']}, and this run trains on {own['id']}")
    elif theirs.get("arguments", own["arguments"]) != own["arguments"]:
        warn_once(f"The data set {name} was recorded with other env.kwargs or env.wrappers")


def _origin_by_spec(env_spec: Any, settings: EnvSettings) -> dict[str, Any]:
    """Of a data set that Minari's own collector wrote. Without wrappers it repeated no action."""
    if env_spec is None:
        return {}
    origin = {} if env_spec.additional_wrappers else {"action_repeat": 1}
    has_ours = all(env_spec.kwargs.get(key) == value for key, value in settings.kwargs.items())
    own_id = settings.id if settings.id.endswith(env_spec.id) else env_spec.id
    return origin | {"id": own_id} | ({} if has_ours else {"arguments": None})


def _open(name: str) -> Any:
    require("minari")
    import minari
    from minari.storage import get_dataset_path

    folder = Path(name).expanduser()
    folder = folder if folder.is_dir() else get_dataset_path(name)
    if not folder.is_dir():
        raise InputError(
            f"it is not a folder, nor in Minari's store at {get_dataset_path()}. `minari download` "
            "fetches a public data set"
        )
    try:
        return minari.MinariDataset(folder / "data" if (folder / "data").is_dir() else folder)
    except ImportError as error:
        raise missing_extra(error) from None
    except _UNREADABLE as error:
        raise InputError(f"Minari cannot read it: {error}") from None
