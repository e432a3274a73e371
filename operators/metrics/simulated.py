"""What a simulated population is predicted to prefer or answer. Nothing here is right or wrong."""

from dataclasses import dataclass

import polars as pl

from forwhom.operators.metrics.metric import Metric

EFFECT, ANSWER = "simulated_effect", "simulated_answer"
TEST, QUESTION = "ab_test", "question"  # the segments that say where an item belongs

_SCORE = pl.element()
_IS_TOP = (_SCORE.max() == _SCORE).cast(pl.Float64)
_SCORES = pl.col("scores").list
_ARE_PROBABILITIES = ((_SCORES.min() >= 0) & ((_SCORES.sum() - 1).abs() < 1e-6)).all()  # one item's may be so by chance
# Each candidate's chance of being picked. Of scores that are no probabilities, the top one takes all.
SHARES = pl.when(_ARE_PROBABILITIES).then("scores").otherwise(_SCORES.eval(_IS_TOP / _IS_TOP.sum()))

REAL_EFFECT = pl.col("answer_key").struct.field("rating").fill_nan(None)


def is_simulated(metric: str) -> bool:
    return metric in (EFFECT, ANSWER)


@dataclass(frozen=True)
class Effect(Metric):
    """B minus A, for a model that does not rate them on a scale."""

    def grade(self, scored: pl.DataFrame) -> pl.DataFrame:
        return scored.with_columns(value=SHARES.list.last() - SHARES.list.first(), target=REAL_EFFECT)


@dataclass(frozen=True)
class Answer(Metric):
    """The answer's place among the options: 0 for the first and 1 for the last."""

    def grade(self, scored: pl.DataFrame) -> pl.DataFrame:
        places = pl.int_range(pl.len()) / (pl.len() - 1)
        return scored.with_columns(value=SHARES.list.eval(pl.element() * places).list.sum())


# An effect lies from -1 to 1, but is a difference, whose interval is not taken on the logit scale as bounds would ask.
METRICS: list[Metric] = [Effect(EFFECT, bounds=None), Answer(ANSWER)]
