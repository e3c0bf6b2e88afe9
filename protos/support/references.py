"""Finds the user's own code from a `module:name` reference."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from protos.support.errors import InputError


def import_module(name: str, setting: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise InputError(f"{setting}: cannot import {name!r}: {error}") from None


def find_callable(reference: str, setting: str) -> Callable[..., Any]:
    module, _, name = reference.partition(":")
    found: Any = import_module(module, setting)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"{setting}: module {module!r} has no function or class {name!r}")
    return found
