"""How far two extractions, by two models or two seeds, agree on which features mattered in the same interactions."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import special

from forwhom.operators.contexts.retrieved import WORD
from forwhom.operators.reasoning.details import PAST_FEATURE

_OBSERVATION = ["dataset", "user_id", "name"]


@dataclass(frozen=True)
class Agreement:
    """Means over users of the overlap (Dice) between the two sides' words."""

    users: int
    observations: int
    overlap: float  # on the same observation
    chance: float  # on the same user's next one of that side
    low: float | None  # a 95% interval of overlap - chance
    high: float | None

    @property
    def kappa(self) -> float | None:
        """0 at chance, 1 at full agreement."""
        return (self.overlap - self.chance) / (1 - self.chance) if self.chance < 1 else None


def feature_agreement(a: pl.LazyFrame, b: pl.LazyFrame, only_mattered: bool = True) -> Agreement | None:
    """From the details of one context each. None if no user has two observations that both have read.

    Features are free text, so they are matched by their words. Two sides that both find nothing agree.
    """
    sides = _words(a, only_mattered).join(_words(b, only_mattered), _OBSERVATION, suffix="_b").sort(_OBSERVATION)
    own, other = pl.col("words"), pl.col("words_b")
    user = _OBSERVATION[:2]
    place = pl.col("place")
    # A chosen response is set against another chosen one: chosen and rejected differ whoever describes them.
    alike = [*user, pl.col("name").str.slice(-1)]
    users = (
        sides.filter(pl.len().over(alike) > 1)
        .with_row_index("place")
        .with_columns(following=place.shift(-1).fill_null(place.first()).over(alike))
        .with_columns(
            overlap=_dice(own, other),
            chance=(_dice(own, other.gather("following")) + _dice(own.gather("following"), other)) / 2,
        )
        .group_by(user)
        .agg(pl.mean("overlap", "chance"), observations=pl.len())
        .sort(user)
        .collect()
    )
    if users.is_empty():
        return None
    overlap, chance = users["overlap"].to_numpy(), users["chance"].to_numpy()
    low = high = None
    if (count := users.height) > 1:
        half = -special.stdtrit(count - 1, 0.025) * np.std(overlap - chance, ddof=1) / np.sqrt(count)
        low, high = (float(np.clip(np.mean(overlap - chance) + way * half, -1, 1)) for way in (-1, 1))
    return Agreement(count, int(users["observations"].sum()), float(overlap.mean()), float(chance.mean()), low, high)


def _words(details: pl.LazyFrame, only_mattered: bool) -> pl.LazyFrame:
    """As hashes, so that no text is gathered."""
    counted = pl.when(pl.col("value") > 0).then("text") if only_mattered else pl.col("text")
    words = counted.fill_null("").str.to_lowercase().str.extract_all(WORD.pattern).list.eval(pl.element().hash())
    return (
        details.filter(kind=PAST_FEATURE)
        .select(*_OBSERVATION, words=words)
        .group_by(_OBSERVATION)
        .agg(pl.col("words").list.explode(keep_nulls=False, empty_as_null=False).unique())
    )


def _dice(a: pl.Expr, b: pl.Expr) -> pl.Expr:
    sizes = a.list.len() + b.list.len()
    return pl.when(sizes > 0).then(2 * a.list.set_intersection(b).list.len() / sizes).otherwise(1.0)
