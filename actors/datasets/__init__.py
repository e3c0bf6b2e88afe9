"""Minari data sets: reading them as rows for replay, and recording them."""
