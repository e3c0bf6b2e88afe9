"""Reads and writes the YAML of configs: safely, within limits, and without altering text."""

import re
import unicodedata
from collections.abc import Hashable
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

from repertory.protos.support.errors import InputError

MAX_BYTES = 64 * 2**10
MAX_DEPTH = 16
MAX_ALIASES = 64
MAX_EXPANDED_NODES = 20_000

_TAG = "tag:yaml.org,2002:"
# Word processors and web pages put these in place of what was typed.
_ODD_SPACE = re.compile(r"[\u00a0\u2000-\u200b\u202f\u2060\ufeff]|^\s|(?<=:)\s|\s$")
_CURLY_QUOTE = re.compile(r"^(?:[\u2018\u201a\u201c-\u201e]|\u2019(?=.*\u2019$))")
_DASH = re.compile(r"[\u2010-\u2015\u2212\uff0d]")
# YAML 1.1 reads 1e-4 as text, 010 as 8, 1:30 as 90 and 2024-01-01 as a date. These do not.
_SCALARS = {
    "int": r"[-+]?\d+(_\d+)*",
    "float": r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(?i:inf|nan)",
    "bool": r"(?i:true|false|yes|no|on|off)",
    "null": r"~|(?i:null)|None|",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    """A safe loader that refuses duplicate keys, and pasted characters that pass for syntax."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(f"(?:{form})$")) for name, form in _SCALARS.items()]
    }

    def scan_plain(self) -> yaml.ScalarToken:
        token = super().scan_plain()
        if lookalike := _find_lookalike(token.value):
            character, remedy = lookalike
            raise _problem(
                f"{token.value[:40]!r} has U+{ord(character):04X} "
                f"({unicodedata.name(character, 'a control character').lower()}). {remedy}, or put "
                "the text in straight quotes to keep it",
                token.start_mark,
            )
        return token

    def scan_to_next_token(self) -> None:
        """Skips tabs too, except as indentation. YAML allows that, but PyYAML does not."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            width = next(i for i in count() if self.peek(i) not in " \t")
            is_indentation = self.allow_simple_key and not self.flow_level
            if is_indentation and self.peek(width) not in "#\r\n\0":
                raise _problem("a tab is used for indentation. Use spaces", self.get_mark())
            self.forward(width)
            super().scan_to_next_token()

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

    _own_reading = _Loader("")

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if tag == _TAG + "str" and implicit[0]:
            return self._own_reading.resolve(kind, value, implicit)
        return tag


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence(_TAG + "seq", items, flow_style=True)
)


def dump(data: Any) -> str:
    # With escapes it is ASCII, which survives any terminal or editor on its way back here.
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
    return parse(data, path)


def parse(text: str | bytes, source: str) -> Any:
    """`source` names the text in errors. Bytes are UTF-8, or UTF-16 with a byte order mark."""
    try:
        _check_limits(text)
        return yaml.load(text, _Loader)
    except ReaderError as error:
        remedy = ". Save the file as UTF-8" if isinstance(text, bytes) else ""
        raise InputError(
            f"{source} is not YAML text: it has the code {error.character:#04x} at position "
            f"{error.position}{remedy}"
        ) from None
    except yaml.MarkedYAMLError as error:
        cause = error.problem or error.context or ""
        mark = error.problem_mark or error.context_mark
        raise InputError(f"{source}, line {mark.line + 1 if mark else 1}: {cause}") from None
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


def _find_lookalike(unquoted: str) -> tuple[str, str] | None:
    """A character that seems to be a space, quote or minus but would be read as text, and what to
    do about it. Dashes and apostrophes inside words are text either way, and pass."""
    if found := _ODD_SPACE.search(unquoted):
        return found[0], "Remove it or type a plain space"
    if found := _CURLY_QUOTE.search(unquoted):
        return found[0], "Type \" or ' in its place"
    if found := _DASH.search(unquoted):
        retyped = _DASH.sub("-", unquoted)
        if retyped.startswith("- ") or re.fullmatch(f"---|{_SCALARS['float']}", retyped):
            return found[0], "Type - in its place"
    return None


def _problem(message: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=message, problem_mark=mark)


def _check_limits(text: str | bytes) -> None:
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
