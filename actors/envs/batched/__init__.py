"""Batched simulators, which step many copies of a task at once, as Gymnasium `VectorEnv`s."""
