"""Paired differences between the points of one model's learning curves."""

import numpy as np
import polars as pl

from forwhom.operators.analysis.cells import on_shared_items, read_cells
from forwhom.operators.analysis.grouping import Grouping
from forwhom.operators.analysis.means import Means
from forwhom.operators.analysis.roster import Roster
from forwhom.operators.metrics import METRICS
from forwhom.operators.metrics.learning import CHOSEN, RANDOM

Point = tuple[str, str, int]  # context, metric and step

POOLED: Point = ("history", CHOSEN, 0)
_FIGURES = ("mean", "baseline", "gain", "low", "high")
GAINS = pl.Schema({"group": pl.Int64(), "users": pl.Int64(), **dict.fromkeys(_FIGURES, pl.Float64())})


class Gains:
    def __init__(self, outcomes: pl.LazyFrame, items: pl.LazyFrame) -> None:
        """Of one dataset and model."""
        cells = read_cells(outcomes.filter(pl.col("metric").is_in([CHOSEN, RANDOM])), Roster(items), METRICS, None)
        self.cells = {(cell.key["context"], cell.key["metric"], cell.key["step"]): cell for cell in cells}

    def of(self, point: Point, baseline: Point = POOLED, groups: pl.DataFrame | None = None) -> pl.DataFrame:
        """GAINS on the items that both scored: one row, or one for each group that `groups` gives a user_id."""
        sample, (own, other) = on_shared_items([self.cells[point], self.cells[baseline]])
        if not len(sample):
            return GAINS.to_frame()
        grouping = sample.whole
        if groups is not None:
            group = sample.user_ids.replace_strict(groups["user_id"], groups["group"], default=-1).to_numpy()
            grouping = Grouping(sample.user, sample.prompt, np.repeat(group, grouping.member_items.astype(int)))
        gains = Means(grouping, own - other)
        figures = (Means(grouping, own).mean, Means(grouping, other).mean, gains.mean, *gains.interval())
        return pl.DataFrame(dict(zip(GAINS, (grouping.codes, grouping.users, *figures), strict=True)), GAINS).fill_nan(
            None
        )
