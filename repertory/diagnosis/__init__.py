"""Finds why a run does not learn, from its journal and its settings."""
