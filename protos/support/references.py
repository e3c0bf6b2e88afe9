"""Finds the user's own code from a `module:name` reference."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from repertory.protos.support import definitions
from repertory.protos.support.errors import InputError, users_frames

# Searched before `sys.path` for the user's modules, as `python -m` searches the current directory.
# They are not simply put on it, where a user's ray.py or queue.py would break our own imports.
first_folders: list[str] = []


@contextmanager
def users_modules_first() -> Iterator[None]:
    folders = list(first_folders)
    sys.path[:0] = folders
    try:
        yield
    finally:
        for folder in folders:
            with suppress(ValueError):
                sys.path.remove(folder)


def import_module(name: str, setting: str) -> ModuleType:
    _require_name_is_free(name.partition(".")[0], setting)
    try:
        with users_modules_first():
            return importlib.import_module(name)
    except (ImportError, SyntaxError, ValueError, TypeError) as error:
        raise InputError(
            f"{setting}: cannot import {name!r}: {error}{users_frames(error)}"
        ) from None


def find_callable(reference: str, setting: str) -> Callable[..., Any]:
    if reference.startswith(definitions.PREFIX):
        if not callable(defined := definitions.find(reference)):
            raise definitions.missing(reference, setting)
        return defined
    module, _, name = reference.partition(":")
    found: Any = import_module(module, setting)
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"{setting}: module {module!r} has no function or class {name!r}")
    return found


def _require_name_is_free(name: str, setting: str) -> None:
    if name == "__main__" or name not in sys.modules:
        return
    meant = getattr(PathFinder.find_spec(name, first_folders), "origin", None)
    loaded = getattr(sys.modules[name], "__file__", None) or "Python itself"
    if meant and Path(meant).resolve() != Path(loaded).resolve():
        raise InputError(
            f"{setting}: {meant} cannot be imported, since a module named {name!r} is already "
            f"loaded from {loaded}. Rename your file"
        )
