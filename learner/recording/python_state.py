"""Shows that a call of users' code would do the same again, or says why it may not.

Python is deterministic. So a call repeats itself for ever if it leaves all that it can reach as it
found it, and calls nothing that reaches further, such as the clock, a file or a tensor's values.
A counter is then found by its first step, long before it changes any branch.
"""

import dis
import functools
import gc
import io
import logging
import pickle
import sys
import threading
import types
import weakref
from abc import ABC
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from repertory.learner.recording.reach import (
    RLOCK,
    frame_author,
    is_users,
    module_author,
    native_base,
    reach,
)

# What is watched is compared before every turn of updates, so there must not be much of it.
MAX_OBJECTS, MAX_NATIVE_BYTES = 100_000, 2**20

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
# Types written in C whose whole state the garbage collector can list.
_CONTAINERS = {
    *(object, dict, list, tuple, set, frozenset, slice, deque, OrderedDict, defaultdict),
    *(property, staticmethod, classmethod, functools.partial, type(functools.cache(len))),
    *(types.SimpleNamespace, types.MethodType, types.CellType, types.MappingProxyType, torch.Size),
}
# These have no state, or only what their methods reach. A generator's draws are on the tape.
_INERT = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.CodeType, type(vars(ABC)["_abc_impl"]), torch.Generator),
    *(io.IOBase, logging.Logger, type(threading.Lock()), RLOCK, torch.finfo),
)


class Slot(NamedTuple):
    """An attribute or an item, and the tensor that it holds."""

    label: str
    holder: dict[Any, Any]
    key: Any
    tensor: Tensor


@dataclass
class _Probe:
    """Reads a few values: those of `names` in a namespace, or a dict's keys and values in turn."""

    label: str
    read: Callable[[], list[Any]]
    values: list[Any]
    is_dict: bool = False
    namespace: Mapping[str, Any] = field(default_factory=dict)
    names: Sequence[str] = ()


class _Glance:
    """Reads all that other code may have changed between two calls, in a few loops of C."""

    def __init__(
        self,
        containers: list[Any],
        lookups: list[tuple[Mapping[str, Any], Sequence[str]]],
        tensors: list[Tensor],
        probes: list[_Probe],
    ) -> None:
        self._containers, self._tensors, self._probes = containers, tensors, probes
        self._namespaces = [namespace for namespace, _ in lookups]
        self._getters = [
            functools.partial(namespace.get, name)
            for namespace, names in lookups
            for name in names
            if name in namespace
        ]
        self._objects, self._numbers = self._read()

    def is_unchanged(self) -> bool:
        objects, numbers = self._read()
        is_same = _identical(objects, self._objects) and numbers == self._numbers
        return is_same and all(_same(probe.read(), probe.values) for probe in self._probes)

    def _read(self) -> tuple[list[Any], list[int]]:
        objects = [*gc.get_referents(*self._containers), *map(call, self._getters)]
        objects += chain(*map(attrgetter("requires_grad", "_backward_hooks"), self._tensors))
        return objects, [*map(len, self._namespaces), *map(Tensor.data_ptr, self._tensors)]


