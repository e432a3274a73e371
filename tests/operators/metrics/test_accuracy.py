import math
import random

import pytest

from forwhom.operators import schema
from forwhom.operators.metrics import grade


@pytest.mark.parametrize(
    ("scores", "correct", "shared", "strict"),
    [
        ([2, 1], 1, 1, 1),
        ([-2, -1], 1, 0, 0),
        ([1, 1], 1, 1 / 2, 0),
        ([3, 3, 1, 3], 1, 1 / 3, 0),
        ([1, 3, 3], 1, 0, 0),
        ([5, 1, 3], 2, 1, 0),
        ([4, 4, 4, 0], 2, 2 / 3, 0),
        ([5, 4, 3], 2, 1, 1),
    ],
)
def test_credit(graded, scores, correct, shared, strict):
    case = [{"scores": scores, "correct": correct}]
    assert graded("accuracy", case)["value"].item() == pytest.approx(shared)
    assert graded("personalized_rewardbench", case)["value"].item() == strict


def test_shared_credit_is_the_chance_that_a_top_pick_is_correct(graded):
    draw = random.Random(0).randint
    cases = [{"scores": [draw(0, 3) for _ in range(draw(3, 6))], "correct": draw(1, 2)} for _ in range(300)]
    tops = [[place for place, score in enumerate(c["scores"]) if score == max(c["scores"])] for c in cases]
    expected = [sum(place < c["correct"] for place in top) / len(top) for c, top in zip(cases, tops, strict=True)]
    assert graded("accuracy", cases)["value"].to_list() == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["accuracy", "auc", "personalized_rewardbench", "rewardbench", "rewardbench2"])
def test_failures_are_not_answers(graded, metric):
    cases = [
        {"scores": [None, None], "status": "too_long"},
        {"scores": [None, None], "status": "no_history"},
        {"scores": [math.nan, 0]},
        {"scores": [math.inf, 0]},
        {"scores": [1, None]},
        {"scores": [1, 0], "size": 3},
        {"scores": [], "size": 2},
    ]
    outcomes = graded(metric, cases)
    assert outcomes.schema == schema.OUTCOMES
    assert outcomes["status"].to_list() == ["too_long", "no_history", *["not_finite"] * 3, "failed", "failed"]
    assert outcomes["value"].null_count() == len(cases)


def test_each_metric_gets_a_row_with_its_cell(tables):
    scores, items = tables([{"scores": [1, 1]}])
    outcomes = grade(scores, items, ["accuracy", "rewardbench"])
    assert outcomes.select("dataset", "model", "context", "metric", "step", "prompt_id", "value").rows() == [
        ("d", "m", "c", "accuracy", None, "p", 0.5),
        ("d", "m", "c", "rewardbench", None, "p", 0.0),
    ]
    assert grade(scores.clear(), items.clear(), ["accuracy"]).schema == schema.OUTCOMES
