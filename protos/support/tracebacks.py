"""Tells the user's part of a traceback from Repertory's."""

import traceback
from types import FrameType

_NOT_THEIRS = {"repertory", "importlib", "_frozen_importlib", "contextlib"}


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
