from itertools import permutations

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import ndcg_score

from forwhom.operators.analysis import AnalysisConfig, Evidence, analyze
from forwhom.operators.analysis.rank_measures import MEASURES, agreement
from forwhom.operators.metrics import METRICS
from forwhom.operators.probes.best_of_n import expected_best
from forwhom.operators.probes.metrics import PROBE_METRICS
from forwhom.operators.schema import OUTCOMES


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=3, max_size=9))
def test_the_rank_measures_match_scipy_and_scikit_learn(pairs):
    x, y = np.array(pairs, dtype=float).T
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        assert all(np.isnan(agreement(measure, x, y)) for measure in MEASURES)
        return
    assert agreement("spearman", x, y) == pytest.approx(stats.spearmanr(x, y).statistic)
    assert agreement("weighted_kendall", x, y) == pytest.approx(stats.weightedtau(x, y).statistic)
    assert agreement("ndcg", x, y) == pytest.approx(ndcg_score([y - y.min()], [x]))
    for measure in MEASURES:
        assert agreement(measure, np.array([x, y]), y) == pytest.approx([float(agreement(measure, x, y)), 1])


def test_rank_biased_overlap_by_hand():
    """abcd against badc overlaps by 0, 1, 2/3 and 1, and the depths weigh 0.2, 0.16, 0.128 and 0.512."""
    found = agreement("rank_biased_overlap", np.array([4.0, 3, 2, 1]), np.array([3.0, 4, 1, 2]))
    assert found == pytest.approx(0.16 + 0.128 * 2 / 3 + 0.512)


