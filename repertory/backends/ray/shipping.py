"""Gathers the user's own modules, so that Ray can bring them to every node.

The current directory as a whole will not do: under `ray submit` it is the home directory.
"""

import ast
import pickle
import shutil
import site
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from inspect import ismodule
from pathlib import Path
from typing import Any

from repertory.config.plan import Setup
from repertory.protos.support import definitions
from repertory.protos.support.errors import InputError

MAX_BYTES = 100 * 2**20
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# Ray would drop whatever the last two list, without a word.
_LEFT_OUT = {"__pycache__", ".git", ".gitignore", ".rayignore"}


def stage_local_code(setup: Setup, staging: Path) -> bool:
    """Copies the local modules that the config names, the local ones that those import, and
    `cluster.files`. Returns whether there was anything."""
    defined = defined_here(setup)
    entry_points = [str(getattr(each, "entry_point", "")) for each in defined.values()]
    references = [*setup.references, *entry_points]
    modules = [each.partition(":")[0] for each in references if ":" in each]
    if defined:
        modules += _modules_of_the_script()
    sources: dict[Path, Path] = {}
    while modules:
        source = _find_local(modules.pop().partition(".")[0])
        if source and Path(source.name) not in sources:
            sources[Path(source.name)] = source
            modules += _imports(source)
    for name in setup.cluster.files:
        path = Path(name)
        if path.is_absolute() or ".." in path.parts or not path.exists():
            raise InputError(f"cluster.files: {name} is not in the current directory")
        sources[path] = path
    total = 0
    for target, source in sources.items():
        for file in _files(source, "*"):
            if (total := total + file.stat().st_size) > MAX_BYTES:
                raise InputError(
                    f"with {source}, the files for the workers pass {MAX_BYTES // 2**20} MiB. "
                    "Install them on the nodes instead"
                )
            copy = staging / target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
    return bool(sources)


def defined_here(setup: Setup) -> dict[str, Any]:
    """What the config names that only this script or notebook knows: its classes and functions,
    and an id that it has registered with Gymnasium."""
    named = (each for each in setup.references if each.startswith(definitions.PREFIX))
    found = {each: code for each in named if (code := definitions.find(each)) is not None}
    if spec := _registrations().get(setup.env.id.removeprefix(definitions.PREFIX)):
        found.setdefault(setup.env.id, spec)
    return found


def pack_definitions(setup: Setup) -> dict[str, bytes]:
    found = defined_here(setup)
    if (env := found.get(setup.env.id)) is not None:
        found[setup.env.id] = _WithRegistrations(env)
    return definitions.pack(found)


class _WithRegistrations:
    """Unpickles as `env`, after registering the script's ids, since it may call `gym.make`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __reduce__(self) -> tuple[Any, ...]:
        specs: dict[str, bytes] = {}
        for name, spec in _registrations().items() if callable(self._env) else ():
            with suppress(InputError):  # The environment need not use one that cannot be sent.
                specs |= definitions.pack({name: spec})
        return _register, (specs, self._env)


def _register(specs: dict[str, bytes], env: Any) -> Any:
    import gymnasium

    # An id's module may register it again, when it is imported to make the environment.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name, packed in specs.items():
        with suppress(ImportError):
            gymnasium.registry.setdefault(name, pickle.loads(packed))
    return env


def _registrations() -> dict[str, Any]:
    """Gymnasium's registry without its own ids, and with the script's classes themselves."""
    found = {}
    for name, spec in getattr(sys.modules.get("gymnasium"), "registry", {}).items():
        entry_point = spec.entry_point
        if isinstance(entry_point, str):
            entry_point = definitions.find(entry_point) or entry_point
        home = (
            entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
        )
        if not home.startswith("gymnasium."):
            found[name] = replace(spec, entry_point=entry_point)
    return found


def _modules_of_the_script() -> Iterator[str]:
    """Those that its own definitions may need."""
    for value in list(vars(sys.modules["__main__"]).values()):
        name = value.__name__ if ismodule(value) else getattr(value, "__module__", None)
        if isinstance(name, str):
            yield name


def _find_local(name: str) -> Path | None:
    """A top-level module or package that is importable here, and not because it is installed."""
    if name == "repertory" or name in sys.stdlib_module_names:
        return None
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    for folder in (Path(entry).resolve() for entry in ("", *sys.path)):
        # A venv may be layered on another's packages.
        if folder.name not in _PACKAGE_FOLDERS and not any(map(folder.is_relative_to, installed)):
            if (folder / f"{name}.py").is_file():
                return folder / f"{name}.py"
            if (folder / name).is_dir() and any((folder / name).glob("*.py")):
                return folder / name
    return None


def _files(source: Path, pattern: str) -> Iterator[Path]:
    if source.is_file():
        yield source
    for path in source.rglob(pattern):
        if path.is_file() and _LEFT_OUT.isdisjoint(path.relative_to(source).parts):
            yield path


def _imports(source: Path) -> Iterator[str]:
    for file in _files(source, "*.py"):
        with suppress(SyntaxError, ValueError):  # The worker's import will report it.
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module
                elif isinstance(node, ast.keyword) and node.arg == "entry_point":
                    # Gymnasium imports `register(entry_point="module:Class")` later.
                    yield str(getattr(node.value, "value", "")).partition(":")[0] or "sys"
