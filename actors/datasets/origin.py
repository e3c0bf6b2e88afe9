"""Where a Minari data set is kept, and which environment it came from."""

import hashlib
import json
from pathlib import Path
from typing import Any

import gymnasium as gym

from repertory.actors.envs.factory import locate
from repertory.actors.settings import REMOTE, EnvSettings
from repertory.protos.support.arguments import code_named_in
from repertory.protos.support.errors import InputError, warn_once
from repertory.protos.support.extras import missing_extra, require

# The entry in a data set's metadata that Repertory adds.
ORIGIN = "repertory"
# What Minari, h5py and Arrow raise for files that they cannot read.
UNREADABLE = (OSError, ValueError, KeyError, TypeError, AssertionError)


def origin_of(settings: EnvSettings) -> dict[str, Any]:
    """What a data set is told of its environment. Data sets are shared, and arguments may hold
    passwords, so their digest is too short to give one away."""
    arguments = settings.model_dump(mode="json", include={"kwargs", "wrappers"})
    digest = hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()[:4]
    return {"id": settings.id, "action_repeat": settings.action_repeat, "arguments": digest}


def env_of(name: str) -> dict[str, Any]:
    """The `env` settings that rebuild the data set's environment, or else those of none."""
    try:
        source = open_dataset(name)
    except InputError as error:
        raise InputError(f"offline.datasets: {name}: {error}") from None
    origin, spec = source.storage.metadata.get(ORIGIN), source.env_spec
    if not (origin or spec):
        return {"id": REMOTE}
    try:
        return _env_by_origin(origin) if origin else _env_by_spec(spec)
    except InputError as error:
        warn_once(f"{name} gives no environment to evaluate on: {error}. Name one with --env")
        return {"id": REMOTE}


def _env_by_origin(origin: dict[str, Any]) -> dict[str, Any]:
    env = {"id": _known_id(str(origin.get("id")))}
    if origin.get("arguments") != origin_of(EnvSettings(**env))["arguments"]:
        raise InputError(f"it does not hold the env.kwargs or env.wrappers of its {env['id']}")
    return env | {"action_repeat": origin.get("action_repeat", 1)}


def _env_by_spec(spec: Any) -> dict[str, Any]:
    """Of a data set that Minari's own collector wrote."""
    if _known_id(spec.id) not in gym.registry or spec.additional_wrappers:
        raise InputError(f"its {spec.id} had wrappers, or is not registered")
    usual = gym.spec(spec.id)
    kwargs = {
        k: v for k, v in spec.kwargs.items() if k != "render_mode" and usual.kwargs.get(k) != v
    }
    if any(code_named_in([kwargs])):
        raise InputError("its arguments name code, which a data set may not run")
    limit = spec.max_episode_steps if spec.max_episode_steps != usual.max_episode_steps else None
    return {"id": spec.id, "kwargs": kwargs, "max_episode_steps": limit}


def _known_id(env_id: str) -> str:
    if ":" in env_id:
        raise InputError(f"{env_id} would import a module, which a data set may not ask for")
    locate(env_id)
    return env_id


def check_origin(name: str, source: Any, settings: EnvSettings) -> None:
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


def open_dataset(name: str) -> Any:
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
    except UNREADABLE as error:
        raise InputError(f"Minari cannot read it: {error}") from None
