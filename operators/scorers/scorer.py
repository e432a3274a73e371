"""What scorers share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import polars as pl

from forwhom.operators import status
from forwhom.operators.engines.request import EngineSpec
from forwhom.operators.rounds import IS_OK, REQUESTS, Batch, Round, Steps

KEY = (pl.col("profile_id") + pl.col("content_id")).alias("key")
SCORE_COLUMNS = {"values": pl.List(pl.Float64), "dropped": pl.UInt32, "escaped": pl.UInt32}


@dataclass(kw_only=True)
class Scorer:
    """A kind of model, as a dataclass of its settings."""

    series: str | None = None  # the name that matches this model across nights; by default its name in the config

    ANSWERS: ClassVar[bool] = False  # whether it can take open questions, leaving its text in `answer`

    @property
    def scores_alone(self) -> bool:
        """Whether a response's score means something without its rivals, as a reward must."""
        return True

    def link(self, models: Mapping[str, "Scorer"]) -> None:
        """For a scorer that names other models of the config."""

    def check_metrics(self, dataset: str, metrics: Sequence[str]) -> None:
        """For a scorer that needs a further setting for some metrics."""

    def steps(self) -> Steps:
        """They leave each case with `values`, a score per candidate, and with `dropped` and `escaped`."""
        raise NotImplementedError


def scoring_round(engine: EngineSpec) -> Round:
    return Round(engine, ask_each_case, use_as_scores)


def ask_each_case(batch: Batch) -> pl.LazyFrame:
    return batch.cases.filter(IS_OK).with_columns(KEY, task=pl.lit(None, pl.String)).select(*REQUESTS)


def use_as_scores(batch: Batch, replies: pl.LazyFrame) -> Batch:
    answered = batch.cases.with_columns(KEY).join(replies.drop("texts"), on="key", how="left", suffix="_replied")
    replied = pl.col("status_replied").fill_null(status.FAILED)
    cases = answered.with_columns(status=pl.when(IS_OK).then(replied).otherwise("status"))
    return replace(batch, cases=cases.drop("key", "status_replied"))
