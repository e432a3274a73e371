"""The features of a batch's responses, those of its past choices included: other scorers' scores and an embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import polars as pl
from numpy.typing import NDArray

from forwhom.operators import status
from forwhom.operators.digest import digest, position
from forwhom.operators.embedding import embedding_requests
from forwhom.operators.engines.request import EngineSpec
from forwhom.operators.errors import InputError
from forwhom.operators.factorized.posterior import Floats
from forwhom.operators.rounds import CASE_COLUMNS, IS_OK, NO_PROFILE, Batch, Round, Steps
from forwhom.operators.schema import COMPARISON, LAST_TURN, MESSAGES
from forwhom.operators.sources.intake import identify
from forwhom.operators.sources.records import Item

_SCORES = pl.selectors.starts_with("base ")
_CONTENT = ("content_id", "prompt", "candidates", "question")
_PAIR = ["text", "chosen", "rejected"]


@dataclass(frozen=True)
class Opened(Batch):
    """Its cases are the distinct contents of the items and the past choices, with nothing said of any user."""

    items: pl.DataFrame = field(default_factory=pl.DataFrame)  # the cases that it was opened from
    choices: pl.DataFrame = field(default_factory=pl.DataFrame)  # profile_id, content_id, winner, prompt_hash
    embedded: pl.LazyFrame | None = None  # replies


def feature_steps(bases: Sequence[Steps], embeddings: EngineSpec | None, with_prompt: bool) -> Steps:
    """They end in a batch that `Features` reads. A base is asked just what it is asked under the context `none`."""
    steps = Steps(finish=_open)
    for number, base in enumerate(bases):
        steps = steps.then(base).then(Steps(finish=partial(_keep_scores, f"base {number}")))
    if embeddings is None:
        return steps
    text = pl.concat_str(LAST_TURN, "candidates", separator="\n\n") if with_prompt else pl.col("candidates")
    return steps.then(Steps([Round(embeddings, partial(_ask_embeddings, text), partial(_keep_embeddings, text))]))


def prompt_hashes(texts: pl.Series) -> pl.Series:
    return pl.Series([position(text.strip()) for text in texts], dtype=pl.UInt64)


def _open(batch: Batch) -> Opened:
    items = batch.cases.collect()
    asked = items.filter(IS_OK)
    readers = asked.lazy().group_by("profile_id").agg(pl.col("user_hash").min())
    entries = readers.join(batch.profiles.select("profile_id", "history"), on="profile_id").explode("history")
    past = entries.unnest("history").select("profile_id", "user_hash", *_PAIR).drop_nulls().collect()
    past = past.join(_as_contents(past.select(_PAIR).unique()), on=_PAIR)
    contents = pl.concat([table.select(*_CONTENT, "user_hash") for table in (asked, past)]).sort("user_hash")
    cases = contents.unique("content_id", keep="first").with_columns(
        **dict.fromkeys(("item_id", "user_id", "thread"), pl.col("content_id")),
        profile_id=pl.lit(NO_PROFILE),
        status=pl.lit(status.OK),
        escapes=pl.lit(0, pl.UInt32),
    )
    choices = past.select("profile_id", "content_id", "winner", "prompt_hash")
    return Opened(**vars(replace(batch, cases=cases.lazy())), items=items, choices=choices)


def _as_contents(pairs: pl.DataFrame) -> pl.DataFrame:
    """Each past choice as an item would stand, so that no scorer can tell the winner from its place."""
    ids = [identify(Item("", None, [("user", text)], sides)) for text, *sides in pairs.iter_rows()]
    winner = pl.Series([chosen > rejected for _, (chosen, rejected), _ in ids], dtype=pl.Boolean)
    sides = pl.concat_list("chosen", "rejected")
    return pairs.with_columns(
        content_id=pl.Series([content_id for *_, content_id in ids], dtype=pl.String),
        prompt=pl.concat_list(pl.struct(role=pl.lit("user"), content="text")).cast(MESSAGES),
        candidates=pl.when(winner).then(sides.list.reverse()).otherwise(sides),
        question=pl.lit(COMPARISON),
        winner=winner.cast(pl.Int64),
        prompt_hash=prompt_hashes(pairs["text"]),
    )


def _keep_scores(name: str, batch: Batch) -> Batch:
    kept = (*CASE_COLUMNS, "question", "profile_id", "status", _SCORES)
    cases = batch.cases.select(*kept, pl.col("values").alias(name), escapes=pl.max_horizontal("escapes", "escaped"))
    return replace(batch, cases=cases)


def _ask_embeddings(text: pl.Expr, batch: Batch) -> pl.LazyFrame:
    return embedding_requests(batch.cases.filter(IS_OK).explode("candidates").select("user_hash", text=text))


def _keep_embeddings(text: pl.Expr, batch: Batch, replies: pl.LazyFrame) -> Batch:
    assert isinstance(batch, Opened)
    texts = batch.cases.explode("candidates").group_by("content_id").agg(texts=text)
    return replace(batch, cases=batch.cases.join(texts, on="content_id"), embedded=replies)


class Features:
    """A row for each response. Those of one item or past choice stand together, from its `row` on."""

    def __init__(self, batch: Batch) -> None:
        assert isinstance(batch, Opened)
        contents = batch.cases.collect()
        sizes = pl.col("candidates").list.len().cast(pl.Int64)
        contents = contents.with_columns(size=sizes, row=sizes.cum_sum() - sizes)
        unscored = pl.col("candidates").list.eval(pl.element().str.len_bytes() * np.nan)
        self._scores = np.zeros((int(contents["size"].sum()), len(names := contents.select(_SCORES).columns)))
        for column, name in enumerate(names):
            self._scores[:, column] = contents.select(pl.coalesce(name, unscored).explode()).to_series().drop_nulls()
        responses = contents.select(pl.col("content_id", "status").repeat_by("size").explode()).drop_nulls()
        self._vectors, self._vector = np.zeros((1, 0), np.float32), np.zeros(len(responses), np.intp)
        if batch.embedded is not None:
            replied = self._read_embeddings(contents["texts"].explode().drop_nulls(), batch.embedded)
            responses = responses.with_columns(status=pl.when(IS_OK).then(replied).otherwise("status"))
        finite = pl.Series(np.isfinite(self._scores).all(1) & np.isfinite(self._vectors.sum(1))[self._vector])
        problem = pl.when(~IS_OK).then("status").when(~pl.lit(finite)).then(pl.lit(status.NOT_FINITE))
        problems = responses.select("content_id", problem=problem).drop_nulls().unique("content_id", keep="first")
        found = contents.select("content_id", "row", "escapes").join(problems, on="content_id", how="left")

        items = batch.items.select("user_id", "content_id", "profile_id", "prompt", "candidates", "status")
        self.cases = batch.items  # as they came. `case` is a place among them, since a probe repeats item ids.
        self.items = (
            items.with_row_index("case")
            .join(found, on="content_id", how="left")
            .with_columns(status=pl.when(IS_OK).then(pl.coalesce("problem", "status")).otherwise("status"))
        )
        self.choices = batch.choices.join(found, on="content_id")  # one with a `problem` cannot be used

    def _read_embeddings(self, texts: pl.Series, replies: pl.LazyFrame) -> pl.Series:
        """Returns each response's status."""
        wanted = pl.DataFrame({"key": pl.Series([digest(text) for text in texts], dtype=pl.String)})
        found = replies.join(wanted.lazy(), on="key", how="semi").select("key", "status", "values").collect()
        vectors = found.filter(IS_OK).with_row_index("vector")
        if len(widths := vectors["values"].list.len().unique().sort()) > 1:
            raise InputError(f"The embeddings have {widths[0]} numbers for one text and {widths[1]} for another.")
        if vectors.height:
            self._vectors = vectors["values"].cast(pl.Array(pl.Float32, widths[0])).to_numpy()
        for table in (found.select("key", "status"), vectors.select("key", "vector")):
            wanted = wanted.join(table, on="key", how="left", maintain_order="left")
        self._vector = wanted["vector"].fill_null(0).to_numpy()
        return wanted["status"].fill_null(status.FAILED)

    def of(self, rows: NDArray) -> Floats:
        return np.hstack([self._scores[rows], self._vectors[self._vector[rows]]])

    def differences(self, choices: pl.DataFrame) -> Floats:
        """Chosen minus rejected."""
        row, winner = choices["row"].to_numpy(), choices["winner"].to_numpy()
        return self.of(row + winner) - self.of(row + 1 - winner)
