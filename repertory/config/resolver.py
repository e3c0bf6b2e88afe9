"""`resolve`: from what was asked for, the task and the machine to a plan. It reads no file."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from pydantic import ValidationError

from repertory.actors.settings import batched_suite
from repertory.config import rules
from repertory.config.files import ConfigFile
from repertory.config.layers import Fit
from repertory.config.mistakes import explain
from repertory.config.plan import Plan, Setup
from repertory.config.sections import SECTIONS, ShardsSection, UnchosenAlgorithm
from repertory.config.values import Request, Values
from repertory.learner.algorithms import ALGORITHMS, DEFAULTS, default_algorithm
from repertory.machine import Machine
from repertory.protos.spec import Task
from repertory.protos.support.errors import InputError
from repertory.protos.support.settings import Section, ShapesNetworks


def resolve(request: Request, task: Task, machine: Machine) -> Plan:
    values, built = _sections(request, task, machine)
    # The task was looked at before the keys of its observation had been sorted.
    spec = task.spec.hiding(built["env"].critic_only, built["env"].ignore)
    if built["selfplay"].enabled and not spec.game:
        if not spec.is_multi_agent:
            raise InputError(
                f"selfplay.enabled needs a PettingZoo game, and {built['env'].id} is none"
            )
        spec = spec.model_copy(update={"game": "simultaneous"})
    if spec != task.spec:
        values, built = _sections(request, task := task._replace(spec=spec), machine)
    plan = Plan(
        **built,
        **Setup.facts(built),
        spec=task.spec,
        copies=task.copies or built["actors"].envs,
        may_have_fewer_envs=not (
            values.is_given("actors", "envs") or task.is_numbered or task.copies
        ),
        may_cut_warmup=built["run"].defaults != "plain"
        and not values.is_given("replay", "warmup_rows"),
        text=_as_file(request, values, built).text(),
        notes=tuple(_describe_fits(values)),
        warnings=(),
        changes=rules.changes(values.replaced(), built),
    )
    rules.check_task(plan, task)
    return Plan.of(plan, warnings=tuple(rules.warnings(plan, task, values.is_chosen)))


def resolve_setup(request: Request) -> Setup:
    _, built = _sections(request, None, Machine())
    shards = ShardsSection(**built["replay"].model_dump(include=set(ShardsSection.model_fields)))
    return Setup.of(SimpleNamespace(**built), replay=shards, **Setup.facts(built))


def preview(request: Request) -> tuple[dict[str, Any], ConfigFile]:
    """The sections and their file, as far as they are known without the task. Bad settings are
    refused here, before anything is started."""
    values, built = _sections(request, None, Machine())
    return built, _as_file(request, values, built)


def _sections(
    request: Request, task: Task | None, machine: Machine
) -> tuple[Values, dict[str, Any]]:
    values = Values(request, _algorithm(request, task), task, machine)
    if not values.is_set("env", "id"):
        if values.get("run", "resume"):
            folder = values.get("run", "dir")
            lack = f"{folder} holds no run to resume, and no environment is given for a new one"
            raise InputError(lack if folder else "--resume needs --run-dir")
        raise InputError("no environment: give --env, env.id, or a preset")
    built = {name: _section(values, name) for name in SECTIONS}
    rules.check_together(SimpleNamespace(**built))
    if request.stored is not None:
        rules.check_resume(values.replaced(), built)
    elif request.source:
        rules.check_warm_start(request.source, built, values.is_given)
    rules.check_centring(built["algo"])
    return values, built


def _algorithm(request: Request, task: Task | None) -> str:
    """The one that is named, or the stored run's, or the source's, or that which suits the task."""
    layers = request.given, request.stored or {}, request.source
    given, stored, source = (_algorithm_name(each.get("algo", {}).get("name")) for each in layers)
    if not (name := given or stored or source):
        if not task:
            return "auto"
        is_sorted = "critic_only" in request.given.get("env", {})
        defaults = Values(request, "auto", None, Machine()).get("run", "defaults")
        spec = task.spec.hiding(() if is_sorted else task.privileged)
        is_for_speed = defaults == "fitted" or spec.game == "simultaneous"  # Rainbow cannot mix.
        return default_algorithm(spec, is_for_speed)
    if name not in ALGORITHMS and ":" not in name:
        raise InputError(
            f"unknown algorithm {name!r}. Choose from: {', '.join(ALGORITHMS)}, or give your own "
            "as module:Class"
        )
    rules.check_unchanged("algo.name", stored or name, name, ShapesNetworks)
    return name


def _algorithm_name(written: Any) -> str | None:
    if ":" in (name := str(written or "auto").strip()):
        return name
    name = name.lower() if name.lower() in ALGORITHMS else name.lower().replace("_", "-")
    return None if name == "auto" else name


def _section(values: Values, name: str) -> Section:
    if name == "algo" and not values.entry:
        return _unchosen(values.section(name))
    algorithm = values.algorithm if values.entry else None
    return _build(values.kinds[name], values.section(name), name, algorithm)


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


def _as_file(request: Request, values: Values, built: dict[str, Any]) -> ConfigFile:
    layer = {name: section.model_dump(mode="json") for name, section in built.items()}
    layer["algo"] = {"name": values.algorithm} | layer["algo"]
    for name, key, fit in values.fits():
        layer[name][key] = Fit(layer[name][key], fit.inputs)
    return ConfigFile(layer, request.preset, request.steered)


def _describe_fits(values: Values) -> Iterator[str]:
    """A line for each set of causes, with the settings that they have moved."""

    def is_telling(whole_name: str, value: Any) -> bool:
        """Most inputs are switches in their usual place."""
        if whole_name in ("env.id", "actors.count"):
            return whole_name == "actors.count" or bool(batched_suite(value))
        if not values.is_setting(whole_name) or isinstance(value, float | list):
            return bool(value)
        return bool(value and value != values.default(*whole_name.split(".")))

    moved: dict[str, list[str]] = {}
    for name, key, fit in sorted(values.fits(), key=lambda each: each[:2]):
        # What is only turned off, such as noise on top of SAC's own, would mislead.
        if (value := values.get(name, key)) not in (values.default(name, key), 0, "none"):
            causes = ", ".join(_show(*each) for each in fit.inputs.items() if is_telling(*each))
            moved.setdefault(causes or values.algorithm, []).append(_show(f"{name}.{key}", value))
    for causes, settings in moved.items():
        yield f"{', '.join(settings)} (from {causes})"


def _show(name: str, value: Any) -> str:
    if isinstance(value, dict) and value:
        return ", ".join(_show(f"{name}.{key}", item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"{name}={','.join(_show('', item)[1:] for item in value)}"
    if isinstance(value, bool):
        return f"{name}={str(value).lower()}"
    return f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
