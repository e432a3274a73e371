from random import Random

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forwhom.operators.reasoning.agreement import feature_agreement
from forwhom.operators.reasoning.statistics import Observation, count_factors, what_mattered
from forwhom.operators.schema import DETAILS

FACTOR_OF = {"late": "delivery", "lost": "delivery", "cheap": "price", "dear": "price", "unused": "looks"}


def test_propensity_counts_an_interaction_once_however_many_of_its_features_a_factor_has():
    observations = [
        Observation("1", ["late", "lost"]),
        Observation("1", ["late", "dear"]),
        Observation("5", ["lost", "cheap"]),
        Observation("4", ["cheap", "of no factor"]),
        Observation(None, ["cheap"]),
    ]
    factors = count_factors(observations, FACTOR_OF)
    assert [(name, factor.coverage) for name, factor in factors.items()] == [("price", 4), ("delivery", 3)]
    assert list(factors["delivery"].propensity.items()) == [("1", 2 / 3), ("5", 1 / 3)]
    assert factors["price"].propensity == {"1": 1 / 3, "4": 1 / 3, "5": 1 / 3}
    assert (factors["price"].influence, factors["price"].polarity) == (None, {})
    # The user gives 1 half of the time: more often with delivery, less often with price.
    assert what_mattered(observations, FACTOR_OF) == [
        {"late", "lost"},
        {"late"},
        {"lost", "cheap"},
        {"cheap"},
        {"cheap"},
    ]


def test_influence_is_by_interaction_and_polarity_by_feature():
    effects = [
        {"late": "negative", "lost": "negative", "cheap": "no effect"},
        {"late": "no effect", "lost": "neutral"},
        {"late": "no effect", "dear": "no effect"},
        {"lost": "positive"},
    ]
    observations = [Observation(None, list(own), own) for own in effects] + [Observation(None, ["late"])]
    delivery, price = count_factors(observations, FACTOR_OF).values()
    assert (delivery.coverage, delivery.influence, delivery.propensity) == (5, 3 / 4, {})
    assert delivery.polarity == {"positive": 1 / 4, "neutral": 1 / 4, "negative": 2 / 4}
    assert (price.coverage, price.influence, price.polarity) == (2, 0, {})
    assert what_mattered(observations, FACTOR_OF)[:4] == [{"late", "lost"}, {"lost"}, set(), {"lost"}]


@given(st.lists(st.tuples(st.sampled_from("123"), st.sets(st.sampled_from([*FACTOR_OF, "other"])))))
def test_propensity_is_the_formula_in_any_order(rows):
    observations = [Observation(answer, sorted(features)) for answer, features in rows]
    factors = count_factors(observations, FACTOR_OF)
    assert list(factors.items()) == list(count_factors(observations[::-1], FACTOR_OF).items())
    for name in set(FACTOR_OF.values()):
        answers = [answer for answer, features in rows if name in map(FACTOR_OF.get, features)]
        shares = {answer: answers.count(answer) / len(answers) for answer in answers}
        assert (factors[name].propensity if name in factors else {}) == shares


def extraction(sides=1, **users):
    """Each user's interactions as their features. Those that did not matter start with a dash."""
    rows = [
        {
            "dataset": "d",
            "user_id": user,
            "kind": "past_feature",
            "name": f"{place // sides}-{place % sides}",
            "text": text,
        }
        | {"value": float(text[0] != "-")}
        for user, interactions in users.items()
        for place, features in enumerate(interactions)
        for text in features
    ]
    return pl.LazyFrame(rows[::-1], DETAILS)


def test_agreement_is_by_words_and_users_and_against_other_interactions():
    a = extraction(u=[["Dark humour", "-slow"], ["twist"]], v=[["-x"], ["y"], ["z"]], alone=[["w"]])
    b = extraction(u=[["humour", "slow"], ["twist: dark"]], v=[["-x"], ["y"], ["z"], ["only here"]], alone=[["w"]])
    found = feature_agreement(a, b)
    # u overlaps by 2/4 and 2/3, and crosswise by 2/4 and 0. v overlaps by 1 throughout, and crosswise by 0.
    assert (found.users, found.observations) == (2, 5)
    assert (found.overlap, found.chance) == pytest.approx((19 / 24, 1 / 8))
    assert found.kappa == pytest.approx(16 / 21)
    assert found == feature_agreement(b, a)
    assert feature_agreement(a, b, only_mattered=False).overlap == pytest.approx(((4 / 5 + 2 / 3) / 2 + 1) / 2)
    assert feature_agreement(a, a).kappa == 1
    assert feature_agreement(a, extraction(other=[["y"], ["z"]])) is None


def test_two_models_that_always_say_the_same_earn_nothing():
    a, b = (extraction(**{user: [[text]] * 3 for user in "uvw"}) for text in ("tone length", "tone style"))
    found = feature_agreement(a, b)
    assert (found.overlap, found.kappa, found.low, found.high) == (0.5, 0, 0, 0)


def test_telling_chosen_from_rejected_is_not_agreement_on_a_case():
    draw, words = Random(0).choice, [("brief", "plain"), ("jokes", "emoji")] * 20
    a, b = (extraction(2, **{f"u{user}": [[draw(side)] for side in words] for user in range(30)}) for _ in "ab")
    found = feature_agreement(a, b)
    assert found.low < 0 < found.high
    assert found.chance == pytest.approx(0.5, abs=0.05)
