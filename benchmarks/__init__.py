"""Measurements. Run them from the checkout, one at a time: `python -m benchmarks.NAME`."""
