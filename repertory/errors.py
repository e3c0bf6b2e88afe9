"""Errors of a run as a whole."""


class RunFailedError(RuntimeError):
    """The run could not go on. The message holds the cause, with a worker's traceback if any."""
