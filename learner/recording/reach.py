"""Whose code a call is, and whether it reaches past its arguments, where no recording sees."""

import functools
import sys
import sysconfig
import threading
import types
from collections.abc import Callable
from typing import Any, Literal

from torch.overrides import TorchFunctionMode

from repertory.learner.recording.operations import tensors

RLOCK = type(threading.RLock())
# The C functions of these packages reach only their arguments, but for those named below.
_CONTAINED_PACKAGES = {
    *("builtins", "math", "cmath", "itertools", "collections", "re", "sys", "torch", "numpy"),
    *("_abc", "_bisect", "_collections", "_contextvars", "_functools", "_heapq", "_operator"),
    *("_warnings", "_weakref", "types"),
}
_REACHES_FURTHER = {
    *("print", "input", "open", "eval", "exec", "globals", "fromfile", "tofile"),
    *("manual_seed", "seed", "initial_seed", "get_state", "set_state"),
}
# These read a tensor's memory without passing torch's dispatcher, and so the tape.
_READS_TENSORS = {"numpy", "tolist", "data_ptr", "untyped_storage", "_to_dlpack", "tensor_split"}
_READS_TENSORS |= {"apply_", "map_", "map2_"}


@functools.cache
def module_author(module: str) -> Literal["us", "torch", "python", "user"]:
    """Any other library counts as the user's code."""
    package = module.partition(".")[0]
    if package in ("repertory", "torch"):
        return "us" if package == "repertory" else "torch"
    file = getattr(sys.modules.get(package), "__file__", None)
    is_shadowed = file and not file.startswith(sysconfig.get_path("stdlib"))
    is_python = package in sys.stdlib_module_names and not is_shadowed
    return "python" if is_python or package.startswith("namedtuple_") else "user"


def is_users(kind: type) -> bool:
    return module_author(str(kind.__module__)) == "user"


class LiteralReads(TorchFunctionMode):
    """Finds `torch.tensor([a, b])` of tensors, which reads their values unseen by all else."""

    found = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, given = getattr(func, "__name__", ""), (*args, *(kwargs or {}).values())
        if name in ("tensor", "as_tensor", "asarray", "new_tensor", "new"):
            self.found |= any(tensors(each) for each in given if isinstance(each, list | tuple))
        self.found |= name in ("__float__", "__int__", "__index__", "__bool__")
        return func(*args, **(kwargs or {}))


def frame_author(frame: types.FrameType) -> str:
    return module_author(frame.f_globals.get("__name__") or "")


def reach(function: Any) -> str | None:
    """What a C function does that a replay would not."""
    name, receiver = function.__name__, function.__self__
    kind = receiver if isinstance(receiver, type) else type(receiver)
    package = str(function.__module__ or native_base(kind).__module__).partition(".")[0]
    if package == "torch" and name in _READS_TENSORS:
        return f"Python reads the values in a tensor, with {name}()"
    is_contained = package in _CONTAINED_PACKAGES and name not in _REACHES_FURTHER
    if is_contained or name == "get_ident" or kind is RLOCK:  # As `cached_property` takes.
        return None
    return f"they call {package.lstrip('_')}.{name}()".replace("builtins.", "")


def native_base(kind: type) -> type:
    """The nearest class that is written in C."""
    is_heap, is_immutable = 1 << 9, 1 << 8
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & (is_heap | is_immutable) != is_heap
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )
