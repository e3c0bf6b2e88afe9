"""Warnings that many steps, or many copies of an environment, would otherwise repeat."""

import logging

logger = logging.getLogger("repertory.notices")

MAX_TOPICS = 100
_topics: set[str] = set()


def warn_once(text: str, topic: str | None = None) -> None:
    """Once in a process for each `topic`, which is the text unless it is given."""
    if (topic or text) not in _topics and len(_topics) < MAX_TOPICS:
        _topics.add(topic or text)
        logger.warning("%s", text)


def forget_warnings() -> None:
    """For the start of a run, which is told what an earlier one in this process was."""
    _topics.clear()
