"""Closes environments whatever goes wrong, since one may hold a licence, a port or a device."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger(__name__)


def close_or_warn(env: Any) -> None:
    """A `close` that fails must not leave the next one undone, or hide an earlier error."""
    try:
        env.close()
    except Exception as error:
        logger.warning("An environment's close raised %r", error)


@contextmanager
def closed_on_error(env: Any | None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if env is not None:
            close_or_warn(env)
        raise
