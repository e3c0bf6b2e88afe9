"""Checks, times and tunes a GPU, as `repertory gpu` or `python -m repertory.learner.tuning`.

It needs only torch, NumPy, pydantic and llvmlite.
"""

MAX_TIME_S = 540.0
