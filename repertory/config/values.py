"""Finds the value of each setting, and knows where it came from.

A setting takes the first of these that there is:

1. the value that was given;
2. that of the run which is resumed;
3. with `--init-from`, the source's, if the setting shapes the networks;
4. its formula's, from the recipe;
5. the algorithm's default, or its own.

A stored value that a formula gave stays while the formula's inputs do, and else follows them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from repertory.config import kinds, recipe
from repertory.config.layers import Fit, Layer, merge, plain
from repertory.config.mistakes import explain
from repertory.config.sections import SECTIONS
from repertory.learner.algorithms import find_entry
from repertory.machine import Machine
from repertory.protos.spec import Task
from repertory.protos.support.settings import Fixed, Section, ShapesNetworks, Trait, having, marks

_NOT_SET: Any = object()


@dataclass(frozen=True)
class Request:
    """All that decides a plan, apart from the task and the machine."""

    given: Layer
    preset: str | None = None
    # The config of the run that is resumed.
    stored: Layer | None = None
    # The `env` and `algo` sections of the run in `run.init_from`.
    source: Layer = field(default_factory=dict)
    # As in `config.yaml`.
    steered: dict[str, Any] = field(default_factory=dict)


class Values:
    """Finds each value when it is first asked for, so that formulas need no order.

    Until there is a `task`, formulas that need one are left out, and `algorithm` may be `auto`.
    """

    def __init__(
        self, request: Request, algorithm: str, task: Task | None, machine: Machine
    ) -> None:
        self.algorithm, self.task, self.machine = algorithm, task, machine
        self.facts = kinds.facts(task) if task else {}
        self.entry = find_entry(algorithm) if algorithm != "auto" else None
        self.kinds = SECTIONS | ({"algo": self.entry.Settings} if self.entry else {})
        self._request = request
        self._is_resumed = request.stored is not None
        self._written = merge(inherited(request.stored or {}), request.given)
        self._found: dict[tuple[str, str], Any] = {("algo", "name"): algorithm}

    def get(self, name: str, key: str) -> Any:
        """Validated by itself, and not yet against the rest of its section."""
        return self._validated(name, key, self._find(name, key))

    def default(self, name: str, key: str) -> Any:
        own = self.kinds[name].model_fields[key].get_default(call_default_factory=True)
        return self.entry.defaults.get(name, {}).get(key, own) if self.entry else own

    def section(self, name: str) -> dict[str, Any]:
        """As it would be written, with any unknown keys and without the fields' own defaults."""
        written = self._written.get(name, {})
        if name == "algo" and not self.entry:
            return {key: plain(value) for key, value in written.items() if key != "name"}
        fields = self.kinds[name].model_fields
        values = {key: value for key, value in written.items() if key not in fields}
        values |= self.entry.defaults.get(name, {}) if self.entry else {}
        found = ((key, plain(self._find(name, key))) for key in fields)
        return values | {key: value for key, value in found if value is not _NOT_SET}

    def fits(self) -> Iterator[tuple[str, str, Fit]]:
        """The settings so far that formulas gave, by section and key."""
        found = self._found.items()
        yield from [(name, key, fit) for (name, key), fit in found if isinstance(fit, Fit)]

    def is_given(self, name: str, key: str) -> bool:
        """By the user, now or to an earlier invocation."""
        written = self._written.get(name, {})
        return key in written and not isinstance(written[key], Fit)

    def is_set(self, name: str, key: str) -> bool:
        return self._find(name, key) is not _NOT_SET

    def is_chosen(self, name: str, key: str) -> bool:
        """Given, and with another value than its default."""
        return self.is_given(name, key) and self.get(name, key) != self.default(name, key)

    def replaced(self) -> Layer:
        """The values that a resumed run had, of those settings that may now have others."""
        stored, given = self._request.stored, self._request.given
        replaced: Layer = {name: {} for name in SECTIONS}
        for (name, key), found in list(self._found.items()) if stored else ():
            before = (stored or {}).get(name, {}).get(key, _NOT_SET)
            is_filled_in = before is _NOT_SET and key not in given.get(name, {})
            if found is not before and not is_filled_in:
                replaced[name][key] = to_jsonable_python(self._validated(name, key, before))
        return replaced

    def is_setting(self, whole_name: str) -> bool:
        name, _, key = whole_name.partition(".")
        return name in self.kinds and key in self.kinds[name].model_fields

    def _find(self, name: str, key: str) -> Any:
        """As it was written, or a `Fit`, or `_NOT_SET` for the default."""
        if (name, key) not in self._found:
            self._found[name, key] = self._look_up(name, key)
        return self._found[name, key]

    def _look_up(self, name: str, key: str) -> Any:
        written = self._written.get(name, {}).get(key, _NOT_SET)
        formula = recipe.FORMULAS.get(f"{name}.{key}")
        if self.is_given(name, key) and not (written is None and formula and formula.fills_null):
            return written
        fixed, source = marks(self.kinds[name], Fixed).get(key), self._request.source.get(name, {})
        if fixed and fixed.warm_start in ("same", "set in both") and key in source:
            return source[key]
        earlier = written if isinstance(written, Fit) else None
        if earlier and ((fixed and self._is_resumed) or not self._is_outdated(earlier)):
            return earlier
        is_declared = name == "algo" and self.entry and key in self.entry.declared
        if not formula or is_declared or (fixed is ShapesNetworks and self._is_resumed):
            return _NOT_SET
        # A run from before a setting existed has not used it.
        may_tune = bool(self.task and (earlier or not self._is_resumed))
        is_tuned = may_tune and self.get("run", "defaults") != "plain"
        if formula.is_tuning and not is_tuned:
            return _NOT_SET
        inputs = _Inputs(self, self.default(name, key), is_tuned, earlier.inputs if earlier else {})
        try:
            value = formula.compute(inputs)
        except _NeedsTask:
            return _NOT_SET
        return _NOT_SET if value is None else Fit(value, inputs.read)

    def _is_outdated(self, fit: Fit) -> bool:
        """Another machine outdates nothing, and nor does the task of a run that is resumed."""
        for whole_name, then in fit.inputs.items():
            name, _, key = whole_name.partition(".")
            if self.is_setting(whole_name) and to_jsonable_python(self.get(name, key)) != then:
                return True
            if name == "task" and not self._is_resumed and self.facts.get(key, then) != then:
                return True
        return False

    def _validated(self, name: str, key: str, found: Any) -> Any:
        if found is _NOT_SET:
            return self.default(name, key)
        try:
            return _adapter(self.kinds[name], key).validate_python(plain(found))
        except ValidationError as error:
            raise explain(error, None, name, key) from None


