"""Rewrites the parts of the manual that come from the code.

Each lies between `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a function here.
"""

import json
import re
import sys
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import typer
from pydantic.fields import FieldInfo

from repertory.actors.envs.environments import read_task
from repertory.cli.app import app
from repertory.config.loading import load_request
from repertory.config.resolver import resolve, resolve_setup
from repertory.config.sections import SECTIONS, Reservation
from repertory.learner.algorithms import ALGORITHMS
from repertory.machine import Machine
from repertory.monitor import prometheus
from repertory.protos.support.settings import Fixed, Trait

ROOT = Path(__file__).parent.parent
GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The legend is in docs/configuration.md.
LETTERS = {Trait.ONE_INVOCATION: "R", Trait.SHAPES_RETURNS: "B", Trait.LIVE: "L"}
TASKS = {"continuous": "Pendulum-v1", "discrete": "CartPole-v1", "mixed": "examples.golf:Golf"}
COLUMNS = "n_step", "atoms", "batch_size", "tau", "target_period", "policy_period"
SWITCHES = "layer_norm", "critic_layer_norm", "double", "dueling", "noisy"


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    first, *others = (f"| {' | '.join(line)} |\n" for line in (header, *rows))
    return first + "|---" * len(header) + "|\n" + "".join(others)


def item(name: str, text: str | None) -> str:
    return f"- {name}: {' '.join(text.split())}\n" if text else f"- {name}\n"


def shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')


def algorithms() -> str:
    def row(name: str) -> list[str]:
        request = load_request(env=TASKS[ALGORITHMS[name].actions], algo=name)
        plan = resolve(request, read_task(resolve_setup(request).env), Machine())
        values = plan.algo.model_dump()
        parts = [f"`{key}`" for key in SWITCHES if values.get(key)]
        parts += ["prioritised replay"] * plan.replay.prioritized
        if plan.algo.max_grad_norm:
            parts.append(f"`max_grad_norm={shown(plan.algo.max_grad_norm)}`")
        if plan.exploration.scale:
            parts.append(f"`{plan.exploration.kind}` exploration")
        return [f"`{name}`", *(shown(values.get(key, "-")) for key in COLUMNS), ", ".join(parts)]

    rows = (row(name) for name in ALGORITHMS if name != "bc")
    return table(["Algorithm", *(f"`{key}`" for key in COLUMNS), "Also"], rows)


def setting(key: str, field: FieldInfo) -> str:
    assert field.description, f"{key} has no docstring"
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    notes = [field.description]
    if typing.get_origin(field.annotation) is typing.Literal:
        others = (each for each in typing.get_args(field.annotation) if each != default)
        if unnamed := [f"`{each}`" for each in others if f"`{each}`" not in field.description]:
            notes.append(f"Also {', '.join(unnamed)}.")
    for mark in field.metadata:
        if isinstance(mark, Fixed):
            letter = "F" if mark.warm_start in ("free", "set in both") else "N"
            notes.append(f"**{letter}**" + f", with `{mark.only_with}`" * bool(mark.only_with))
        elif isinstance(mark, Trait) and mark in LETTERS:
            notes.append(f"**{LETTERS[mark]}**")
    name = f"`{key}`" if default in (None, (), {}) else f"`{key}` ({shown(default)})"
    return item(name, " ".join(notes))


def algorithm_settings() -> Iterator[str]:
    """Grouped by the algorithms that have them."""
    kinds = {name: entry.Settings.model_fields for name, entry in ALGORITHMS.items()}
    groups: dict[tuple[str, ...], list[str]] = {}
    for key, field in {k: f for fields in kinds.values() for k, f in fields.items()}.items():
        owners = tuple(name for name, fields in kinds.items() if key in fields)
        groups.setdefault(owners, []).append(setting(key, field))
    for owners, items in groups.items():
        if len(owners) < len(kinds):
            yield f"For {', '.join(f'`{name}`' for name in owners)}:\n"
        yield "".join(items)


def settings() -> str:
    def listed(fields: Mapping[str, FieldInfo]) -> str:
        return "".join(setting(key, field) for key, field in fields.items())

    parts, shared = [], Reservation.model_fields
    for name, kind in SECTIONS.items():
        own = {
            key: field
            for key, field in kind.model_fields.items()
            if key not in shared or field.description != shared[key].description
        }
        parts += [f"## `{name}`\n", *(algorithm_settings() if name == "algo" else [listed(own)])]
    placed = ", ".join(f"`{name}`" for name, k in SECTIONS.items() if issubclass(k, Reservation))
    return "\n".join([*parts, "## Placement\n", f"Each of {placed} takes:\n", listed(shared)])


def commands() -> str:
    """An option that an earlier command has described is only named."""
    parts, described = [], set()
    for name, command in typer.main.get_command(app).commands.items():
        usage, items, repeated = [name], [], []
        for each in command.params:
            if each.param_type_name == "argument":
                usage.append(each.metavar)
                continue
            flags = "/".join([*each.opts, *each.secondary_opts])
            if (flags, each.help) in described:
                repeated.append(f"`{flags}`")
                continue
            described.add((flags, each.help))
            value = "" if each.is_flag else f" {each.metavar or each.name.upper()}"
            default = f" ({each.default})" if value and each.default is not None else ""
            note = " (required)" if each.required else default
            items.append(item(f"`{flags}{value}`{note}", each.help))
        if repeated:
            items.append(item("As above", ", ".join(repeated)))
        parts += [f"## `{' '.join(usage)}`\n", f"{' '.join(command.help.split())}\n"]
        parts += ["".join(items)] * bool(items)
    return "\n".join(parts)


def metrics() -> str:
    series = [(each.name, each.labels, each.help) for each in prometheus.SERIES]
    series.append((prometheus.RPC_HISTOGRAM, ("method",), prometheus.RPC_HISTOGRAM_HELP))
    return "".join(
        item(f"`repertory_{name}" + f"{{{','.join(labels)}}}" * bool(labels) + "`", text)
        for name, labels, text in series
    )


def pages() -> dict[Path, str]:
    def filled(match: re.Match[str]) -> str:
        return f"{match[1]}{globals()[match[2]]()}{match[3]}"

    texts = {path: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
    return {path: GENERATED.sub(filled, t) for path, t in texts.items() if GENERATED.search(t)}


if __name__ == "__main__":
    sys.path.append(str(ROOT))  # For the example among `TASKS`.
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
