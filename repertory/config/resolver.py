"""`resolve`: from what was asked for, the task and the machine to a plan. It reads no file.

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
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from repertory.config import recipe, rules
from repertory.config.files import ConfigFile
from repertory.config.layers import Fit, Layer, merge, plain
from repertory.config.mistakes import explain
from repertory.config.plan import Plan, Setup
from repertory.config.sections import SECTIONS, ShardsSection, UnchosenAlgorithm
from repertory.learner.algorithms import ALGORITHMS, DEFAULTS, default_algorithm, find_entry
from repertory.machine import Machine
from repertory.protos.spec import Task
from repertory.protos.support.errors import InputError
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


def resolve(request: Request, task: Task, machine: Machine) -> Plan:
    resolver = _Resolver(request, task, machine)
    built = resolver.sections()
    file = resolver.as_file(built)
    plan = Plan(
        **built,
        **Setup.facts(built),
        spec=task.spec,
        text=file.text(),
        notes=tuple(resolver.describe_fits(file.layer)),
        warnings=(),
        changes=rules.changes(resolver.replaced(), built),
    )
    rules.check_task(plan, task)
    warnings = rules.warnings(plan, task, resolver.is_chosen)
    return Plan.of(plan, warnings=tuple(warnings))


def preview(request: Request) -> tuple[dict[str, Any], ConfigFile]:
    """The sections and their file, as far as they are known without the task. Bad settings are
    refused here, before anything is started."""
    resolver = _Resolver(request, None, Machine())
    built = resolver.sections()
    return built, resolver.as_file(built)


def resolve_setup(request: Request) -> Setup:
    built = _Resolver(request, None, Machine()).sections()
    shards = ShardsSection(**built["replay"].model_dump(include=set(ShardsSection.model_fields)))
    return Setup.of(SimpleNamespace(**built), replay=shards, **Setup.facts(built))


class _NeedsTask(Exception):
    """A formula has asked for the task, which has not been seen yet."""


class _Resolver:
    """Finds each value when it is first asked for, so that formulas need no order."""

    def __init__(self, request: Request, task: Task | None, machine: Machine) -> None:
        self.request, self.task, self.machine = request, task, machine
        self.facts = recipe.facts(task) if task else {}
        self._is_resumed = request.stored is not None
        self._layer = merge(_inherited(request.stored or {}), _without_auto(request.given))
        self._found: dict[tuple[str, str], Any] = {}
        self.name = self._algorithm_name()
        self.entry = find_entry(self.name) if self.name != "auto" else None
        self.kinds = SECTIONS | ({"algo": self.entry.Settings} if self.entry else {})
        self._source = request.source if self.name != "auto" else {}

    def sections(self) -> dict[str, Any]:
        if "id" not in self._layer.get("env", {}):
            raise InputError("no environment: give --env, env.id, or a preset")
        built = {name: self._section(name) for name in SECTIONS}
        rules.check_together(SimpleNamespace(**built))
        if self._is_resumed:
            rules.check_resume(self.replaced(), built)
        elif self._source:
            rules.check_warm_start(self._source, built, self._is_given)
        return built

    def as_file(self, built: dict[str, Any]) -> ConfigFile:
        layer = {name: section.model_dump(mode="json") for name, section in built.items()}
        layer["algo"] = {"name": self.name} | layer["algo"]
        for (name, key), found in self._found.items():
            if isinstance(found, Fit):
                layer[name][key] = Fit(layer[name][key], found.inputs)
        return ConfigFile(layer, self.request.preset)

    def is_chosen(self, name: str, key: str) -> bool:
        """Whether the user has given it, now or before, and with another value than its default."""
        found = self._layer.get(name, {}).get(key, _NOT_SET)
        if found is _NOT_SET or isinstance(found, Fit):
            return False
        return bool(self.value(name, key) != self.default(name, key))

    def describe_fits(self, layer: Layer) -> Iterator[str]:
        """A line for each set of causes, with the settings that they have moved."""
        settings: dict[str, list[str]] = {}
        for name, section in layer.items():
            for key, fit in section.items():
                if isinstance(fit, Fit) and self.value(name, key) != self.default(name, key):
                    causes = [_show(*each) for each in fit.inputs.items() if self._tells(*each)]
                    shown = _show(f"{name}.{key}", fit.value)
                    settings.setdefault(", ".join(causes) or self.name, []).append(shown)
        for causes_text, moved in settings.items():
            yield f"{', '.join(moved)} (from {causes_text})"

    def value(self, name: str, key: str) -> Any:
        """Validated by itself, for formulas to read."""
        return self._validated(name, key, self._find(name, key))

    def replaced(self) -> Layer:
        """The values that a resumed run had, of those settings that may now have others."""
        stored = self.request.stored or {}
        replaced: Layer = {name: {} for name in SECTIONS}
        for (name, key), found in list(self._found.items()) if self._is_resumed else ():
            before = stored.get(name, {}).get(key, _NOT_SET)
            is_filled_in = before is _NOT_SET and key not in self.request.given.get(name, {})
            if found is not before and not is_filled_in:
                replaced[name][key] = to_jsonable_python(self._validated(name, key, before))
        return replaced

    def _validated(self, name: str, key: str, found: Any) -> Any:
        if (found := plain(found)) is _NOT_SET:
            return self.default(name, key)
        try:
            return _adapter(self.kinds[name], key).validate_python(found)
        except ValidationError as error:
            raise explain(error, None, name, key) from None

    def default(self, name: str, key: str) -> Any:
        own = self.kinds[name].model_fields[key].get_default(call_default_factory=True)
        return self.entry.defaults.get(name, {}).get(key, own) if self.entry else own

    def _is_given(self, name: str, key: str) -> bool:
        found = self.request.given.get(name, {}).get(key, _NOT_SET)
        return found is not _NOT_SET and not isinstance(found, Fit)

    def _algorithm_name(self) -> str:
        layers = self._layer, self.request.source
        name = next((n for each in layers if (n := each.get("algo", {}).get("name"))), "auto")
        if (name := _algorithm_name(name)) not in (*ALGORITHMS, "auto") and ":" not in name:
            raise InputError(
                f"unknown algorithm {name!r}. Choose from: {', '.join(ALGORITHMS)}, or give your "
                "own as module:Class"
            )
        if self.request.stored is not None:
            before = self.request.stored.get("algo", {}).get("name", name)
            rules.check_unchanged("algo.name", before, name, ShapesNetworks)
        return default_algorithm(self.task.spec) if name == "auto" and self.task else name

    def _section(self, name: str) -> Section:
        written = {key: plain(value) for key, value in self._layer.get(name, {}).items()}
        if name == "algo" and not self.entry:
            return _unchosen(written)
        found = {key: plain(self._find(name, key)) for key in self.kinds[name].model_fields}
        values = self.entry.defaults.get(name, {}) if self.entry else {}
        values = values | {key: value for key, value in written.items() if key not in found}
        values |= {key: value for key, value in found.items() if value is not _NOT_SET}
        if name == "algo":
            values["name"] = self.name
        return _build(self.kinds[name], values, name, self.name if self.entry else None)

    def _find(self, name: str, key: str) -> Any:
        """As it was written, or a `Fit`, or `_NOT_SET` for the default."""
        if (name, key) not in self._found:
            self._found[name, key] = self._look_up(name, key)
        return self._found[name, key]

    def _look_up(self, name: str, key: str) -> Any:
        found = self._layer.get(name, {}).get(key, _NOT_SET)
        formula = recipe.FORMULAS.get(f"{name}.{key}")
        if found is None and formula and formula.fills_null:
            found = _NOT_SET
        if found is not _NOT_SET and not isinstance(found, Fit):
            return found
        fixed = marks(self.kinds[name], Fixed).get(key)
        is_inherited = fixed and fixed.warm_start in ("same", "set in both")
        if is_inherited and key in self._source.get(name, {}):
            return self._source[name][key]
        if isinstance(found, Fit) and (
            (fixed and self._is_resumed) or not self._is_outdated(found)
        ):
            return found
        is_declared = name == "algo" and self.entry and key in self.entry.declared
        if not formula or is_declared:
            return _NOT_SET
        # A run from before a setting existed has not used it.
        may_tune = self.task and (isinstance(found, Fit) or not self._is_resumed)
        is_tuned = bool(may_tune) and self.value("run", "defaults") != "plain"
        if (formula.is_tuning and not is_tuned) or (fixed is ShapesNetworks and self._is_resumed):
            return _NOT_SET
        inputs = _Inputs(self, self.default(name, key), is_tuned, getattr(found, "inputs", {}))
        try:
            value = formula.compute(inputs)
        except _NeedsTask:
            return _NOT_SET
        return _NOT_SET if value is None else Fit(value, inputs.read)

    def _is_outdated(self, fit: Fit) -> bool:
        """Another machine outdates nothing, and nor does the task of a run that is resumed."""
        for whole_name, then in fit.inputs.items():
            name, _, key = whole_name.partition(".")
            if name in self.kinds and key in self.kinds[name].model_fields:
                now = self.value(name, key)
            elif name == "task" and not self._is_resumed:
                now = self.facts.get(key, then)
            else:
                continue
            if to_jsonable_python(now) != then:
                return True
        return False

    def _tells(self, whole_name: str, value: Any) -> bool:
        """Whether an input is worth naming: most are switches in their usual place."""
        name, _, key = whole_name.partition(".")
        if name not in self.kinds or key not in self.kinds[name].model_fields:
            return bool(value)
        return bool(value) and (isinstance(value, float | list) or value != self.default(name, key))


class _Inputs:
    """What a formula may read. It notes each value that is read."""

    def __init__(
        self, resolver: _Resolver, default: Any, is_tuned: bool, earlier: dict[str, Any]
    ) -> None:
        self.default, self.is_tuned = default, is_tuned
        self.read: dict[str, Any] = {}
        self.Settings = resolver.kinds["algo"]
        self.family = (resolver.entry and resolver.entry.family) or resolver.name
        self._resolver, self._earlier = resolver, earlier
        if is_tuned:
            self.get("run", "defaults")

    @property
    def spec(self) -> Any:
        assert self._resolver.task
        return self._resolver.task.spec

    def __getattr__(self, name: str) -> "_SectionInputs":
        return _SectionInputs(self, name)

    def get(self, name: str, key: str) -> Any:
        resolver, whole_name = self._resolver, f"{name}.{key}"
        if name == "machine":  # As it was then, so that a resume elsewhere shrinks nothing.
            value = self._earlier.get(whole_name, getattr(resolver.machine, key))
        elif name == "task":
            if not resolver.task:
                raise _NeedsTask
            value = resolver.facts[key]
        elif isinstance(derived := getattr(resolver.kinds[name], key, None), property):
            return derived.__get__(_SectionInputs(self, name))
        else:
            value = resolver.value(name, key)
        self.read[whole_name] = to_jsonable_python(value)
        return value


class _SectionInputs:
    def __init__(self, inputs: _Inputs, name: str) -> None:
        self._inputs, self._name = inputs, name

    def __getattr__(self, key: str) -> Any:
        return self._inputs.get(self._name, key)


def _inherited(stored: Layer) -> Layer:
    return {
        name: {
            k: v for k, v in own.items() if k not in having(SECTIONS[name], Trait.ONE_INVOCATION)
        }
        for name, own in stored.items()
    }


def _without_auto(given: Layer) -> Layer:
    """`algo.name: auto` asks for nothing."""
    algo = given.get("algo", {})
    if _algorithm_name(algo.get("name")) != "auto":
        return given
    return given | {"algo": {key: value for key, value in algo.items() if key != "name"}}


def _algorithm_name(written: Any) -> str:
    if ":" in (name := str(written or "auto").strip()):
        return name
    return name.lower() if name.lower() in ALGORITHMS else name.lower().replace("_", "-")


def _unchosen(written: dict[str, Any]) -> Section:
    """The settings must suit at least one of the algorithms that the actions may pick."""
    problems = []
    for name in DEFAULTS:
        entry = ALGORITHMS[name]
        try:
            _build(entry.Settings, entry.defaults.get("algo", {}) | written, "algo", name)
        except InputError as error:
            problems.append(error)
    if len(problems) == len(DEFAULTS):
        raise problems[0]
    return UnchosenAlgorithm(**written)


def _build(
    kind: type[Section], values: dict[str, Any], name: str, algorithm: str | None
) -> Section:
    try:
        return kind(**values)
    except ValidationError as error:
        raise explain(error, algorithm, name) from None


@cache
def _adapter(kind: type[Section], key: str) -> TypeAdapter[Any]:
    info = kind.model_fields[key]
    annotation: Any = Annotated[(info.annotation, None, *info.metadata)]
    return TypeAdapter(
        annotation, config=ConfigDict(allow_inf_nan=False, str_strip_whitespace=True)
    )


def _show(name: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{name}={','.join(_show('', item)[1:] for item in value)}"
    if isinstance(value, bool):
        return f"{name}={str(value).lower()}"
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
