"""What the settings, the commands and the control service share."""

from repertory.protos.support.errors import RunFailedError

MAX_ACTORS = 4096
ENDED_STATUSES = ("finished", "stopped", "failed", "lost")
# Of the environment, in one actor.
MAX_COPIES = 2**15


class StillStartingError(RunFailedError):
    """The run cannot check this change until it has seen its task."""
