"""Sets `env.attributes` on environments, as Gymnasium's `set_wrapper_attr` does."""

import inspect
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from repertory.actors.envs.wrappers import layers
from repertory.protos.spec import AttributeKind
from repertory.protos.support import arguments
from repertory.protos.support.errors import InputError, nearest

SETTING = "env.attributes"


class Attributes:
    """Those of some environments. One that is no longer given gets its first value back."""

    def __init__(self, envs: list[Any]) -> None:
        self._holders = [holder for env in envs for holder in _holders(env)]
        self._given: dict[str, Any] = {}
        self._first: dict[str, list[Any]] = {}

    def set(self, given: Mapping[str, Any]) -> None:
        for name in self._given.keys() - given.keys():
            for holder, first in zip(self._holders, self._first.pop(name), strict=True):
                _set(holder, name, first)
        for name, value in given.items():
            if name not in self._first:
                self._first[name] = [_get(holder, name) for holder in self._holders]
            elif self._given[name] == value:  # The environment may have moved it on since.
                continue
            for holder, first in zip(self._holders, self._first[name], strict=True):
                own = arguments.decode(value, SETTING)
                is_array = isinstance(first, np.ndarray) and isinstance(own, list)
                _set(holder, name, np.array(own) if is_array else own)
        self._given = dict(given)

    def kinds(self) -> dict[str, AttributeKind] | None:
        """Of all that can be set, without running any property. None where they are elsewhere."""
        if isinstance(getattr(first := self._holders[0], "unwrapped", None), AsyncVectorEnv):
            return None
        given: dict[str, AttributeKind] = dict.fromkeys(self._given, "other")
        return given | dict(_settable(first))


def _holders(env: Any) -> list[Any]:
    """Each copy of a `SyncVectorEnv` is one, beside the wrappers around them all."""
    core = getattr(env, "unwrapped", env)
    return [_Within(env, each) for each in core.envs] if isinstance(core, SyncVectorEnv) else [env]


class _Within:
    def __init__(self, batch: Any, copy: Any) -> None:
        around = list(layers(batch))
        self.layers = [*around[: around.index(batch.unwrapped) + 1], *layers(copy)]


def _layers(holder: Any) -> list[Any]:
    """The outermost first."""
    if isinstance(holder, _Within):
        return holder.layers
    found = list(layers(holder))
    # Libraries other than Gymnasium have wrappers too, and adapters hold what they adapt.
    inner = getattr(found[-1], "unwrapped", None), vars(found[-1]).get("_env")
    return found + [each for each in inner if each is not None and each is not found[-1]]


def _owner(holder: Any, name: str) -> Any:
    """A wrapper that only passes lookups on would hide the attribute, and so comes last."""
    every, absent = _layers(holder), object()
    having = (each for each in every if inspect.getattr_static(each, name, absent) is not absent)
    passing = (each for each in reversed(every) if hasattr(each, name))
    return next(having, None) or next(passing, None)


def _get(holder: Any, name: str) -> Any:
    if (owner := _owner(holder, name)) is not None:
        return getattr(owner, name)
    if isinstance(core := getattr(holder, "unwrapped", None), AsyncVectorEnv) and all(
        core.call("has_wrapper_attr", name)
    ):
        return core.get_attr(name)[0]
    near = nearest(name, dict(_settable(holder)))
    raise InputError(
        f"{SETTING}: the environment has no {name}" + f". Did you mean {near}?" * bool(near)
    )


def _set(holder: Any, name: str, value: Any) -> None:
    try:
        if (owner := _owner(holder, name)) is not None:
            setattr(owner, name, value)
        else:
            holder.unwrapped.set_attr(name, [value] * holder.num_envs)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{SETTING}: setting {name} raised {error!r}") from None


def _settable(holder: Any) -> Iterator[tuple[str, AttributeKind]]:
    """The outermost last, since it counts."""
    for layer in reversed(_layers(holder)):
        for name, value in inspect.getmembers_static(layer):
            is_read_only = isinstance(value, property) and value.fset is None
            if not (name.startswith("__") or is_read_only or inspect.isroutine(value)):
                yield name, _kind(value)


def _kind(value: Any) -> AttributeKind:
    if isinstance(value, Number | np.bool_):
        return "number"
    if isinstance(value, list | tuple | np.ndarray):
        return "list"
    return "text" if isinstance(value, str) else "other"
