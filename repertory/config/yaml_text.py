"""Reads YAML as people type and save it, safely and within limits."""

import codecs
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from protos.errors import InputError

MAX_BYTES = 64 * 2**10
MAX_DEPTH = 16
MAX_ALIASES = 64
MAX_EXPANDED_NODES = 20_000

_TAG = "tag:yaml.org,2002:"
# Word processors and web pages put these in place of what was typed.
_LOOKALIKES = str.maketrans(
    {"\u00a0": " ", "\u200b": "", "\ufeff": "", "\u2212": "-", "\u2013": "-", "\x1a": ""}
    | {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'"}
)
# YAML 1.1 reads 1e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-01 as a date. These do not.
_SCALARS = {
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(?i:inf|nan)",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "null": r"~|(?i:null)|None|",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _problem(f"the key {key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either this loader or a standard one would not read as text."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if tag == _TAG + "str" and implicit[0]:
            return _Loader("").resolve(kind, value, implicit)
        return tag


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence(_TAG + "seq", items, flow_style=True)
)


def dump(data: Any) -> str:
    # Escapes keep the lookalike characters from being replaced when the text is read back.
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=False, width=100)


def read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return read_bytes(data, str(path))


def read_bytes(data: bytes, path: str) -> Any:
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than a config may be ({MAX_BYTES // 1024} KiB)")
    return parse(_decode(data), path)


def parse(text: str, source: str) -> Any:
    text = text.translate(_LOOKALIKES)
    # A tab is harmless after a value or between it and its key, and ambiguous as indentation.
    text = re.sub(r"(?<=:)\t+|[ \t]+(?=\r?$)|\t+(?=#)", " ", text, flags=re.MULTILINE)
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        cause = error.problem or error.context or ""
        if "'\\t'" in cause:
            cause = "a tab is used for indentation. Use spaces"
        mark = error.problem_mark or error.context_mark
        raise InputError(f"{source}, line {mark.line + 1 if mark else 1}: {cause}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, TypeError, IndexError) as error:
        raise InputError(f"{source} is not YAML text: {str(error).splitlines()[0]}") from None


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", "replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", "replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


def _check_limits(text: str) -> None:
    """Works on the parser's events, so nothing has been built or expanded yet."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    nodes = aliases = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            aliases += 1
            if any(anchor == event.anchor for anchor, _ in opened):
                raise _problem("an alias refers to itself", event.start_mark)
            nodes += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = nodes - before
        else:
            nodes += 1
        if len(opened) > MAX_DEPTH:
            raise _problem(f"nesting is deeper than {MAX_DEPTH} levels", event.start_mark)
        if aliases > MAX_ALIASES or nodes > MAX_EXPANDED_NODES:
            limits = f"{MAX_ALIASES} aliases or {MAX_EXPANDED_NODES:,} values with aliases expanded"
            raise _problem(f"there are more than {limits}", event.start_mark)
