"""Errors and warnings that any role may give, and the parts of their messages."""

import difflib
import logging
import traceback
from collections.abc import Iterable
from types import FrameType

logger = logging.getLogger("repertory.notices")

_NOT_THEIRS = {"repertory", "importlib", "_frozen_importlib", "contextlib"}
MAX_TOPICS = 100
_topics: set[str] = set()


class InputError(ValueError):
    """The user asked for something that cannot work. The message is all they need to see."""


class RunFailedError(RuntimeError):
    """The run could not go on. The message holds the cause, with a worker's traceback if any."""


class DivergedError(FloatingPointError):
    """A loss or a weight is no longer finite."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"training diverged: {what} is not finite. Try a lower algo.lr, or algo.max_grad_norm"
        )


def nearest(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The name that `word` is likely a slip for, in any case, if one is near enough."""
    by_lower = {name.lower(): name for name in names}
    matches = difflib.get_close_matches(word.lower(), by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None


def printable(text: str) -> str:
    """Others' text, which then cannot break a line or move the cursor."""
    return "".join(each if each.isprintable() else "?" for each in text)


def modules_in(error: BaseException) -> list[str]:
    """Those that the error has passed through, ending with the one that raised it."""
    return [_module(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]


def users_frames(error: BaseException) -> str:
    """Lines to put after a message, which show where other code than ours raised the error."""
    steps = traceback.walk_tb(error.__traceback__)
    theirs = (step for step in steps if _module(step[0]).partition(".")[0] not in _NOT_THEIRS)
    return "".join(["\n", *traceback.StackSummary.extract(theirs).format()]).rstrip()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def warn_once(text: str, topic: str | None = None) -> None:
    """Once in a process for each `topic`, which is the text unless it is given."""
    if (topic or text) not in _topics and len(_topics) < MAX_TOPICS:
        _topics.add(topic or text)
        logger.warning("%s", text)


def forget_warnings() -> None:
    """For the start of a run, which is told what an earlier one in this process was."""
    _topics.clear()
