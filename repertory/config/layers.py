"""Layers of settings as they were written, by section, and how later ones override earlier ones."""

from collections.abc import Iterable, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from repertory.config import yaml_text
from repertory.config.mistakes import all_keys, suggest, unknown_section
from repertory.config.sections import SECTIONS
from repertory.learner.algorithms import ALGORITHMS
from repertory.learner.settings import CriticSettings
from repertory.protos.support.definitions import reference_to
from repertory.protos.support.errors import InputError
from repertory.protos.support.settings import Trait, having

Layer = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Fit:
    """A value that a formula gave, with what the formula read. A layer may hold one as a value."""

    value: Any
    inputs: dict[str, Any]


def as_layer(given: Mapping[Any, Any]) -> Layer:
    """Checks the two levels, and forgives case and hyphens in keys, `algo: td3` and `env: ID`."""
    layer: Layer = {}
    for written, values in given.items():
        if (name := _key(written)) not in SECTIONS:
            keys = map(_key, values) if isinstance(values, Mapping) else ()
            raise unknown_section(str(written), name, keys)
        section = layer.setdefault(name, {})
        names_code = having(CriticSettings if name == "algo" else SECTIONS[name], Trait.CODE)
        for key, value in _as_mapping(name, values).items():
            if (key := _key(key)) in section:
                raise InputError(f"{name}.{key} is given twice")
            # The caller may go on to fill the same list or mapping for another config.
            value = copy(value) if isinstance(value, list | dict) else value
            section[key] = _by_name(value) if key in names_code else value
    return layer


def merge(*layers: Layer) -> Layer:
    """Later layers win, setting by setting, and item by item in a setting that is a mapping."""
    merged: Layer = {}
    for layer in layers:
        for name, values in layer.items():
            section = merged.setdefault(name, {})
            for key, value in values.items():
                adds = isinstance(value, dict) and value and isinstance(section.get(key), dict)
                section[key] = section[key] | value if adds else value
    return merged


def parse_assignments(assignments: Iterable[str]) -> Layer:
    """`section.key=value`, or `section.key.item=value` inside a mapping. Values are YAML."""
    layer: Layer = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        section, *keys = path.strip().split(".", 2)
        if not equals or not keys:
            hint = suggest(_key(section), None, all_keys()) if equals else ""
            raise InputError(f"--set takes section.key=value, not {assignment!r}{hint}")
        value = yaml_text.parse_argument(text, f"--set {path}")
        if len(keys) == 2:
            value = {keys[1]: value}
        layer = merge(layer, as_layer({section: {keys[0]: value}}))
    return layer


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Fit) else value


def _as_mapping(name: str, values: Any) -> Mapping[Any, Any]:
    if isinstance(values, BaseModel):
        # The class of typed settings says which algorithm is meant.
        named = [each for each, entry in ALGORITHMS.items() if entry.Settings is type(values)]
        return ({"name": named[0]} if named else {}) | values.model_dump(exclude_unset=True)
    if name in ("algo", "env") and (isinstance(values, str) or callable(values)):
        return {"name" if name == "algo" else "id": values}
    if name == "env" and hasattr(values, "reset"):
        raise InputError(
            "env takes the environment's class, or a function that makes one, and not an "
            "instance: each worker builds its own copies"
        )
    if not isinstance(values, Mapping | None):
        example = next(iter(SECTIONS[name].model_fields))
        raise InputError(f"{name} is a section, so it holds settings such as {name}.{example}")
    return values or {}


def _by_name(value: Any) -> Any:
    """With a reference in place of each class or function."""
    if isinstance(value, list | tuple):
        return [_by_name(item) for item in value]
    if isinstance(value, Mapping) and "id" in value:
        return {**value, "id": _by_name(value["id"])}
    return reference_to(value) if callable(value) else value


def _key(written: Any) -> str:
    return str(written).strip().lower().replace("-", "_")
