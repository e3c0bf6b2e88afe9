"""The origin of transitions: the settings that give them meaning, and the run that wrote them.

Transitions of two environments or discounts can have the same shapes. A shard that outlives a run
tells them apart by origin. protos/replay.proto gives the format.
"""

import json
from functools import lru_cache
from typing import NamedTuple

from repertory.protos.codec import MalformedError

MAX_ORIGIN_CHARACTERS = 4096
# Starts a value that stands for a long or secret one.
DIGEST_PREFIX = "sha256:"


class Origin(NamedTuple):
    """The id of a run, and the settings under which it made its transitions.

    `settings` is None for a shard that holds transitions from before and after the run changed
    them.
    """

    run: str
    settings: dict[str, str] | None

    @classmethod
    def parse(cls, text: str) -> "Origin":
        if len(text) > MAX_ORIGIN_CHARACTERS:
            raise MalformedError(f"an origin has at most {MAX_ORIGIN_CHARACTERS} characters")
        try:
            fields = json.loads(text)
            settings = fields["settings"]
            return cls(fields["run"], None if settings is None else dict(settings.items()))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise MalformedError("an origin is a JSON object with `run` and `settings`") from None

    def text(self) -> str:
        return json.dumps(self._asdict(), sort_keys=True, separators=(",", ":"))


def conflict(held: str, offered: str) -> str | None:
    """Why a shard whose transitions have the origin `held` must refuse `offered`, or None."""
    if not held or not offered or held == offered:
        return None
    old, new = Origin.parse(held), Origin.parse(offered)
    # A run may be resumed with other environment settings, and keeps its transitions.
    if old.run and old.run == new.run:
        return None
    if old.settings is None or new.settings is None:
        return "holds transitions of another run, which was resumed with other environment settings"
    differences = [
        _describe(key, str(old.settings.get(key, "unset")), str(new.settings.get(key, "unset")))
        for key in sorted(old.settings | new.settings)
        if old.settings.get(key) != new.settings.get(key)
    ]
    if not differences:
        return None
    return f"holds transitions made with other settings: {'; '.join(differences)}"


@lru_cache(maxsize=16)  # It is called for every insert.
def after_insert(held: str, offered: str) -> str:
    """A shard's origin once it has stored transitions of `offered`. Raises if it must not."""
    if not offered or held == offered:
        return held
    new = Origin.parse(offered)
    if not held:
        return offered
    if problem := conflict(held, offered):
        raise MalformedError(f"it {problem}")
    return held if Origin.parse(held).settings == new.settings else Origin(new.run, None).text()


def _describe(key: str, old: str, new: str) -> str:
    if old.startswith(DIGEST_PREFIX) or new.startswith(DIGEST_PREFIX):
        return f"{key} is different"
    return f"{key} is {old} there and {new} here"
