from dataclasses import replace

import numpy as np
import polars as pl

from forwhom.operators.digest import digest
from forwhom.operators.factorized.features import Features, feature_steps
from forwhom.operators.factorized.population import Population
from forwhom.operators.rounds import PROFILES, Batch
from forwhom.operators.scorers.factorized import Factorized
from forwhom.operators.scorers.length import Length


def batch(*candidates):
    turns = [{"role": "user", "content": "Hi"}, {"role": "user", "content": "Q"}]
    same = {"user_id": "u", "thread": "", "prompt": turns, "question": "comparison", "profile_id": "p", "status": "ok"}
    cases = pl.LazyFrame(
        [same | {"item_id": each[0], "content_id": each[0], "candidates": each} for each in candidates]
    )
    history = [{"text": "a post"}, {"text": "rated", "response": "r", "rating": 1.0}]
    history += [{"text": "P", "chosen": a, "rejected": b} for a, b in (("long", "s"), ("s", "long"), ("nan", "s"))]
    profiles = pl.LazyFrame([{"profile_id": "p", "history": history}], PROFILES)
    return Batch(cases.with_columns(user_hash=pl.lit(1, pl.UInt64)), profiles)


def test_each_response_has_its_own_scores_and_embedding_or_else_a_status():
    steps = feature_steps([Length().steps()], embeddings="an engine", with_prompt=True)
    [round_], start = steps.rounds, batch(["a", "bb", "ccc"], ["lost", "a"], ["nan", "a"])
    vectors = {"Q\n\na": 10, "Q\n\nbb": 20, "Q\n\nccc": 30, "P\n\nlong": 40, "P\n\ns": 90}
    vectors |= {"Q\n\nnan": np.nan, "P\n\nnan": np.inf}
    assert sorted(round_.ask(start).collect()["candidates"].list.first()) == sorted([*vectors, "Q\n\nlost"])

    replies = [{"key": digest(text), "status": "ok", "values": [float(value)]} for text, value in vectors.items()]
    features = Features(steps.finish(round_.use(start, pl.LazyFrame(replies))))
    assert dict(features.items.select("content_id", "status").iter_rows()) == {
        "a": "ok",
        "lost": "failed",
        "nan": "not_finite",
    }
    first = features.items.filter(content_id="a")["row"].item()
    assert features.of(first + np.arange(3)).tolist() == [[1, 10], [2, 20], [3, 30]]
    usable = features.choices.filter(pl.col("problem").is_null())
    assert sorted(features.differences(usable).tolist()) == [[-3, 50], [3, -50]]
    assert (features.choices.height, usable["content_id"].n_unique()) == (3, 1)


def test_lone_responses_under_one_item_id_are_scored_apart_as_a_probe_needs():
    scorer = Factorized(bases=["longest"])
    scorer.link({"longest": Length()})
    fitted = dict.fromkeys(range(5), Population(np.array([[2.0, 0.0]])))
    samples = replace(batch(["ccc"], ["a"], ["bb"], ["a"]).with_columns(item_id=pl.lit("one")), fitted=fitted)
    assert scorer.steps().finish(samples).cases.collect()["values"].to_list() == [[6], [2], [4], [2]]
