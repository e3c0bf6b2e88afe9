"""Reads and writes the YAML of configs: safely, within limits, and without altering text."""

import re
import unicodedata
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError
from yaml.scanner import ScannerError

from repertory.protos.support.errors import InputError

MAX_BYTES = 24 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 reads 1e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-01 as a date. These do not.
_SCALARS = {
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(?i:inf|nan)",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "null": r"~|(?i:null)|None|",
    "merge": r"<<",
}
# Word processors put these in place of a space, a quote or a minus, and YAML takes them for text.
_DASH = "[\u2010-\u2015\u2212\uff0d]"
_PASTED = re.compile(
    r"[\u00a0\u2000-\u200b\u202f\u2060\ufeff]|^\s|(?<=:)\s|\s$"
    r"|^[\u2018\u201a\u201c-\u201e]|^\u2019(?=.*\u2019$)"
    rf"|^{_DASH}(?= |[\d.].*\d$|\d$)|(?<=\d[eE]){_DASH}(?=\d+$)"
)


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise _problem(f"the key {key.value!r} is given twice", key)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.CSafeDumper):
    """Quotes whatever either this loader or a standard one would not read as text."""

    _own_reading = _Loader("")

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if tag == _TAG + "str" and implicit[0]:
            return self._own_reading.resolve(kind, value, implicit)
        return tag

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))
_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence(_TAG + "seq", items, flow_style=True)
)


def dump(data: Any, on_one_line: bool = False) -> str:
    # With escapes it is ASCII, which survives any terminal or editor on its way back here.
    style: Any = {"default_flow_style": True, "width": 2**30} if on_one_line else {"width": 100}
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=False, **style)


def read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def parse(text: str | bytes, source: str) -> Any:
    """`source` names the text in errors. Bytes are UTF-8, or UTF-16 with a byte order mark."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{source} is larger than a config may be ({MAX_BYTES // 2**20} MiB)")
    if isinstance(text, bytes):  # YAML allows a tab on a line without content. libyaml does not.
        text = re.sub(rb"(?m)^\t[ \t]*(?=#|\r?$)", b"", text)
    try:
        _check_events(text)
        return yaml.load(text, _Loader)
    except (ReaderError, UnicodeError):
        remedy = ". Save the file as UTF-8" if isinstance(text, bytes) else ""
        raise InputError(f"{source} is not YAML text{remedy}") from None
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{source}, {_explain(error, text)}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, TypeError, IndexError) as error:
        raise InputError(f"{source} is not YAML text: {str(error).splitlines()[0]}") from None


def parse_argument(text: str, source: str) -> Any:
    """A value from the command line, where a `#` is never meant to start a comment."""
    value = parse(text, source)
    node = yaml.compose(text, _Loader)
    if "#" in text[node.end_mark.index if node else 0 :]:
        raise InputError(
            f"{source}: YAML would drop everything from the #. Put the value in quotes that the "
            "shell passes on, as in '\"a #1\"'"
        )
    return value


def _check_events(text: str | bytes) -> None:
    """Works on the parser's events, so nothing has been built or expanded yet."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, _Loader):
        values += 1
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # For an alias inside itself.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent):
            cause = None if event.style else _name_pasted(event.value)
            if cause:
                raise _problem(cause, event)
        if len(opened) > MAX_DEPTH:
            raise _problem(f"nesting is deeper than {MAX_DEPTH} levels", event)
        if values > MAX_VALUES:
            raise _problem(f"there are over {MAX_VALUES:,} values, with aliases expanded", event)


def _explain(error: yaml.MarkedYAMLError, text: str | bytes) -> str:
    """The library's message, unless it has stopped at a character that cannot be seen."""
    mark = error.problem_mark or error.context_mark
    assert mark
    lines = (text if isinstance(text, str) else text.decode(errors="replace")).split("\n")
    at = "".join(lines[mark.line : mark.line + 1])[mark.column :][:1]
    cause = "a tab is used for indentation. Use spaces" if at == "\t" else _name_pasted(at)
    found = f", at {at!r}" * (isinstance(error, ScannerError) and bool(at.strip()))
    return f"line {mark.line + 1}: {cause or f'{error.problem or error.context}{found}'}"


def _name_pasted(unquoted: str) -> str | None:
    if unquoted.isascii() or not (found := _PASTED.search(unquoted)):
        return None
    name = unicodedata.name(found[0], "a control character").lower()
    return (
        f"{unquoted[:40]!r} has U+{ord(found[0]):04X} ({name}). Type it plainly, or put the text "
        "in straight quotes to keep it"
    )


def _problem(message: str, place: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=place.start_mark)
