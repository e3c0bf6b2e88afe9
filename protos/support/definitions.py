"""Classes, functions and objects of a script or notebook, which no other process can import.

A config names one as `__main__:NAME`, and workers are sent it by value. It is never stored.
"""

import hashlib
import pickle
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle

from repertory.protos.support.errors import InputError

PREFIX = "__main__:"
_DEPTH = 8

_known: dict[str, Any] = {}
# A worker unpickles these on first use, since that imports whatever they need.
_received: dict[str, bytes] = {}


def reference_to(code: Any) -> str:
    """Its `module:name` if that can be imported. Otherwise a name by which `find` gives it."""
    module, name = getattr(code, "__module__", ""), getattr(code, "__qualname__", "")
    if module != "__main__" and _attribute(module, name) is code:
        return f"{module}:{name}"
    reference = PREFIX + (name if _attribute(module, name) is code else _made_up_name(code))
    _known[reference] = code
    return reference


def find(reference: str) -> Any:
    """What this process defines, was given or was sent under this name, if anything."""
    if reference in _received:
        _known[reference] = cloudpickle.loads(_received[reference])
        del _received[reference]
    if reference not in _known and reference.startswith(PREFIX):
        return _attribute("__main__", reference.removeprefix(PREFIX))
    return _known.get(reference)


def missing(reference: str, setting: str) -> InputError:
    return InputError(
        f"{setting}: {reference.removeprefix(PREFIX)} was defined in a script or notebook, and "
        "code is never stored. Give it again: in Python as the class or function itself, or else "
        "as the module:name of a file that defines it, as in --env my_module:make"
    )


def pack(found: Mapping[str, Any]) -> dict[str, bytes]:
    """For another process to `receive`."""
    packed = {}
    for reference, code in found.items():
        try:
            packed[reference] = cloudpickle.dumps(code)
        except Exception as error:
            raise InputError(
                f"{reference} cannot be sent to workers, with all that it refers to: {error}. "
                "Put it in a module of its own, or run inline"
            ) from None
    return packed


def receive(packed: Mapping[str, bytes]) -> None:
    _received.update(packed)


def _attribute(module: str, name: str) -> Any:
    return reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )


def _made_up_name(code: Any) -> str:
    """With a digest, so that two lambdas, or closures over other values, are not taken for one."""
    name = getattr(code, "__name__", type(code).__name__)
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", repr(_traits(code, _DEPTH))).encode())
    if not isinstance(code, type | FunctionType | partial):
        with suppress(Exception):  # An object's `repr` may leave out what it holds.
            digest.update(pickle.dumps(code))
    return re.sub(r"\W", "", name) + "_" + digest.hexdigest()[:8]


def _traits(value: Any, depth: int) -> Any:
    """What tells it from its like, and is the same when the script runs again."""
    parts: list[Any]
    if isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        used = [value.__globals__.get(name) for name in value.__code__.co_names]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, list | tuple | dict):
        parts = list(value.items() if isinstance(value, dict) else value)
    else:
        return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
    return [_traits(part, depth - 1) for part in parts] if depth else None
