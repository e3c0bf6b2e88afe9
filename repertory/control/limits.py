"""The ranges that settings and commands share."""

MAX_ACTORS = 4096
MAX_NOISE_SCALE = 100.0
