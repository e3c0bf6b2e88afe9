"""Constants that the settings, the commands and the control service share."""

MAX_ACTORS = 4096
MAX_NOISE_SCALE = 100.0
ENDED_STATUSES = ("finished", "stopped", "failed", "lost")
# Of the environment, in one actor.
MAX_COPIES = 2**15
