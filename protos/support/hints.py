"""Suggestions for a mistyped name."""

import difflib
from collections.abc import Iterable


def nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The name that `word` is likely a slip for, in any case, if one is near enough."""
    by_lower = {name.lower(): name for name in names}
    matches = difflib.get_close_matches(word.lower(), by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None
