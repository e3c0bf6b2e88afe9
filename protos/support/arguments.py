"""Keyword arguments for users' code, such as `env.kwargs`, in a form that a config can hold.

What JSON lacks becomes a mapping with one of these keys, which a YAML file may use too:

    {$tuple: [84, 84]}
    {$code: "module:name"}                              a class, a function or another object
    {$call: "module:name", args: [...], kwargs: {...}}  what that call returns
    {$npy: TEXT}                                        a large array, as base64 of NumPy's format
"""

import ast
import base64
import dataclasses
import enum
import inspect
import io
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import PurePath
from typing import Any

import numpy as np

from repertory.protos.support import definitions
from repertory.protos.support.errors import InputError
from repertory.protos.support.references import find_callable

MAX_VALUES = 1_000_000
_MAX_LISTED_ELEMENTS = 64
# Each tag, and the type of what it holds.
_TAGS = {"$tuple": list, "$code": str, "$call": str, "$npy": str}
_SPACES = {
    "Box": ("low", "high", "shape", "dtype"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "dtype", "start"),
    "MultiBinary": ("n",),
    "Dict": ("spaces",),
    "Tuple": ("spaces",),
}


def encode(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """As plain data. What is plain data already stays as it is."""
    counter = itertools.count(1)

    def plain(value: Any) -> Any:
        if next(counter) > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values. Pass a NumPy array")
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind in (float, np.float64) and math.isfinite(value):
            return float(value)
        if kind is list:
            return [plain(item) for item in value]
        if kind is dict and all(type(key) is str for key in value):
            _check_tag(value)
            return {key: plain(item) for key, item in value.items()}
        return plain(_tagged(value))

    try:
        return {name: plain(value) for name, value in kwargs.items()}
    except RecursionError:
        raise ValueError("it contains itself") from None


def decode(data: Any, setting: str) -> Any:
    """Fresh Python values, which the callee may change."""
    if isinstance(data, list):
        return [decode(item, setting) for item in data]
    if not isinstance(data, dict):
        return data
    match _tag(data):
        case "$tuple":
            return tuple(decode(data["$tuple"], setting))
        case "$npy":
            try:
                return np.load(io.BytesIO(base64.b64decode(data["$npy"])), allow_pickle=False)
            except (EOFError, ValueError):
                raise InputError(f"{setting}: the array in $npy is damaged") from None
        case "$code":
            found = definitions.find(data["$code"])
            return find_callable(data["$code"], setting) if found is None else deepcopy(found)
        case "$call":
            args, kwargs = decode([data.get("args", []), data.get("kwargs", {})], setting)
            function = find_callable(data["$call"], setting)
            try:
                return function(*args, **kwargs)
            except (OSError, TypeError, ValueError) as error:
                raise InputError(f"{setting}: {data['$call']}: {error}") from None
    return {key: decode(item, setting) for key, item in data.items()}


def code_named_in(data: Any) -> Iterator[str]:
    if isinstance(data, dict) and (tag := _tag(data)) in ("$code", "$call"):
        yield data[tag]
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from code_named_in(item)


def for_call(function: Callable[..., Any], kwargs: dict[str, Any], setting: str) -> dict[str, Any]:
    """Decoded, and of the types that the parameters declare where YAML has no such type."""
    parameters = inspect.signature(function).parameters
    decoded = {name: decode(value, setting) for name, value in kwargs.items()}
    return {
        name: _as_declared(value, parameters[name], setting) if name in parameters else value
        for name, value in decoded.items()
    }


def _as_declared(value: Any, parameter: inspect.Parameter, setting: str) -> Any:
    is_annotated = parameter.annotation is not parameter.empty
    declared = str(parameter.annotation if is_annotated else type(parameter.default)).lower()
    if isinstance(value, str) and ":" in value and "callable" in declared and "str" not in declared:
        return find_callable(value, setting)
    if isinstance(value, str) and "tuple" in declared and "str" not in declared:
        with suppress(ValueError, SyntaxError):  # As typed in Python, such as (20, 22).
            value = ast.literal_eval(value)
    if not isinstance(value, list) or "list" in declared or "sequence" in declared:
        return value
    if "tuple" in declared:
        return tuple(value)
    return np.array(value) if "ndarray" in declared else value


def _tag(mapping: dict[str, Any]) -> str | None:
    return next((tag for tag in _TAGS if tag in mapping), None)


def _check_tag(mapping: dict[str, Any]) -> None:
    if (tag := _tag(mapping)) is None:
        return
    if not isinstance(mapping[tag], _TAGS[tag]):
        raise ValueError(f"{tag} takes a {_TAGS[tag].__name__}")
    if stray := mapping.keys() - ({tag, "args", "kwargs"} if tag == "$call" else {tag}):
        raise ValueError(f"{min(stray)} cannot stand beside {tag}")


def _tagged(value: Any) -> dict[str, Any]:
    """One level of it. Whatever has no plain description is sent by value, and never stored."""
    kind = type(value)
    if kind is tuple:
        return {"$tuple": list(value)}
    if kind is dict:
        return _call(dict, [[key, item] for key, item in value.items()])
    if kind in (set, frozenset):
        return _call(kind, sorted(value, key=repr))
    if kind is range:
        return _call(range, value.start, value.stop, value.step)
    if kind is bytes:
        return _call(base64.b64decode, base64.b64encode(value).decode())
    if kind in (float, complex) or isinstance(value, PurePath):
        return _call(kind, str(value))
    if isinstance(value, enum.Enum):
        return _call(kind, value.value)
    if isinstance(value, np.dtype) and not value.names:
        return _call(np.dtype, value.str)
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return _call(kind, value.item())
    if kind is np.ndarray and not value.dtype.hasobject:
        if 0 < value.size <= _MAX_LISTED_ELEMENTS and value.dtype.kind in "biuf":
            return _call(np.array, value.tolist(), value.dtype.name)
        np.save(file := io.BytesIO(), value)
        return {"$npy": base64.b64encode(file.getvalue()).decode()}
    if (names := _constructor_arguments(value)) is not None:
        return _call(kind, **{name: getattr(value, name) for name in names})
    if kind is defaultdict:
        return _call(kind, value.default_factory, dict(value))
    for base in (each for each in (dict, list, str, int, float) if isinstance(value, each)):
        with suppress(Exception):  # A subclass's constructor may take anything.
            again = kind(base(value))
            if again == value and getattr(again, "__dict__", {}) == getattr(value, "__dict__", {}):
                return _call(kind, base(value))
    return {"$code": definitions.reference_to(value)}


def _constructor_arguments(value: Any) -> tuple[str, ...] | None:
    """The attributes from which its class builds it again, where those are known."""
    kind = type(value)
    if kind.__module__.startswith("gymnasium.spaces."):
        return _SPACES.get(kind.__name__)
    if isinstance(value, tuple):
        return getattr(kind, "_fields", None)
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__post_init__"):
        names = tuple(field.name for field in dataclasses.fields(kind) if field.init)
        return names if getattr(value, "__dict__", {}).keys() <= set(names) else None
    return None


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    arguments = {"args": list(args)} if args else {"kwargs": kwargs}
    return {"$call": definitions.reference_to(function), **arguments}
