import pytest

from forwhom.operators.errors import MissingSetting

USERS = [{"user_id": f"u{user}", "persona": f"person {user}"} for user in range(20)]
COMPARISONS = [{"test": test, "prompt": f"q{row}", "a": "old", "b": "new"} for test in "xy" for row in range(5)]
QUESTIONNAIRE = """
questions:
  - {id: use, type: single_choice, prompt: Would you use it, options: [{id: y, label: Yes}, {id: n, label: No}]}
  - {id: ease, type: likert, prompt: How easy is it, minValue: 0, maxValue: 2, maxLabel: very}
  - {id: where, type: multi_choice, prompt: Where, options: [home, work]}
  - {id: why, type: free_text, prompt: Why}
"""
SAME_AS_A_TABLE = """ID;Type;Prompt;Options;Min value;Max value;Max label
use;;Would you use it;Yes | No;;;
ease;Likert;How easy is it;;0;2;very
where;multi choice;Where;["home", "work"];;;
why;free text;Why;;;;
"""


def test_a_questionnaire_reads_alike_as_yaml_and_as_a_table(load, write):
    data = load("survey", write("questionnaire.yaml", QUESTIONNAIRE), users=USERS)
    options = {item["segment.question"]: item["candidates"] for item in data.in_source_order()}
    assert options == {
        "use": ["Yes", "No"],
        "ease": ["0", "1", "2 (very)"],
        "where: home": ["No", "Yes"],
        "where: work": ["No", "Yes"],
    }
    assert (data.dataset.items, data.dataset.left_out) == (4 * 20, {"free_text_questions": 1})
    assert load("survey", write("survey.csv", SAME_AS_A_TABLE), users=USERS).dataset.digest == data.dataset.digest


def test_a_scale_of_numbers_keeps_them_and_a_scale_of_words_gets_them(load):
    scales = {"numbers": [0, 1, 2], "words": ["never", "often"]}
    rows = [{"id": name, "prompt": name, "type": "likert", "options": options} for name, options in scales.items()]
    found = {tuple(item["candidates"]) for item in load("survey", rows, users=USERS).in_source_order()}
    assert found == {("0", "1", "2"), ("1 (never)", "2 (often)")}


def test_each_user_gets_their_own_prompts_of_every_test_in_any_row_order(load):
    data = load("ab_test", COMPARISONS, users=USERS + USERS[:1], prompts_per_user=2)
    assert set(data.items.group_by("user_id", "segment.ab_test").len()["len"]) == {2}
    assert (data.dataset.items, data.items["prompt_id"].n_unique()) == (20 * 2 * 2, 5)
    assert load("ab_test", COMPARISONS[::-1], users=USERS[::-1], prompts_per_user=2).dataset == data.dataset


def test_bad_tests_and_questions_are_refused(load, refusal, write):
    with pytest.raises(MissingSetting, match="users"):
        load("ab_test", COMPARISONS)
    assert "line 11 repeats" in refusal("ab_test", COMPARISONS + COMPARISONS[:1], users=USERS)
    for outcomes, message in {"z,1": "has no test 'z'", "x,1\nx,2": "second outcome", "x,3%": "a number"}.items():
        real = write("real.csv", f"test,effect\n{outcomes}")
        assert message in refusal("ab_test", COMPARISONS, users=USERS, outcomes=real)
    for fields, message in [
        ({"options": ["a"]}, "has 1 options"),
        ({"options": ["a", "a"]}, "an answer twice"),
        ({"type": "likert", "max_value": 100}, "has 100 points"),
        ({"type": "likert", "max_value": 5, "options": ["low", "high"]}, "2 labels for 5 points"),
        ({"type": "likret"}, "Did you mean 'likert'"),
    ]:
        assert message in refusal("survey", [{"id": 1, "prompt": "q"} | fields], users=USERS)