class PythonState:
    """All that can be reached from `root`, and from the globals that users' code names as it runs.

    Of modules and of our own classes, only the attributes that such code names are watched.
    """

    def __init__(self, root: object) -> None:
        self._doubt: str | None = None
        self._seen: dict[int, object] = {}
        self._containers: dict[int, tuple[Any, _Probe]] = {}
        self._probes: list[_Probe] = []
        self._lookups: list[_Probe] = []
        self._tensors: list[tuple[str, Tensor, tuple[Any, ...]]] = []
        self._arrays: list[tuple[str, np.ndarray]] = []
        self._namespaces: dict[int, tuple[str, Mapping[str, Any]]] = {}
        self._names: set[str] = set()
        self._reachable_code: set[types.CodeType] = set()
        self._entered: set[tuple[types.CodeType, int]] = set()
        self._glance: _Glance | None = None
        self._outlets: dict[int, tuple[dict[Any, Any], _Probe, set[Any]]] = {}
        self._visit([("the algorithm", root)])

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follows the calls that this thread makes."""
        self._glance = None
        profiler: Any = sys.getprofile()
        with torch.autograd.set_multithreading_enabled(False):
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(profiler if callable(profiler) else None)
                if hasattr(profiler, "enable"):  # cProfile's
                    profiler.enable()

    def change(self) -> str | None:
        """Says what is not as it was, or cannot be shown to be."""
        if self._doubt or (self._glance and self._glance.is_unchanged()):
            return self._doubt
        containers = [*self._containers.values()]
        for probe in (*(probe for _, probe in containers), *self._lookups, *self._probes):
            if not _same(now := probe.read(), probe.values):
                return f"{_changed_name(probe, now)} changes"
        for label, tensor, layout in self._tensors:
            if _layout(tensor) != layout:
                return f"{label} is given other memory, another gradient or a hook"
        self._glance = _Glance(
            [container for container, _ in containers],
            [(probe.namespace, probe.names) for probe in self._lookups],
            [tensor for _, tensor, _ in self._tensors if tensor.layout is torch.strided],
            self._probes,
        )
        return None

    def array_within(self, tensor: Tensor) -> str | None:
        """The name of an array through which Python could see this flat tensor change."""
        start = tensor.data_ptr()
        for label, array in self._arrays:
            first = array.ctypes.data
            if start - array.nbytes < first < start + tensor.nbytes:
                return label
        return None

    def outlets(self) -> list[Slot]:
        """The places in which calls have replaced a tensor by one like it, as `self.loss = loss`
        does. Only its layout is watched there, so the caller must see that no call reads it."""
        return [
            Slot(_label(probe.label, key), holder, key, holder[key])
            for holder, probe, keys in self._outlets.values()
            for key in keys
            if isinstance(holder.get(key), Tensor)
        ]

    def find_outlets(self) -> list[Slot]:
        """Adds those of the last call, and returns them with the tensors that they had before."""
        found = []
        watched = [*self._containers.values(), *(each[:2] for each in self._outlets.values())]
        for holder, probe in (each for each in watched if isinstance(each[0], dict)):
            for key, old in zip(probe.values[::2], probe.values[1::2], strict=True):
                new = holder.get(key)
                if isinstance(old, Tensor) and isinstance(new, Tensor) and old is not new:
                    found.append(Slot(_label(probe.label, key), holder, key, old))
                    self._open_outlet(holder, probe, key)
        return found

    def _open_outlet(self, holder: dict[Any, Any], probe: _Probe, key: Any) -> None:
        if self._containers.pop(id(holder), None):
            self._probes.append(probe)
        *_, keys = self._outlets.setdefault(id(holder), (holder, probe, set()))
        keys.add(key)
        probe.read = lambda: _blurred(_items(holder), keys)
        probe.values = _blurred(probe.values, keys)

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event not in ("call", "c_call") or (author := frame_author(frame)) == "us":
            return
        if event == "c_call":
            self._doubt = self._doubt or reach(function)
        elif author == "user":
            self._enter(frame)
        if self._doubt:
            sys.setprofile(None)

    def _enter(self, frame: types.FrameType) -> None:
        """Watches what this code names, before it has run."""
        code, namespace = frame.f_code, frame.f_globals
        if (code, id(namespace)) in self._entered:
            return
        self._entered.add((code, id(namespace)))
        is_called_by_user = frame.f_back and frame_author(frame.f_back) == "user"
        if code not in self._reachable_code and not is_called_by_user:
            self._doubt = f"{code.co_qualname} is called from outside the algorithm's own objects"
        self._reachable_code.update(c for c in code.co_consts if isinstance(c, types.CodeType))
        texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
        names = {*code.co_names, *texts} - self._names
        self._names |= names
        found = [item for each in self._namespaces.values() for item in self._look(*each, names)]
        found += self._add_namespace(namespace.get("__name__", ""), namespace)
        imported = (op.argval for op in dis.get_instructions(code) if op.opname == "IMPORT_NAME")
        for module in imported:
            found += [(name, sys.modules.get(name)) for name in (module, module.partition(".")[0])]
        self._visit(found)

    def _visit(self, waiting: list[tuple[str, Any]]) -> None:
        while waiting and not self._doubt:
            label, value = waiting.pop()
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            try:
                waiting += self._watch(label, value)
            except Exception as error:  # It must not reach the code that is being followed.
                self._doubt = f"{label} cannot be watched: {error!r}"
            if len(self._seen) > MAX_OBJECTS:
                self._doubt = f"{label} is among too many Python objects to watch"

    def _watch(self, label: str, value: Any) -> list[tuple[str, Any]]:
        """Returns what the value holds, each with a label."""
        kind = type(value)
        # Specs are frozen, but cache what they work out.
        if issubclass(kind, _INERT) or str(kind.__module__).startswith("repertory.protos."):
            return []
        if isinstance(value, types.ModuleType):
            return self._add_namespace(value.__name__, vars(value))
        if isinstance(value, type):
            return self._watch_class(value)
        if isinstance(value, types.FunctionType):
            self._reachable_code.add(value.__code__)
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            held = value.__defaults__, value.__kwdefaults__, vars(value)
            found = [(f"{name} in {value.__qualname__}", cell) for name, cell in cells]
            return [*found, *((value.__qualname__, each) for each in held)]
        if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            is_method = not isinstance(value.__self__, types.ModuleType)
            return [(label, value.__self__)] if is_method and value.__module__ is None else []
        if isinstance(value, weakref.ref):
            return [(label, value())]
        if isinstance(value, Tensor):
            self._tensors.append((label, value, _layout(value)))
            grad = value.grad if value.is_leaf else None
            return [(label, each) for each in (vars(value), grad, value._backward_hooks)]
        return self._watch_instance(label, value)

    def _watch_instance(self, label: str, value: Any) -> list[tuple[str, Any]]:
        kind, base = type(value), native_base(type(value))
        found: list[tuple[str, Any]] = [(label, kind)]
        if isinstance(value, np.ndarray):
            self._arrays.append((label, value))
        if base not in _CONTAINERS and base not in _ATOMS:
            if not isinstance(value, Iterator) and (state := _pickled(value)):
                self._probes.append(_Probe(label, lambda: [_pickled(value)], [state]))
            else:
                self._doubt = f"{label} is of the type {kind.__name__}, which cannot be watched"
            return found
        if kind.__dictoffset__ and kind is not OrderedDict:
            found.append((kind.__name__ if base is object else label, vars(value)))
            if base is object and not any(vars(each).get("__slots__") for each in kind.__mro__):
                return found
        read = functools.partial(_items if isinstance(value, dict) else gc.get_referents, value)
        probe = _Probe(label, read, read(), is_dict=isinstance(value, dict))
        self._containers[id(value)] = value, probe
        if isinstance(value, dict):
            found += [(_label(label, key), item) for key, item in [*dict.items(value)]]
        return [*((label, each) for each in (*gc.get_referents(value), *probe.values)), *found]

    def _watch_class(self, kind: type) -> list[tuple[str, Any]]:
        if module_author(str(kind.__module__)) == "python" or native_base(kind) is kind:
            return []
        label, namespace = kind.__name__, vars(kind)
        found = [(label, base) for base in kind.__bases__] + self._add_namespace(label, namespace)
        if is_users(kind):  # Other dunder names are machinery, such as pydantic's validators.
            is_own = (n for n, v in namespace.items() if n[:2] != "__" or _is_method(v))
            found += self._look(label, namespace, {*is_own})
        return found

    def _add_namespace(self, label: str, namespace: Mapping[str, Any]) -> list[tuple[str, Any]]:
        if id(namespace) in self._namespaces:
            return []
        self._namespaces[id(namespace)] = label, namespace
        return self._look(label, namespace, self._names)

    def _look(
        self, label: str, namespace: Mapping[str, Any], wanted: set[str]
    ) -> list[tuple[str, Any]]:
        names = sorted(name for name in wanted if name not in ("__dict__", "__builtins__"))

        def read() -> list[Any]:
            return [*map(namespace.get, names)]

        self._lookups.append(_Probe(label, read, read(), namespace=namespace, names=names))
        return [(f"{label}.{name}", namespace[name]) for name in names if name in namespace]


def _is_method(value: Any) -> bool:
    return isinstance(value, types.FunctionType | staticmethod | classmethod)


def _pickled(value: Any) -> bytes | None:
    """The state of an object that is written in C, such as NumPy's arrays and generators."""
    try:
        state = None if getattr(value, "nbytes", 0) > MAX_NATIVE_BYTES else pickle.dumps(value)
    except Exception:
        return None
    return state if state and len(state) <= MAX_NATIVE_BYTES else None


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """All but its values, which a replay reads from its memory."""
    place = (tensor.data_ptr(), tensor.stride()) if tensor.layout is torch.strided else None
    grad = tensor.grad if tensor.is_leaf else None
    return place, tensor.shape, tensor.requires_grad, id(grad), id(tensor._backward_hooks)


