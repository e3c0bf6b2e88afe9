"""Experiment trackers. Each client has a process of its own, which follows the run's journal.

So a tracker that is slow or down holds up nothing, and catches up when it is back.
"""
