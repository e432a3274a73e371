import numpy as np
import polars as pl
import pytest
from scipy import stats

from forwhom.operators.analysis.cells import read_cells
from forwhom.operators.analysis.following import between_segments
from forwhom.operators.analysis.roster import Roster
from forwhom.operators.metrics import METRICS, as_outcomes

CELL = {"dataset": "d", "model": "m", "context": "history"}


def table(rng, users, prompt_spread=0.0):
    """Users have 10 stated and 3 generalized items, and the true gap is 0.2."""
    user, item = np.divmod(np.arange(users * 13), 13)
    chance = np.where(item < 10, 0.6, 0.4) + rng.uniform(-0.1, 0.1, users)[user]
    chance += rng.uniform(-prompt_spread, prompt_spread, 13)[item]
    rows = {"user_id": user, "item_id": user * 13 + item, "prompt_id": item if prompt_spread else user * 13 + item}
    return pl.DataFrame(rows).select(
        pl.all().cast(pl.String),
        pl.Series("segment.scope", np.where(item < 10, "stated", "generalized")),
        value=pl.Series(rng.random(len(user)) < chance).cast(pl.Float64),
        status=pl.lit("ok"),
        metric=pl.lit("accuracy"),
    )


def gap(rows):
    [cell] = read_cells(as_outcomes(rows, CELL).lazy(), Roster(rows.lazy()), METRICS, None)
    return between_segments(cell, "scope", "stated", "generalized")


def test_the_gap_is_a_paired_t_interval_over_the_users_who_have_both():
    rows = table(np.random.default_rng(0), 60).sample(fraction=0.5, seed=0)
    means = rows.pivot("segment.scope", index="user_id", values="value", aggregate_function="mean").drop_nulls()
    found, expected = gap(rows), stats.ttest_rel(means["stated"], means["generalized"]).confidence_interval()
    assert found.users == means.height < 60
    assert (found.first, found.second) == pytest.approx((means["stated"].mean(), means["generalized"].mean()))
    assert (found.low, found.high) == pytest.approx(tuple(expected))
    assert gap(rows.filter(pl.col("segment.scope") == "stated")) is None


def test_prompts_that_users_share_widen_the_gaps_interval():
    rng = np.random.default_rng(1)
    found = [gap(table(rng, 200, prompt_spread=0.3)) for _ in range(40)]
    assert sum(each.low <= 0.2 <= each.high for each in found) >= 35