def _items(holder: dict[Any, Any]) -> list[Any]:
    """Keys and values in turn."""
    return [*chain(*dict.items(holder))]


def _blurred(items: list[Any], keys: set[Any]) -> list[Any]:
    """With only the layout of the tensors under these keys."""
    blurred = list(items)
    for at, (key, value) in enumerate(zip(items[::2], items[1::2], strict=True)):
        if key in keys and isinstance(value, Tensor):
            blurred[2 * at + 1] = repr((value.shape, value.dtype, value.requires_grad))
    return blurred


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _same(first: Any, second: Any, is_reading: bool = True) -> bool:
    """Of two readings. What cannot change may have been made anew."""
    if first is second or type(first) is not type(second):
        return first is second
    if is_reading and _identical(first, second):
        return True
    if is_reading or isinstance(first, tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(_same(*pair, False) for pair in pairs)
    if type(first) in (float, complex):
        return repr(first) == repr(second)
    return type(first) in _ATOMS and first == second


def _label(label: str, key: Any) -> str:
    if key in ("_buffers", "_parameters", "_modules"):
        return label
    return f"{label}.{key}" if isinstance(key, str) else label


def _changed_name(probe: _Probe, now: list[Any]) -> str:
    pairs = enumerate(zip(now, probe.values, strict=False))
    at = next((at for at, pair in pairs if not _same(*pair, False)), len(probe.values))
    if probe.names:
        return f"{probe.label}.{probe.names[at]}"
    is_named = probe.is_dict and at < len(now)
    return _label(probe.label, now[at - at % 2]) if is_named else probe.label
