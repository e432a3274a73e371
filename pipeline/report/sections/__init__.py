"""Each gives its part of the report, or None for a run that has nothing for it."""

from forwhom.pipeline.report.sections import learning, long_horizon, probes, reasoning, simulation

SECTIONS = (probes.section, long_horizon.section, reasoning.section, learning.section, simulation.section)
