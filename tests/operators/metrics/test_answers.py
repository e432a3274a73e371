import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score, root_mean_squared_error

from forwhom.operators import schema
from forwhom.operators.metrics import METRICS, grade_items

FIVE_CLASSES = pl.LazyFrame({"order": [[0, 1, 2, 3, 4]]})
REFERENCES = {"macro_f1": lambda *sides: f1_score(*sides, average="macro"), "rmse": root_mean_squared_error}


def rated(target, prediction, user="u"):
    classes = [target, *(other for other in range(1, 6) if other != target)]
    return {"user": user, "rating": target, "scores": [float(one == prediction) for one in classes]}


def test_the_prediction_is_the_class_with_the_top_score(graded):
    pairs = [(target, prediction) for target in range(1, 6) for prediction in range(1, 6)]
    outcomes = graded("mae", [rated(*pair) for pair in pairs])
    assert outcomes.select("target", "prediction", "value").rows() == [
        (*pair, abs(pair[0] - pair[1])) for pair in pairs
    ]
    assert not METRICS["mae"].higher_is_better and not METRICS["rmse"].higher_is_better


def test_a_tie_goes_to_the_option_shown_first_and_a_failure_has_no_prediction(graded):
    outcomes = graded("mae", [rated(2, None), rated(2, 2) | {"status": "unparsed"}])
    assert outcomes.select("prediction", "value", "status").rows() == [(5, 3, "ok"), (None, None, "unparsed")]


def test_overall_figures_pool_the_items_and_f1_counts_absent_classes(graded):
    cases = [rated(1, 1), rated(1, 2), rated(2, 2), rated(4, 1, user="v")]
    overall = {
        name: METRICS[name].overall(graded(name, cases), None, FIVE_CLASSES) for name in ("macro_f1", "mae", "rmse")
    }
    assert overall == pytest.approx({"macro_f1": (2 / 4 + 2 / 3) / 5, "mae": 1, "rmse": 2.5**0.5})


@pytest.mark.parametrize("name", REFERENCES)
@settings(max_examples=25)
@given(rows=st.lists(st.tuples(st.sampled_from("uv"), st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=10))
def test_pseudo_values_have_each_users_metric_as_their_mean_and_the_jackknifes_spread(name, rows):
    table = pl.DataFrame(rows, {"user_id": pl.String, "target": pl.Float64, "prediction": pl.Float64}, orient="row")
    for own in METRICS[name].pseudo_values(table.with_columns(value=0.0)).partition_by("user_id"):
        sides = own.select("target", "prediction").to_numpy()
        assert own["value"].mean() == pytest.approx(REFERENCES[name](*sides.T))
        if (size := own.height) > 1:
            without = np.array([REFERENCES[name](*np.delete(sides, item, 0).T) for item in range(size)])
            spread = (size - 1) * (without.mean() - without)
            assert (own["value"] - own["value"].mean()).to_numpy() == pytest.approx(spread, abs=1e-7)


def test_rouge_by_hand():
    answers = ["The CAT sat, on the mat!", "mat the on cats", "", None]
    rows = [
        {"item_id": str(place), "answer": answer, "answer_key": {"reference": "the cat sat on the mat"}}
        | {"status": "failed" if answer is None else "ok"}
        for place, answer in enumerate(answers)
    ]
    scored = pl.DataFrame(rows, schema_overrides={"answer_key": schema.ANSWER_KEY})
    outcomes = grade_items(scored, ["rouge_1", "rouge_l"], {})
    # The second shares three words of 6 and 4, and two of them in order. "cats" is not stemmed.
    assert outcomes["value"].to_list() == pytest.approx([1, 6 / 10, 0, None, 1, 4 / 10, 0, None])
