"""A default's formula, and the decorators that register one under its setting's key."""

from collections.abc import Callable
from typing import Any, NamedTuple

from repertory.config.kinds import (
    Inputs,
)


class Formula(NamedTuple):
    compute: Callable[[Inputs], Any]
    # Whether it is a choice for the task, which `run.defaults: plain` and a resume leave out.
    is_tuning: bool
    # Whether null asks for it, where otherwise null is a value like any other.
    fills_null: bool = False


FORMULAS: dict[str, Formula] = {}


def always(*keys: str, fills_null: bool = False) -> Callable[[Callable[[Inputs], Any]], None]:
    return lambda compute: FORMULAS.update(dict.fromkeys(keys, Formula(compute, False, fills_null)))


def tuned(key: str) -> Callable[[Callable[[Inputs], Any]], None]:
    return lambda compute: FORMULAS.update({key: Formula(compute, True)})
