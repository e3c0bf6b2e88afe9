"""Deterministic simulation of the real driver, on a fake backend with a clock of its own.

python -m tests.simulation --seeds 10000     many fault schedules
python -m tests.simulation --seed 123        one of them again, with its log
"""
