"""Builders make a benchmark from a user's own data."""

from forwhom.operators.build.builder import Builder
from forwhom.operators.build.pairs import PairsBuilder
from forwhom.operators.build.suite import SuiteBuilder

BUILDERS: dict[str, type[Builder]] = {"pairs": PairsBuilder, "long_horizon": SuiteBuilder}

__all__ = ["BUILDERS", "Builder"]
