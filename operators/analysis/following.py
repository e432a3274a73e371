"""Paired differences that the report on long conversations shows."""

from dataclasses import dataclass, replace

import numpy as np

from forwhom.operators.analysis.cells import Cell, on_shared_items
from forwhom.operators.analysis.grouping import Grouping, sum_by
from forwhom.operators.analysis.means import Means, Series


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
    sides = [sample.whole.user_mean(side.values) for side in (first, second)]
    return _difference(Means(sample.whole, first - second), sides, sample.size)


def between_segments(cell: Cell, field: str, first: str, second: str) -> Difference | None:
    """Within each user who has scored items in both."""
    roster, user = cell.roster, cell.roster.users.codes
    coded = roster.fields.get(field)
    if coded is None or not {first, second} <= set(names := coded.names.to_list()):
        return None
    sides = [cell.scored & (coded.codes == names.index(name)) for name in (first, second)]
    has_both = np.minimum(*(sum_by(user, side) for side in sides)) > 0
    if not has_both.any():
        return None
    sample = roster.sample(np.logical_or(*sides) & has_both[user])
    series = Series.of(cell.values(cell.scored)[sample.chosen], cell.metric.bounds)
    apart = Means(Grouping(sample.user, sample.prompt, sides[1][sample.chosen].astype(np.int8)), series)
    users = np.arange(sample.size["users"])
    by_user = [replace(series, values=values) for values in apart.member_means.reshape(2, -1)]
    paired = Means(Grouping(users, users), by_user[0] - by_user[1])
    # Pairing removes what users bring to both sides. It leaves what each side's shared prompts bring.
    from_prompts = max(float(np.sum(apart.error**2) - np.sum(apart.member_errors**2)), 0)
    paired.error, paired.df = np.sqrt(paired.error**2 + from_prompts), np.minimum(paired.df, apart.df.min())
    return _difference(paired, apart.mean.tolist(), sample.size)


def _difference(means: Means, sides: list[float], size: dict[str, int]) -> Difference:
    low, high = (None if np.isnan(bound) else float(bound) for (bound,) in means.interval())
    return Difference(sides[0], sides[1], low, high, **size)
