"""Watches the Python values that users' code reads in an update, which a recording would freeze."""

import random
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_MAX_ITEMS, _MAX_DEPTH = 64, 2


class ValueWatch:
    """Watches the attributes of some objects and of their classes, and the globals that the
    methods of those classes name."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._objects = list(objects)
        self._values = dict(self._read())

    def __bool__(self) -> bool:
        return bool(self._objects)

    def changed(self) -> str | None:
        """The name of a value that is not what it was at first."""
        now = dict(self._read())
        names = (key[1] for key in now if now[key] != self._values.get(key, now[key]))
        return next(names, None)

    def _read(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for place, each in enumerate(self._objects):
            kind = type(each)
            spaces = [vars(each), *(vars(base) for base in kind.__mro__ if is_users(base))]
            for name, value in (item for space in spaces[::-1] for item in list(space.items())):
                if isinstance(value, FunctionType) and name != "__init__":
                    for named in value.__globals__.keys() & value.__code__.co_names:
                        yield (-1, f"{value.__module__}.{named}"), _plain(value.__globals__[named])
                elif name not in _TORCH_ATTRIBUTES and not name.startswith("__"):
                    yield (place, f"{kind.__name__}.{name}"), _plain(value)


def users_modules(network: nn.Module) -> list[nn.Module]:
    """All that lies within a module of a class that is neither ours nor torch's."""
    theirs = (module for module in network.modules() if is_users(type(module)))
    return list(dict.fromkeys(part for module in theirs for part in module.modules()))


def global_random_state() -> Any:
    """Of Python's and NumPy's generators, whose draws are Python values too."""
    _, words, position, *_ = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(words).tobytes(), position


def is_users(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package not in ("repertory", "torch", *sys.stdlib_module_names)


def _plain(value: Any, depth: int = 0) -> Any:
    """What can be compared of it. Tensors are recorded by their memory, and so may change."""
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.random.Generator):
        return str(value.bit_generator.state)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.ndarray):
        return value.flat[:_MAX_ITEMS].tobytes()
    if depth == _MAX_DEPTH or isinstance(value, Tensor | nn.Module | ModuleType | FunctionType):
        return None
    if isinstance(value, list | tuple | dict):
        items = list(value.values() if isinstance(value, dict) else value)
        return len(items), [_plain(item, depth + 1) for item in items[:_MAX_ITEMS]]
    is_theirs = is_users(value if isinstance(value, type) else type(value))
    is_namespace = is_theirs or type(value).__name__ in ("SimpleNamespace", "Namespace")
    # Dunder names are machinery, such as the validator that pydantic builds on first use.
    held = getattr(value, "__dict__", {}) if is_namespace else {}
    return _plain({name: each for name, each in held.items() if name[:2] != "__"}, depth)
