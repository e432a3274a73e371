"""Find the past interactions whose features are most like a query's."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from forwhom.operators.contexts.retrieved import Index
from forwhom.operators.embedding import embedding_requests
from forwhom.operators.reasoning.memory import Query, Study, Subject


def retrieve(study: Study, index: Index, k: int) -> Study:
    """Among equals the newer is nearer."""
    for queries in _by_memory(study):
        interactions = queries[0].memory.interactions
        similarity = index([_key(one.subjects) for one in interactions])
        for query in queries:
            scores = similarity(_key(query.subjects))
            query.nearest = [(interactions[at], float(scores[at])) for at in np.argsort(scores, kind="stable")[-k:]]
    return study


def ask_for_embeddings(study: Study) -> pl.LazyFrame:
    rows = []
    for queries in _by_memory(study):
        memory = queries[0].memory
        rows += [(memory.user_hash, _key(one.subjects)) for one in memory.interactions]
        rows += [(query.user_hash, _key(query.subjects)) for query in queries]
    return embedding_requests(pl.LazyFrame(rows, {"user_hash": pl.UInt64, "text": pl.String}, orient="row"))


def _by_memory(study: Study) -> Iterable[list[Query]]:
    groups: dict[int, list[Query]] = {}
    for query in study.live_queries:
        groups.setdefault(id(query.memory), []).append(query)
    return groups.values()


def _key(subjects: list[Subject]) -> str:
    return "\n".join(sorted({feature for subject in subjects for feature in subject.features}))
