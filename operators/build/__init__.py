"""Builders make a benchmark from a user's own data."""

from forwhom.operators.build.builder import Builder
from forwhom.operators.build.pairs import PairsBuilder

BUILDERS: dict[str, type[Builder]] = {"pairs": PairsBuilder}

__all__ = ["BUILDERS", "Builder"]
