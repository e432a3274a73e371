"""Requests for an embedding model."""

import polars as pl

from forwhom.operators.digest import digest
from forwhom.operators.rounds import NO_PROFILE, REQUESTS


def embedding_requests(texts: pl.LazyFrame) -> pl.LazyFrame:
    """`texts` has user_hash and text. A reply's key is the digest of its text."""
    distinct = texts.group_by("text").agg(pl.col("user_hash").min()).collect()
    return distinct.lazy().select(
        key=pl.Series([digest(text) for text in distinct["text"]], dtype=pl.String),
        user_hash="user_hash",
        profile_id=pl.lit(NO_PROFILE),
        prompt=pl.lit([], REQUESTS["prompt"]),
        candidates=pl.concat_list("text"),
        task=pl.lit(None, pl.String),
    )
