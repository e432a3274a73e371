"""Of a user's pairs of responses with different ratings, the share that the model orders as they did."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from forwhom.operators import status
from forwhom.operators.metrics.metric import Metric
from forwhom.operators.rounds import IS_OK

_PAIRS, _AGREED = pl.col("pairs"), pl.col("agreed")


@dataclass(frozen=True)
class Auc(Metric):
    """The area under the ROC curve for thumbs, and the concordance index for stars. Equal scores earn a half."""

    def grade(self, scored: pl.DataFrame) -> pl.DataFrame:
        """An item's value is that share among the pairs that it is in."""
        rated = scored.with_columns(
            prediction=pl.col("scores").list.first(), target=pl.col("answer_key").struct.field("rating")
        )
        graded = _count_pairs(rated.filter(IS_OK)).with_columns(
            value=_AGREED / _PAIRS, status=pl.when(_PAIRS > 0).then("status").otherwise(pl.lit(status.NO_COMPARISON))
        )
        return pl.concat([graded.drop("pairs", "agreed"), rated.filter(~IS_OK)], how="diagonal")

    def pseudo_values(self, outcomes: pl.DataFrame) -> pl.DataFrame:
        """Each item's influence on its user's AUC, added to that AUC. These can lie outside [0, 1].

        For thumbs, their variance over their number is exactly DeLong's. Pairs are counted anew, so any subset of the
        outcomes will do; a user whom it leaves with one rating level is dropped.
        """
        counted = _count_pairs(outcomes).filter(_PAIRS > 0)
        items, all_pairs = pl.len().over("user_id").cast(pl.Float64), _PAIRS.sum().over("user_id") / 2
        auc = _AGREED.sum().over("user_id") / (2 * all_pairs)
        scale = (items * (items - 1) / (all_pairs * (all_pairs - _PAIRS))).sqrt()
        influence = pl.when(all_pairs > _PAIRS).then((_AGREED - auc * _PAIRS) * scale).otherwise(0.0)
        centred = pl.col("value") - pl.col("value").mean().over("user_id")
        return counted.with_columns(value=influence).with_columns(value=auc + centred).drop("pairs", "agreed")


def _count_pairs(rated: pl.DataFrame) -> pl.DataFrame:
    """Add `pairs`, the user's items with another `target`, and `agreed`, those whose `prediction` differs alike.

    Two rating levels first differ at one bit of their rank. Going from the highest bit down, each step splits the
    groups in two, and what an item's standing loses by the split is its standing against the other half.
    """
    user, level, score = (
        rated[name].rank("dense").cast(pl.Int64).to_numpy() - 1 for name in ("user_id", "target", "prediction")
    )
    bits = int(level.max(initial=0)).bit_length()
    standing, items = _standing(user, score)
    peers, net_agreement = items, np.zeros(rated.height)
    for bit in reversed(range(bits)):
        within_half, peers = _standing((user << bits) + (level >> bit), score)
        net_agreement += np.where(level >> bit & 1, 1, -1) * (standing - within_half)
        standing = within_half
    pairs = (items - peers).astype(float)
    return rated.with_columns(pairs=pairs, agreed=(pairs + net_agreement) / 2)


def _standing(group: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each item: how many of its group score lower, less how many score higher; and the size of its group."""
    _, group, sizes = np.unique(group, return_inverse=True, return_counts=True)
    _, tie, tie_sizes = np.unique(group * len(score) + score, return_inverse=True, return_counts=True)
    up_to_here = tie_sizes.cumsum()[tie] - (sizes.cumsum() - sizes)[group]
    return (up_to_here - tie_sizes[tie]) - (sizes[group] - up_to_here), sizes[group]
