"""LaMP's metrics: macro F1 of a class, the error of a rating, and the ROUGE of a text."""

from dataclasses import dataclass

import polars as pl

from forwhom.operators.metrics.metric import Metric

_KEY = pl.col("answer_key").struct
_PREDICTION, _TARGET = pl.col("prediction"), pl.col("target")
_ERROR = _PREDICTION - _TARGET
_ITEMS = pl.len().over("user_id").cast(pl.Float64)


def _with_classes(scored: pl.DataFrame) -> pl.DataFrame:
    """The key's `rating` numbers the right class from 1. In the source it comes first, and the others in their order.

    Of tied options the first shown is the prediction. That order is drawn from digests, so it favours no class.
    """
    order, target = _KEY.field("order"), _KEY.field("rating")
    place = order.list.get(pl.col("scores").list.gather(order).list.arg_max())
    prediction = pl.when(place == 0).then(target).when(place < target).then(place).otherwise(place + 1)
    return scored.with_columns(prediction=prediction.cast(pl.Float64), target=target)


def _jackknifed(outcomes: pl.DataFrame, whole: pl.Expr, without_item: pl.Expr) -> pl.DataFrame:
    """Values whose mean is each user's `whole`, and whose variance over their number is the jackknife's."""
    parts = outcomes.with_columns(whole=whole, value=pl.when(_ITEMS > 1).then(without_item).otherwise(0.0))
    influence = (_ITEMS - 1) * (pl.col("value").mean().over("user_id") - pl.col("value"))
    return parts.with_columns(value=pl.col("whole") + influence).select(outcomes.columns)


@dataclass(frozen=True)
class AbsoluteError(Metric):
    def grade(self, scored: pl.DataFrame) -> pl.DataFrame:
        return _with_classes(scored).with_columns(value=_ERROR.abs())


@dataclass(frozen=True)
class RootMeanSquaredError(AbsoluteError):
    def pseudo_values(self, outcomes: pl.DataFrame) -> pl.DataFrame:
        total = (_ERROR**2).sum().over("user_id")
        return _jackknifed(outcomes, (total / _ITEMS).sqrt(), ((total - _ERROR**2) / (_ITEMS - 1)).sqrt())

    def overall(self, outcomes: pl.DataFrame, scores: pl.LazyFrame, items: pl.LazyFrame) -> float | None:
        return outcomes.select((_ERROR**2).mean().sqrt()).item()


@dataclass(frozen=True)
class MacroF1(Metric):
    """Overall it is over the whole list of classes, as in LaMP. For a user it is over those that they had or got."""

    def grade(self, scored: pl.DataFrame) -> pl.DataFrame:
        return _with_classes(scored).with_columns(value=(_ERROR == 0).cast(pl.Float64))

    def pseudo_values(self, outcomes: pl.DataFrame) -> pl.DataFrame:
        """Leaving an item out changes only the F1 of its target and of its prediction."""
        classes = _count_classes(outcomes, "user_id")
        table = outcomes.join(
            classes.group_by("user_id").agg(total=_f1().sum(), classes=pl.len()), "user_id", maintain_order="left"
        )
        total, count = pl.col("total"), pl.col("classes").cast(pl.Float64)
        is_hit = (_ERROR == 0).cast(pl.Int64)
        for side, weight in (("target", pl.lit(1)), ("prediction", 1 - is_hit)):
            hits, uses = pl.col("hits") - is_hit, pl.col("uses") - 1 - is_hit
            change = pl.when(uses > 0).then(2 * hits / uses).otherwise(0.0) - _f1()
            table = (
                table.join(classes.rename({"class": side}), ["user_id", side], maintain_order="left")
                .with_columns((weight * change).alias(f"{side}_change"), (weight * (uses == 0)).alias(f"{side}_gone"))
                .drop("hits", "uses")
            )
        rest = (total + pl.col("target_change") + pl.col("prediction_change")) / (
            count - pl.col("target_gone") - pl.col("prediction_gone")
        )
        return _jackknifed(table, total / count, rest).select(outcomes.columns)

    def overall(self, outcomes: pl.DataFrame, scores: pl.LazyFrame, items: pl.LazyFrame) -> float | None:
        classes = _count_classes(outcomes)
        return classes.select(_f1().sum()).item() / max(_listed_classes(items), classes.height)


def _listed_classes(items: pl.LazyFrame) -> int:
    if "order" not in items.collect_schema():
        return 0
    return items.select(pl.col("order").list.len().max()).collect().item() or 0


def _count_classes(outcomes: pl.DataFrame, *by: str) -> pl.DataFrame:
    """Each class's true positives, and how often it is a target or a prediction."""
    sides = [outcomes.select(*by, side.alias("class"), is_hit=_ERROR == 0) for side in (_TARGET, _PREDICTION)]
    counts = {"hits": pl.col("is_hit").sum().cast(pl.Int64) // 2, "uses": pl.len().cast(pl.Int64)}
    return pl.concat(sides).group_by(*by, "class").agg(**counts).sort(*by, "class")


def _f1() -> pl.Expr:
    return 2 * pl.col("hits") / pl.col("uses")


@dataclass(frozen=True)
class Rouge(Metric):
    """The F-measure over lower-case ASCII words and numbers, without stemming."""

    variant: str = "rouge1"

    def grade(self, scored: pl.DataFrame) -> pl.DataFrame:
        from rouge_score.rouge_scorer import RougeScorer

        score = RougeScorer([self.variant]).score
        texts = scored.select(_KEY.field("reference"), "answer").iter_rows()
        values = [None if answer is None else score(right, answer)[self.variant].fmeasure for right, answer in texts]
        return scored.with_columns(value=pl.Series(values, dtype=pl.Float64))


STARS = (0.0, 4.0)  # how far apart two ratings from 1 to 5 can be

METRICS: list[Metric] = [
    MacroF1("macro_f1"),
    AbsoluteError("mae", higher_is_better=False, bounds=STARS),
    RootMeanSquaredError("rmse", higher_is_better=False, bounds=STARS),
    Rouge("rouge_1", variant="rouge1"),
    Rouge("rouge_l", variant="rougeL"),
]