class _NeedsTask(Exception):
    """A formula has asked for the task, which has not been seen yet."""


class _Inputs:
    """What a formula may read. It notes each value that is read."""

    def __init__(
        self, values: Values, default: Any, is_tuned: bool, earlier: dict[str, Any]
    ) -> None:
        self.default, self.is_tuned, self.has_task = default, is_tuned, bool(values.task)
        self.read: dict[str, Any] = {}
        self.Settings = values.kinds["algo"]
        self.family = (values.entry and values.entry.family) or values.algorithm
        self._values, self._earlier = values, earlier
        if is_tuned:
            self.get("run", "defaults")

    @property
    def spec(self) -> Any:
        assert self._values.task
        return self._values.task.spec

    def __getattr__(self, name: str) -> "_SectionInputs":
        return _SectionInputs(self, name)

    def get(self, name: str, key: str) -> Any:
        values, whole_name = self._values, f"{name}.{key}"
        if name == "machine":  # As it was then, so that a resume elsewhere shrinks nothing.
            value = self._earlier.get(whole_name, getattr(values.machine, key))
        elif name == "task":
            if not values.task:
                raise _NeedsTask
            value = values.facts[key]
        elif isinstance(derived := getattr(values.kinds[name], key, None), property):
            return derived.__get__(_SectionInputs(self, name))
        else:
            value = values.get(name, key)
        self.read[whole_name] = to_jsonable_python(value)
        return value


class _SectionInputs:
    def __init__(self, inputs: _Inputs, name: str) -> None:
        self._inputs, self._name = inputs, name

    def __getattr__(self, key: str) -> Any:
        return self._inputs.get(self._name, key)


def inherited(stored: Layer) -> Layer:
    """A run's settings, without those that belong to one invocation."""
    return {
        name: {
            k: v for k, v in own.items() if k not in having(SECTIONS[name], Trait.ONE_INVOCATION)
        }
        for name, own in stored.items()
    }


@cache
def _adapter(kind: type[Section], key: str) -> TypeAdapter[Any]:
    info = kind.model_fields[key]
    annotation: Any = Annotated[(info.annotation, None, *info.metadata)]
    return TypeAdapter(
        annotation, config=ConfigDict(allow_inf_nan=False, str_strip_whitespace=True)
    )