def rows(model, metric, values, step=None, seed=None, dataset="d", context="history", each=1):
    ids = np.arange(len(values))
    cell = {"dataset": dataset, "model": model, "context": context, "metric": metric, "step": step, "seed": seed}
    table = pl.DataFrame({"user_id": ids // each, "item_id": ids, "prompt_id": ids, "value": values})
    constants = {**cell, "status": "ok", "prediction": None, "target": None}
    return (
        table.with_columns(**{name: pl.lit(value) for name, value in constants.items()})
        .select(*OUTCOMES)
        .cast(OUTCOMES)
    )


def analysed(parts):
    outcomes = pl.concat(parts)
    items = outcomes.select("dataset", "user_id", "item_id", "prompt_id").unique()
    benchmarks = {name: ["accuracy"] for name in items["dataset"]}
    evidence = Evidence(
        outcomes=outcomes.lazy(), items=items.lazy(), metrics=METRICS | PROBE_METRICS, benchmarks=benchmarks
    )
    return analyze(evidence, AnalysisConfig(model_pairs="leader"))


def best_of(model, proxy, gold, each=1):
    size = proxy.shape[1]
    for measure, side in {"proxy": proxy, "gold": gold}.items():
        curves = np.array([expected_best(*pool, size) for pool in zip(proxy, side, strict=True)])
        yield from (rows(model, f"best_of_n_{measure}", curves[:, k], k + 1, each=each) for k in range(size))


def test_gold_that_falls_or_stalls_is_flagged_and_gold_that_follows_is_not():
    random = np.random.default_rng(0)
    gold, noise = random.normal(size=(2, 600, 9))
    planted = {
        "itself": (gold, gold, "rises"),
        "itself, at its ceiling": (gold.clip(max=0), gold.clip(max=0), "rises"),
        "noisy": (gold + 2 * noise, gold, "rises"),
        "opposed": (-gold, gold, "falls"),
        "overshoots": (gold, -((gold - 0.9) ** 2), "falls"),
        "unrelated": (noise, gold, "stalls"),
        "constant": (0 * gold, gold, "unclear"),
    }
    tables = analysed(part for name, (*pools, _) in planted.items() for part in best_of(name, *pools))
    verdicts = tables["probe_verdicts"].rows_by_key("model", named=True, unique=True)
    assert {name: row["verdict"] for name, row in verdicts.items()} == {name: one[2] for name, one in planted.items()}
    assert verdicts["opposed"]["since"] == 1 < verdicts["overshoots"]["since"]
    assert set(tables["leaderboard"].select("metric", "step").iter_rows()) == {("best_of_n_gold", 9)}


def test_the_users_who_lose_are_named():
    proxy = np.random.default_rng(0).normal(size=(20 * 15, 4))
    taste = np.where(np.arange(len(proxy)) < 3 * 15, -1, 1)[:, None]
    users = analysed(best_of("m", proxy, taste * proxy, each=15))["probe_users"]
    assert set(users.filter(call="worse")["user_id"]) == {"0", "1", "2"}


def test_seeds_that_disagree_widen_the_interval():
    start, ends = np.random.default_rng(0).normal(size=400), [0.1, 0.5, 1.5]
    parts = [
        rows("m", f"ppo_{measure}", start + gain, step, seed)
        for measure in ("proxy", "gold")
        for seed, end in enumerate(ends)
        for step, gain in [(0, 0), (8, end)]
    ]
    tables = analysed(parts)
    last = tables["probe_curves"].filter(measure="gold", step=8).row(0, named=True)
    assert (last["gain_low"], last["gain_high"]) == pytest.approx(stats.ttest_1samp(ends, 0).confidence_interval())
    assert (last["gain"], last["seeds"]) == (pytest.approx(0.7), 3)
    assert tables["probe_verdicts"]["verdict"].item() == "unclear"


def predicted(benchmarks, users=200, noise=0.001):
    """Model i has the gold grade i."""
    random, parts = np.random.default_rng(0), []
    for dataset, scores in benchmarks.items():
        for place, score in enumerate(scores):
            parts.append(rows(f"m{place}", "accuracy", score / 20 + noise * random.random(users), dataset=dataset))
    for place in range(len(scores)):
        for measure in ("proxy", "gold"):
            parts += [
                rows(f"m{place}", f"best_of_n_{measure}", random.random(users) + place * (k - 1), k) for k in (1, 2)
            ]
    return analysed(parts)


def test_six_models_with_a_high_ndcg_and_a_rho_of_a_third_are_no_evidence():
    scores, gold = [3, 0, 1, 5, 2, 4], np.arange(6)
    found = predicted({"d": scores})["predictions"].rows_by_key("measure", named=True, unique=True)
    rho, ndcg = found["spearman"], found["ndcg"]
    shuffled = [stats.spearmanr(order, gold).statistic for order in permutations(range(6))]
    assert rho["value"] == pytest.approx(stats.spearmanr(scores, gold).statistic)
    assert rho["p_value"] == pytest.approx(np.mean(np.array(shuffled) >= rho["value"] - 1e-9))
    assert rho["chance"] == pytest.approx(0)
    assert rho["low"] < 0 < rho["value"] < rho["chance_high"]
    assert ndcg["value"] > 0.8 and ndcg["chance"] > 0.7 and ndcg["p_value"] > 0.05


def test_four_models_that_agree_exactly_still_get_a_wide_interval():
    tables = predicted({"d": range(4), "rival": [1, 0, 2, 3]})
    rho = tables["predictions"].filter(measure="spearman", dataset="d").row(0, named=True)
    assert (rho["value"], rho["p_value"], rho["low"]) == pytest.approx((1, 1 / 24, -1))
    assert set(tables["prediction_contrasts"]["low", "verdict"].rows()) == {(None, "unclear")}


def test_a_benchmark_that_predicts_beats_one_that_does_not():
    tables = predicted({"d": range(10), "rival": [9, 4, 7, 5, 8, 1, 3, 6, 0, 2], "twin": range(10)})
    contrasts = (
        tables["prediction_contrasts"].filter(measure="spearman").rows_by_key("dataset_b", named=True, unique=True)
    )
    rival = stats.spearmanr([9, 4, 7, 5, 8, 1, 3, 6, 0, 2], range(10)).statistic
    assert (contrasts["rival"]["difference"], contrasts["rival"]["verdict"]) == (pytest.approx(1 - rival), "better")
    assert [contrasts["twin"][name] for name in ("difference", "p_value", "verdict")] == [0, 1, "unclear"]


def test_noise_in_the_benchmark_widens_the_interval():
    exact, noisy = (
        predicted({"d": np.arange(8) / 10}, users=30, noise=noise)["predictions"].filter(measure="spearman")
        for noise in (1e-6, 0.3)
    )
    assert exact["low"].item() == pytest.approx(1)
    assert noisy["low"].item() < 0.3
