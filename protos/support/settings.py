"""The base of every config section, value types that read numbers as people type them, and the
marks by which a setting says what it is."""

import enum
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    StringConstraints,
)
from pydantic_core import to_jsonable_python

from repertory.protos.support import arguments

Mark = TypeVar("Mark")

LARGEST_AUTO_GAMMA = 0.999


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if not isinstance(value, str):
        return value
    if "," in value:
        raise ValueError("write numbers without commas, as in 0.99 or 1_000_000")
    try:
        return int(value)
    except ValueError:
        try:
            return float(value)
        except ValueError:
            raise ValueError("expected a number") from None


def _items(value: Any) -> Any:
    """Accepts `a,b` for a list, since `ray submit` cannot pass brackets or spaces."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
    return [value] if isinstance(value, int | float | dict | os.PathLike) else value


def _jsonable(value: Any) -> Any:
    return to_jsonable_python(value)


def _keyword(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _kwargs(given: Any) -> dict[str, Any]:
    """As plain data, with `{"a.b": 1}` as `{"a": {"b": 1}}`, beside what `a` holds already."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise ValueError("expected a mapping from names to values")
    kwargs = arguments.encode(given)
    paths = {key: key.split(".") for key in kwargs if re.fullmatch(r"[^\W\d]\w*(\.[^.]+)+", key)}
    nested = {key: value for key, value in kwargs.items() if key not in paths}
    for key, (*parents, last) in paths.items():
        place = nested
        for parent in parents:
            if place.get(parent) is None:
                place[parent] = {}
            if not isinstance(place := place[parent], dict):
                raise ValueError(f"cannot set {key}, since {parent} is not a mapping")
        place[last] = kwargs[key]
    return nested


AsNumber = BeforeValidator(_number)
AsList = BeforeValidator(_items)
AsKeyword = BeforeValidator(_keyword)
NullIsNone = BeforeValidator(lambda value: "none" if value is None else value)

Real = Annotated[float, AsNumber]
Positive = Annotated[float, Field(gt=0), AsNumber]
NonNegative = Annotated[float, Field(ge=0), AsNumber]
Share = Annotated[float, Field(ge=0, le=1), AsNumber]
Rate = Annotated[float, Field(gt=0, le=1), AsNumber]
Count = Annotated[int, Field(ge=1, le=10**15), AsNumber]
Natural = Annotated[int, Field(ge=0, lt=2**63), AsNumber]
Reference = Annotated[str, StringConstraints(pattern=r"^[\w.]+:[\w.]+$")]
Kwargs = Annotated[dict[str, Any], PlainValidator(_kwargs)]
# For a library's own options, where a list does as well as a tuple.
Options = Annotated[Kwargs, BeforeValidator(_jsonable)]


@dataclass(frozen=True)
class Fixed:
    """Marks a setting that cannot change on resume: `Annotated[int, Fixed("why not")]`."""

    reason: str
    # How it must compare with the source run's, with `--init-from`. "same" and "set in both" are
    # taken from there unless they are given.
    warm_start: Literal["free", "same", "same if given", "set in both"] = "free"
    # A switch in the same section. While that is off, the setting may change.
    only_with: str | None = None
    # The setting in the same section whose value it takes when it is unset.
    unset_means: str | None = None


ShapesRows = Fixed("the stored transitions were made with it")
ShapesNetworks = Fixed("the stored networks were trained with it", "same")


@dataclass(frozen=True)
class IdleWhen:
    """Marks a setting that others can leave without effect. `holds` is asked of the plan."""

    condition: str
    holds: Callable[[Any], Any]


class Trait(enum.Enum):
    """Further marks, as in `Annotated[str, Trait.PATH]`."""

    CODE = "Python may give a class or a function in place of its name."
    PATH = "A relative path starts from where it was first given, also on resume."
    LIVE = "It can change while the run is live."
    ONE_INVOCATION = "A resume does not inherit it."
    SHAPES_RETURNS = "A change starts the best policy afresh."
    SECRET = "It may hold passwords, so it is sent only where it is used."
    INCIDENTAL = "Runs that differ in it are still compared as seeds of one config."


@cache
def marks(section: type[BaseModel], kind: type[Mark]) -> dict[str, Mark]:
    """The settings that have a mark of this kind."""
    fields = section.model_fields.items()
    return {key: mark for key, field in fields for mark in field.metadata if isinstance(mark, kind)}


@cache
def having(section: type[BaseModel], trait: Trait) -> tuple[str, ...]:
    fields = section.model_fields.items()
    return tuple(key for key, field in fields if any(mark is trait for mark in field.metadata))


class Section(BaseModel):
    """One section of the config. A field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


class ReturnSettings(Section):
    """The algorithm's settings that actors apply, since they form the transitions."""

    gamma: Annotated[Share | Literal["auto"], AsKeyword, ShapesRows] = 0.99
    """The discount factor per env step. With `auto` it rises during the run, to at most 0.999, as
    far as the length of the episodes calls for."""
    n_step: Annotated[Count, Field(le=1000), ShapesRows] = 3
    """The n of n-step returns: how many rewards are summed in one transition."""
    segments: Annotated[bool, ShapesRows] = False
    """Cut experience every `n_step` steps, and bootstrap each step from its segment's end."""
    standardize_rewards: Annotated[bool, ShapesRows] = False
    """Standardise each reward by a running mean and deviation. Subtracting the mean changes the
    best policy wherever episodes can end early."""

    @property
    def stored_gamma(self) -> float:
        """What transitions are made with. Under `auto`, the learner discounts them further."""
        return LARGEST_AUTO_GAMMA if self.gamma == "auto" else self.gamma
