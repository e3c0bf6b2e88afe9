"""Checks the class that `--algo module:Class` names, and finds the built-in one that it extends."""

import inspect
import typing
from typing import Any

from repertory.learner.algorithm import Algorithm
from repertory.learner.algorithms import ALGORITHMS, Entry
from repertory.learner.networks import PolicyNetwork
from repertory.learner.settings import AlgorithmSettings
from repertory.protos.actions import ActionKind
from repertory.protos.support.errors import InputError
from repertory.protos.support.references import find_callable


def users_entry(reference: str) -> Entry:
    """It takes the defaults of the algorithm that it extends, for the settings that it inherits."""
    found = _checked(find_callable(reference, "algo.name"), reference)
    kin = (name for name, entry in ALGORITHMS.items() if issubclass(found, entry.algorithm))
    family = next(kin, "")
    own = (
        kind for kind in found.Settings.__mro__ if kind.__module__ != "repertory.learner.settings"
    )
    declared = frozenset(
        key for kind in own if issubclass(kind, AlgorithmSettings) for key in kind.__annotations__
    )
    defaults = ALGORITHMS[family].defaults if family else {}
    inherited = {key: v for key, v in defaults.get("algo", {}).items() if key not in declared}
    return Entry(found, defaults | {"algo": inherited}, family, declared)


def _checked(found: Any, reference: str) -> type[Algorithm]:
    def refuse(problem: str) -> InputError:
        return InputError(f"algo.name: {reference} {problem}")

    if not _is_subclass(found, Algorithm):
        raise refuse("is not a subclass of repertory.algorithms.Algorithm")
    if inspect.isabstract(found):
        raise refuse(f"lacks the method {' and '.join(sorted(found.__abstractmethods__))}")
    for name, base in ("Settings", AlgorithmSettings), ("Policy", PolicyNetwork):
        if not _is_subclass(getattr(found, name, None), base):
            raise refuse(f"needs a class attribute {name}: a subclass of {base.__name__}")
    if getattr(found, "actions", None) not in (kinds := typing.get_args(ActionKind)):
        raise refuse(f"needs a class attribute actions: one of {', '.join(kinds)}")
    return found


def _is_subclass(kind: Any, base: type) -> bool:
    return isinstance(kind, type) and issubclass(kind, base)
