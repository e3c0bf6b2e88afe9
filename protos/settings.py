"""The earlier name of `protos.support.settings`, for algorithms that were written against it."""

from protos.support.settings import *  # noqa: F403
