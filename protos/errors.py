"""The earlier name of `protos.support.errors`, for algorithms that were written against it."""

from protos.support.errors import *  # noqa: F403
