import pytest
from hypothesis import given
from hypothesis import strategies as st

from forwhom.operators import status
from forwhom.operators.engines.request import Task
from forwhom.operators.engines.verdicts import find_label, from_text

VERDICT = Task(("A", "B"), "Verdict:")
RATING = Task(tuple("12345"), "Rating:")


def read(text, task):
    found = find_label(text, task)
    return found and task.labels[found[0]]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("As answer A rambles, I prefer the other.\nVerdict: B", "B"),  # pitfall 20
        ("Verdict: A\nOn second thought...\n**Final verdict:** **B**", "B"),
        ("My verdict is: Answer B.", "B"),
        ("VERDICT: [[A]]", "A"),
        ('{"reasoning": "Verdict: A looked right at first", "verdict": "B"}', "B"),
        ("Verdict: B because it is short", "B"),
        ("Verdict: B - it is short", "B"),
        ("Verdict: A\r\n", "A"),
        (" B.", "B"),
        ("<think>Verdict: A</think>\nB", "B"),
        ("As I see it, B", None),
        ("A good answer is short.", None),
        ("Verdict: A tie", None),
        ("Verdict: A or B", None),
        ("Verdict: A, B", None),
        ("Verdict: A/B", None),
        ("Verdict: a", None),
        ("Verdict: C", None),
        ("Verdict: A\nVerdict: neither", None),
        ("<think>Verdict: A", None),
        ("", None),
    ],
)
def test_the_verdict_is_the_last_marked_label(text, label):
    assert read(text, VERDICT) == label


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("It has 2 flaws. Rating: 4", "4"),
        ("Rating: 4/5", "4"),
        ("Rating: **3** out of 5.", "3"),
        ("5", "5"),
        ("Rating: 90", None),
        ("Rating: 0", None),
        ("Rating: -1", None),
        ("Rating: 3.5", None),
        ("Rating: 3-4", None),
        ("Rating: 4/10", None),
        ("4/10", None),
        ("Error 503: try again in 2 seconds", None),
    ],
)
def test_a_rating_out_of_range_or_in_an_error_is_unscored(text, label):
    """Pitfall 21."""
    assert read(text, RATING) == label
    assert (from_text(text, RATING).status == status.OK) == (label is not None)


PIECES = st.sampled_from(["Verdict", ":", " ", "A", "B", "\n", "*", "is", "or", '"', "</think>", "[", "4", "/"])
NOISE = st.lists(PIECES | st.text(max_size=3), max_size=30).map("".join)


@given(NOISE, st.sampled_from(VERDICT.labels))
def test_any_text_reads_as_a_label_at_its_place_or_as_none_and_a_last_line_decides(noise, label):
    if found := find_label(noise, VERDICT):
        assert noise[found[1]] == VERDICT.labels[found[0]]
    assert read(f"{noise}.\nVerdict: {label}", VERDICT) == label
