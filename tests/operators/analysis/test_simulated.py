import numpy as np
import polars as pl
import pytest
from scipy import stats

from forwhom.operators.analysis import AnalysisConfig, Evidence, analyze
from forwhom.operators.analysis.simulated import accuracy_by_size
from forwhom.operators.metrics import METRICS, as_outcomes
from forwhom.operators.schema import SCORES


def effects(values, **segments):
    """`values` has an axis each for tests, users and prompts."""
    test, user, prompt = (index.ravel() for index in np.indices(values.shape))
    items = pl.DataFrame(
        {
            "user_id": user.astype(str),
            "item_id": np.arange(values.size).astype(str),
            "prompt_id": prompt.astype(str),
            "segment.ab_test": test.astype(str),
            **{f"segment.{name}": labels[user].astype(str) for name, labels in segments.items()},
        }
    ).with_columns(dataset=pl.lit("d"))
    rows = items.with_columns(value=values.ravel(), status=pl.lit("ok"), metric=pl.lit("simulated_effect"))
    outcomes = as_outcomes(rows, {"model": "m", "context": "persona"})
    evidence = Evidence(outcomes=outcomes.lazy(), items=items.lazy(), metrics=METRICS, scores=SCORES.to_frame().lazy())
    return analyze(evidence, AnalysisConfig())["simulated_effects"]


def test_with_one_prompt_the_interval_is_the_t_interval_over_personas():
    values = np.random.default_rng(0).uniform(-0.4, 0.5, (30, 40, 1))
    table = effects(values).sort(pl.col("test").cast(int))
    low, high = stats.ttest_1samp(values[:, :, 0], 0, axis=1).confidence_interval()
    assert table["low"].to_numpy() == pytest.approx(low)
    assert table["high"].to_numpy() == pytest.approx(high)
    assert table["call"].to_list() == ["b wins" if bound > 0 else "no call" for bound in low]
    assert 0 < (low > 0).sum() < 30


def test_without_an_effect_calls_are_rare_though_prompts_and_users_lean():
    random = np.random.default_rng(1)
    values = sum(random.normal(0, 0.1, shape) for shape in [(200, 60, 1), (200, 1, 10), (200, 60, 10)])
    table = effects(values, third=np.arange(60) % 3, half=np.arange(60) // 30)
    called = table.filter(pl.col("call") != "no call")
    assert 2 <= called["field"].null_count() <= 17
    assert called.drop_nulls("field")["test"].n_unique() <= 17
    assert (called["low"] * called["high"] > 0).all()


def test_a_small_segment_gets_no_call():
    values = np.random.default_rng(2).normal(0.5, 0.05, (1, 30, 1))
    table = effects(values, size=np.where(np.arange(30) < 9, "few", "many"))
    assert table.select("segment", "call").rows() == [(None, "b wins"), ("few", "no call"), ("many", "b wins")]


def test_accuracy_by_size_worked_by_hand():
    rows = [
        (0.30, "b wins", 0.0),
        (-0.01, "no call", 1.0),
        (0.02, "no call", 2.0),
        (-0.40, "a wins", 2.0),
        (-0.20, "a wins", -5.0),
        (0.50, "b wins", 9.0),
    ]
    table = pl.DataFrame(accuracy_by_size(pl.DataFrame(rows, ["effect", "call", "real_effect"], orient="row")))
    assert table.select("by", "smallest", "largest", "tests", "calls", "right", "sign_accuracy").rows() == [
        ("all", None, None, 6, 4, 2, 0.5),
        ("real", 0, 1, 2, 1, 0, 0),
        ("real", 2, 2, 2, 1, 0, 0.5),
        ("real", 5, 9, 2, 2, 2, 1),
        ("predicted", 0.01, 0.02, 2, 0, 0, 0.5),
        ("predicted", 0.2, 0.3, 2, 2, 1, 0.5),
        ("predicted", 0.4, 0.5, 2, 2, 1, 0.5),
    ]
    assert table.select("low", "high", "one_side_accuracy").row(0) == pytest.approx((0.150, 0.850, 4 / 6), abs=1e-3)
    assert table["accuracy"][4] is None


def test_users_who_are_all_alike_get_the_interval_of_the_prompts():
    by_prompt = np.random.default_rng(3).normal(0.1, 0.01, 20)
    [row] = effects(np.tile(by_prompt, (1, 500, 1))).to_dicts()
    assert (row["low"], row["high"]) == pytest.approx(stats.ttest_1samp(by_prompt, 0).confidence_interval(), abs=3e-4)


def test_scores_are_probabilities_only_if_all_items_are():
    def graded(*scores):
        items = pl.DataFrame({"scores": scores, "answer_key": [{"rating": 0.0}] * len(scores)})
        return METRICS["simulated_effect"].grade(items)["value"].to_list()

    assert graded([0.3, 0.7], [0.3, 0.6], None) == [1, 1, None]
    assert graded([0.3, 0.7], [0.6, 0.4], None) == pytest.approx([0.4, -0.2, None])
