"""The table of rules, and three ways to write one.

A rule takes an operation's arguments as torch passes them, with an `Expr` for each tensor. It
serves the in-place, `out=` and `_foreach_` forms too.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch._ops import OpOverload

from repertory.learner.recording.compiler.expressions import Expr, Operand, UnsupportedError
from repertory.learner.recording.compiler.views import View


class Assignment(NamedTuple):
    """With `combine`: a running total `along` an axis, or an addition into a lookup."""

    target: View
    value: Operand
    combine: str | None = None
    along: Sequence[int] = ()


Assignments = Iterator[Assignment]
Procedure = Callable[..., Assignments]
F = TypeVar("F", bound=Callable[..., Any])

RULES: dict[str, Procedure] = {}


def procedure(*names: str) -> Callable[[F], F]:
    """A rule that takes the list of outputs first, and yields assignments, which run in order."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def rule(*names: str, promotes: bool = False) -> Callable[[F], F]:
    """A rule that returns the value of each output."""

    def register(function: F) -> F:
        @procedure(*names)
        def assign(outputs: list[Expr | None], *args: Any, **kwargs: Any) -> Assignments:
            if promotes and (first := outputs[0]) is not None:
                args = tuple(
                    _promoted(arg, first) if isinstance(arg, Expr) else arg for arg in args
                )
            values = function(*args, **kwargs)
            values = values if isinstance(values, tuple) else (values,)
            for output, value in zip(outputs, values, strict=True):
                if output is not None:
                    yield Assignment(output.view, value)

        return function

    return register


def _promoted(operand: Expr, output: Expr) -> Expr:
    if not output.dtype.is_floating_point and operand.dtype.itemsize > output.dtype.itemsize:
        raise UnsupportedError("torch computes in the wider integers, and only then wraps")
    return operand.to(output.dtype)


# A `rule` whose tensors are first converted to the output's dtype.
promoting = partial(rule, promotes=True)


def find_rule(op: OpOverload) -> Procedure:
    """By `name.overload`, or else by name."""
    name, _, overload = op.__name__.partition(".")
    if not name.endswith("__"):
        name = name.removesuffix("_")
    single = name.removeprefix("_foreach_")
    found = RULES.get(f"{single}.{overload}") or RULES.get(single)
    if op.namespace != "aten" or found is None or (single != name and op._schema.returns):
        raise UnsupportedError(op)
    return found if single == name else partial(_for_each, found)


def _for_each(single: Procedure, _: list[Expr], *args: Any, **kwargs: Any) -> Assignments:
    for index, target in enumerate(args[0]):
        own = [arg[index] if isinstance(arg, list) else arg for arg in args]
        yield from single([target], *own, **kwargs)
