"""Changes to the settings of a live run: which are allowed, and the plan that follows from one."""

from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from repertory.config import rules
from repertory.config.files import ConfigFile, parse_config
from repertory.config.layers import Fit, Layer, merge
from repertory.config.plan import Plan
from repertory.config.resolver import resolve
from repertory.config.sections import SECTIONS
from repertory.config.values import Request
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.settings import AlgorithmSettings
from repertory.machine import Machine
from repertory.protos.spec import Task
from repertory.protos.support.errors import InputError
from repertory.protos.support.settings import Section, Trait, having


def live_keys(section: Section) -> tuple[str, ...]:
    """Of a user's algorithm, only the rates: the rest it has read once, for all we know."""
    is_users = isinstance(section, AlgorithmSettings) and section.name not in ALGORITHMS
    keys = having(type(section), Trait.LIVE)
    rates = *having(AlgorithmSettings, Trait.LIVE), "critic_lr"
    return tuple(key for key in keys if key in rates) if is_users else keys


def live_values(plan: Any, names: Any = SECTIONS) -> Layer:
    """Of a plan, or of those sections that a part of it has."""
    sections = {name: getattr(plan, name) for name in names}
    return {
        k: own.model_dump(mode="json", include={*live_keys(own)}) for k, own in sections.items()
    }


def changed_plan(plan: Plan, asked: Layer, request: Request, task: Task, machine: Machine) -> Plan:
    """`asked` is checked as a resume's settings are. What was fitted from it follows, if that can
    change too. `request` is what this invocation began with."""
    for name, key in ((name, key) for name, own in asked.items() for key in own):
        section = getattr(plan, name)
        if (key in type(section).model_fields) and key not in live_keys(section):
            raise InputError(
                f"{name}.{key} cannot change while the run is live. Of its section, these can: "
                f"{', '.join(live_keys(section)) or 'none'}"
            )
    before = parse_config(plan.text, "the config")
    given = merge(_of_this_invocation(plan), asked)
    found = resolve(Request(given, before.preset, _pinned(before.layer, plan)), task, machine)
    rules.check_attributes(found, task, live_values(plan))
    after = parse_config(found.text, "the config").layer
    sections, layer = {}, {}
    for name in SECTIONS:
        keys, own = live_keys(getattr(plan, name)), getattr(found, name)
        sections[name] = getattr(plan, name).model_copy(update={k: getattr(own, k) for k in keys})
        layer[name] = before.layer[name] | {key: after[name][key] for key in keys}
    steered = before.steered | _overruled(request.given, asked, plan)
    return replace(
        plan,
        **sections,
        is_paced=found.is_paced,
        text=ConfigFile(layer, before.preset, steered).text(),
        warnings=found.warnings,
    )


def _of_this_invocation(plan: Plan) -> Layer:
    keys = {name: {*having(kind, Trait.ONE_INVOCATION)} for name, kind in SECTIONS.items()}
    return {name: getattr(plan, name).model_dump(include=keys[name]) for name in SECTIONS}


def _pinned(layer: Layer, plan: Plan) -> Layer:
    """A fitted value with no inputs follows nothing."""
    return {
        name: {
            key: Fit(value.value, {})
            if isinstance(value, Fit) and key not in live_keys(getattr(plan, name))
            else value
            for key, value in own.items()
        }
        for name, own in layer.items()
    }


def _overruled(given: Layer, asked: Layer, plan: Plan) -> dict[str, Any]:
    """What the command gave, as it was written, of the settings that are now changed."""
    return {
        f"{name}.{key}": to_jsonable_python(value, fallback=repr)
        for name, own in given.items()
        for key, value in own.items()
        if key in asked.get(name, {}) and key not in having(SECTIONS[name], Trait.ONE_INVOCATION)
    }
