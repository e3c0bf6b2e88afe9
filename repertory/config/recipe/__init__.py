"""The defaults that follow from other settings, the task and the machine: a formula for each.

A formula reads values, never whether they were given, so giving a default's own value changes
nothing. None leaves the algorithm's default. No formula knows an environment's name.
"""

from repertory.config.recipe import collection, exploration, learning, networks
from repertory.config.recipe.formula import FORMULAS

__all__ = ["FORMULAS", "collection", "exploration", "learning", "networks"]
