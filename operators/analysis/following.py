"""Paired differences that the report on long conversations shows."""

from dataclasses import dataclass

import numpy as np

from forwhom.operators.analysis.cells import Cell, on_shared_items
from forwhom.operators.analysis.grouping import sum_by
from forwhom.operators.analysis.means import Means, Series
from forwhom.operators.analysis.roster import Sample


@dataclass(frozen=True)
class Difference:
    """`first` minus `second`, as means over the same users."""

    first: float
    second: float
    low: float | None
    high: float | None
    users: int
    items: int

    @property
    def value(self) -> float:
        return self.first - self.second


def between_cells(a: Cell, b: Cell) -> Difference | None:
    sample, (first, second) = on_shared_items([a, b])
    if not len(sample):
        return None
    return _difference(sample, first - second, *(sample.whole.user_mean(side.values) for side in (first, second)))


def between_segments(cell: Cell, field: str, first: str, second: str) -> Difference | None:
    """Within each user who has scored items in both."""
    coded, user = cell.roster.fields.get(field), cell.roster.users.codes
    if coded is None or not {first, second} <= set(names := coded.names.to_list()):
        return None
    sides = [cell.scored & (coded.codes == names.index(name)) for name in (first, second)]
    counts = [sum_by(user, side) for side in sides]
    has_both = np.minimum(*counts) > 0
    if not has_both.any():
        return None
    values, means = cell.values(cell.scored), []
    # Each item's part in its user's difference, centred so that a prompt's errors add up as in any other mean.
    parts = np.zeros(len(user))
    for sign, side, count in zip((1, -1), sides, counts, strict=True):
        own = user[side]
        means.append(float((sum_by(own, values[side], len(count))[has_both] / count[has_both]).mean()))
        parts[side] = sign * (values[side] - means[-1]) * sum(counts)[own] / count[own]
    sample = cell.roster.sample(np.logical_or(*sides) & has_both[user])
    floor, ceiling = Series.of(values[sample.chosen], cell.metric.bounds).reach
    series = Series(parts[sample.chosen] + means[0] - means[1], (floor - ceiling, ceiling - floor), True, True)
    return _difference(sample, series, *means)


def _difference(sample: Sample, series: Series, first: float, second: float) -> Difference:
    low, high = (None if np.isnan(bound) else float(bound) for (bound,) in Means(sample.whole, series).interval())
    return Difference(first, second, low, high, **sample.size)
