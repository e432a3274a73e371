"""The rows that a build of pairs writes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import polars as pl

from forwhom.operators import status
from forwhom.operators.build.builder import MODEL_LABELLED, Row, segments_of
from forwhom.operators.rounds import Batch
from forwhom.operators.sources import Dataset

PAIRS, USERS, CHECKS = "pairs.jsonl", "users.jsonl", "checks.jsonl"
FINDINGS = {
    "chosen_is_good": pl.Boolean,
    "rejected_is_good": pl.Boolean,
    "grades": pl.List(pl.Float64),
    "better_fit": pl.String,
}


def rows(batch: Batch, table: Callable[[str], pl.LazyFrame], dataset: Dataset) -> Mapping[str, Iterable[Row]]:
    cases = batch.cases.join(table("items").select("item_id", "history_id"), on="item_id")
    cases_ = cases.sort("user_hash", "item_id").collect()
    kept = cases_.filter(fate=status.OK)
    histories = dict(table("history").select("history_id", "entries").collect().iter_rows())
    personas = dict(table("users").select("user_id", "persona").collect().iter_rows())
    # A history that many rows would repeat stands once, in the file of users.
    with_one = kept.group_by("user_id", maintain_order=True).agg(pl.col("history_id").unique())
    shared = {user: ids[0] for user, ids in with_one.iter_rows() if len(ids) == 1 and dataset.items > dataset.users}

    def about(user_id: str, history_id: str) -> Row:
        return {"persona": personas[user_id], "history": [_entry(entry) for entry in histories[history_id]]}

    def pairs() -> Iterator[Row]:
        for case in kept.iter_rows(named=True):
            key = {"rubric_aspects": case["rubric"], "narrative": case["answer_key"]["narrative"]}
            user = {} if case["user_id"] in shared else about(case["user_id"], case["history_id"])
            yield segments_of(case) | _pair(case) | key | user | {"labels": MODEL_LABELLED}

    users = ({"user_id": user_id} | about(user_id, history_id) for user_id, history_id in shared.items())
    return {PAIRS: pairs(), USERS: users, CHECKS: map(_checks, cases_.iter_rows(named=True))}


def _pair(case: Row) -> Row:
    chosen, rejected = case["candidates"] or (None, None)
    prompt = case["prompt"][0]["content"] if len(case["prompt"]) == 1 else case["prompt"]
    return {"id": case["item_id"], "user_id": case["user_id"], "prompt": prompt, "chosen": chosen, "rejected": rejected}


def _checks(case: Row) -> Row:
    findings = {name: case[name] for name in ("fate", "aspects_from", *FINDINGS)}
    aspects = [aspect["aspect"] for aspect in case["rubric"] or ()]
    return _pair(case) | findings | {"aspects": aspects, "scores_without_context": case["values"]}


def _entry(entry: Mapping[str, Any]) -> Row:
    """As a `history` column takes it."""
    is_feedback = entry["chosen"] is not None or entry["response"] is not None
    names = {"text": "prompt"} if is_feedback else {}
    return {names.get(name, name): value for name, value in entry.items() if value is not None and name != "thread"}
