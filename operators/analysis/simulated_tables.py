"""The tables of a simulated population's predictions. Their intervals leave out the simulator's own bias."""

import polars as pl

from forwhom.operators.schema import CELL

_TEXT, _COUNT, _NUMBER = pl.String(), pl.Int64(), pl.Float64()
_GROUP = {"field": _TEXT, "segment": _TEXT, "users": _COUNT}  # field and segment are null for the whole population
_INTERVAL = {"low": _NUMBER, "high": _NUMBER}

A_WINS, B_WINS, NO_CALL = "a wins", "b wins", "no call"

# One row per cell and A/B test, and one for each of its segments.
SIMULATED_EFFECTS = pl.Schema(
    {
        **CELL,
        "test": _TEXT,
        **_GROUP,
        "effect": _NUMBER,  # b minus a, from -1 to 1
        **_INTERVAL,
        "call": _TEXT,
        "unscored_rate": _NUMBER,  # of the whole test. Past max_unscored, there is no call.
        "real_effect": _NUMBER,  # as given, on the row of the whole population
    }
)

# One row per cell, question and option, and one for each of its segments.
SIMULATED_ANSWERS = pl.Schema(
    {
        **CELL,
        "question": _TEXT,
        "option": _TEXT,
        "place": _COUNT,  # of the option in the questionnaire, from 0
        **_GROUP,
        "share": _NUMBER,
        **_INTERVAL,
        "unscored_rate": _NUMBER,  # of the whole question
    }
)

# One row per cell and band of effect sizes, over the tests that have a real outcome.
SIMULATED_ACCURACY = pl.Schema(
    {
        **CELL,
        "by": _TEXT,  # all; or real or predicted, the effect whose absolute size sets the band
        "smallest": _NUMBER,
        "largest": _NUMBER,
        "tests": _COUNT,
        "calls": _COUNT,
        "right": _COUNT,
        "accuracy": _NUMBER,  # right / calls
        **_INTERVAL,
        "sign_accuracy": _NUMBER,  # of the predicted effect's sign, called or not
        "one_side_accuracy": _NUMBER,  # of always naming the side that won more of these tests
    }
)

SIMULATED_TABLES = {
    "simulated_effects": SIMULATED_EFFECTS,
    "simulated_answers": SIMULATED_ANSWERS,
    "simulated_accuracy": SIMULATED_ACCURACY,
}
