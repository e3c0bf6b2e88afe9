"""Rewrites the generated part of docs/configuration.md and docs/metrics.md from the code."""

import json
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from repertory import Config
from repertory.config.sections import SECTIONS
from repertory.learner.algorithms import ALGORITHMS
from repertory.monitor import prometheus
from repertory.protos.support.settings import Fixed, Trait

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- What follows is generated from the code by `make generate`. -->\n"
_TOLD = Trait.PATH, Trait.ONE_INVOCATION, Trait.SHAPES_RETURNS


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(' '.join(c.split()) for c in line)} |\n" for line in lines)


def value(setting: Any) -> str:
    if setting in (None, (), {}, []):
        return "unset" if setting is None else "empty"
    return f"`{json.dumps(setting).strip(chr(34))}`"


def meaning(field: FieldInfo) -> str:
    is_choice = typing.get_origin(field.annotation) is typing.Literal
    choices = ", ".join(f"`{each}`" for each in typing.get_args(field.annotation))
    assert field.description, f"{field} has no docstring"
    notes = [f"One of {choices}."] if is_choice else []
    notes += [fixed(each) for each in field.metadata if isinstance(each, Fixed)]
    notes += [each.value for each in field.metadata if each in _TOLD]
    return " ".join([field.description, *notes])


def fixed(mark: Fixed) -> str:
    warm_start = "" if mark.warm_start in ("free", "set in both") else " and with `--init-from`"
    condition = f", while `{mark.only_with}` is true" if mark.only_with else ""
    return f"Fixed on resume{warm_start}{condition}."


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return value(field.get_default(call_default_factory=True))


def algorithm_rows() -> Iterator[list[str]]:
    kinds = {name: entry.Settings.model_fields for name, entry in ALGORITHMS.items()}
    for key, field in {k: f for fields in kinds.values() for k, f in fields.items()}.items():
        owners = [name for name, fields in kinds.items() if key in fields]
        scope = "all" if len(owners) == len(kinds) else ", ".join(owners)
        yield [f"`{key}`", default(field), scope, meaning(field)]


def changed_defaults() -> Iterator[list[str]]:
    for name in ALGORITHMS:
        config = Config(env="any", algo=name)
        changes = [
            f"`{section}.{key}` {value(getattr(settings, key))}"
            for section, settings in config
            for key, field in type(settings).model_fields.items()
            if key not in ("id", "name")
            and getattr(settings, key) != field.get_default(call_default_factory=True)
        ]
        yield [f"`{name}`", ", ".join(changes)]


def configuration() -> str:
    parts = []
    for name, kind in SECTIONS.items():
        parts.append(f"## `{name}`\n")
        if name == "algo":
            parts.append(table(["Key", "Default", "Algorithms", "Meaning"], algorithm_rows()))
            parts.append("Each algorithm changes some defaults:\n")
            parts.append(table(["Algorithm", "Defaults"], changed_defaults()))
        else:
            rows = ([f"`{key}`", default(f), meaning(f)] for key, f in kind.model_fields.items())
            parts.append(table(["Key", "Default", "Meaning"], rows))
    return "\n".join(parts)


def metrics() -> str:
    rows = [(s.name, s.kind, s.labels, s.help) for s in prometheus.SERIES]
    rows.append((prometheus.RPC_HISTOGRAM, "histogram", ("method",), prometheus.RPC_HISTOGRAM_HELP))
    return table(
        ["Metric", "Type", "Labels", "Meaning"],
        (
            [f"`repertory_{name}`", kind, ", ".join(labels), text]
            for name, kind, labels, text in rows
        ),
    )


def pages() -> dict[Path, str]:
    return {
        path: path.read_text(encoding="utf-8").partition(MARK)[0] + f"{MARK}\n{build()}"
        for build in (configuration, metrics)
        if (path := DOCS / f"{build.__name__}.md")
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
