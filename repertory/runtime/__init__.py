"""Runs the roles, inline or on Ray: loops, deadlines, pacing and healing."""
