"""Text in a config stays as it was typed, and what only looks like syntax is named."""

import random

import pytest

from repertory import load_config
from repertory.config import yaml_text
from repertory.config.layers import parse_assignments
from repertory.protos.support.errors import InputError
from tests.plans import to_yaml

PATH = "2024\u201325/Bob\u2019s.csv"
ODD = "\u00a0\u200b\u2212\u2013\u201c\u201d\u2018\u2019\t :#a5é"


@pytest.fixture
def read(tmp_path):
    def kwargs_of(lines, encoding="utf-8"):
        text = f"algo: sac\nenv:\n  id: A\n  kwargs:\n    {lines}\n"
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "mine.yaml").env.kwargs

    return kwargs_of


def set_kwarg(typed):
    changes = parse_assignments([f"env.kwargs.x={typed}"])
    return load_config({"env": "A", "algo": "sac"}, **changes)


def test_quoted_text_stays_in_a_file_in_set_and_in_the_saved_config(read, tmp_path):
    rng = random.Random(0)
    drawn = ["".join(rng.choices(ODD, k=rng.randint(1, 6))) for _ in range(40)]
    for text in PATH, "\t", " ", "a:\tb\t# c", "\u22125", *drawn:
        quote = rng.choice("\"'")
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
        assert read(f"x: {quote}{text}{quote}", encoding) == {"x": text}
        config = set_kwarg(f"{quote}{text}{quote}")
        assert config.env.kwargs == {"x": text}
        (tmp_path / "saved.yaml").write_text(to_yaml(config))
        assert load_config(tmp_path / "saved.yaml").env.kwargs == {"x": text}


@pytest.mark.parametrize("text", [PATH, "2024\u201325", "a \u201cb\u201d", "\u201990s", "a#1"])
def test_dashes_and_quotes_inside_unquoted_text_stay(read, text):
    assert read(f"x: {text}") == set_kwarg(text).env.kwargs == {"x": text}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("\u201ctd3\u201d", "left double quotation mark"),
        ("[\u2018a, b\u2019]", "left single quotation mark"),
        ("\u201ca: b\u201d", "left double quotation mark"),
        ("\u22125", "minus sign"),
        ("[1, 1e\u22124]", "minus sign"),
        ("\u20130.5", "en dash"),
        ("\n      \u2013 a\n      \u2013 b", "en dash"),
        ("5\u00a0", "no-break space"),
        ('"a"\u00a0# note', "no-break space"),
        ("{a:\u00a01}", "no-break space"),
        ("{a:\u30001}", "ideographic space"),
        ("\n\u00a0\u00a0a: 1", "no-break space"),
        ("\n      a:\u00a01\n      b: 2", "no-break space"),
        ("tr\u200bue", "zero width space"),
    ],
)
def test_a_pasted_character_that_passes_for_syntax_is_named(read, value, cause):
    with pytest.raises(InputError, match=rf"mine.yaml, line [56]: .*\({cause}\)"):
        read(f"x: {value}")
    with pytest.raises(InputError, match=rf"--set env.kwargs.x.*\({cause}\)"):
        set_kwarg(value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32", "mac-roman"])
def test_other_encodings_are_not_guessed(read, encoding):
    with pytest.raises(InputError, match=r"mine\.yaml .* Save the file as UTF-8"):
        read(f'x: "{PATH}"', encoding)


@pytest.mark.parametrize("value", ["#ff0000", "take #1.csv", "[1] # one"])
def test_set_does_not_drop_text_as_a_comment(value):
    with pytest.raises(InputError, match="drop everything from the #"):
        set_kwarg(value)


def test_any_text_is_read_or_refused_with_an_input_error():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        text = "".join(rng.choices(ODD + "\n[]{}'\"-|\0\udcff", k=rng.randint(0, 8)))
        try:
            yaml_text.parse_argument(text, "")
        except InputError:
            refused += 1
    assert 200 < refused < 1800
