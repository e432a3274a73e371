"""Worked examples, given as earlier turns. Without them a small model repeats the instruction in place of a list."""

from collections.abc import Sequence
from functools import cache

from forwhom.operators import prompts
from forwhom.operators.engines.request import Message
from forwhom.operators.reasoning.memory import Subject

_OF_TEXTS = [
    (
        Subject(question="The ferry left two hours late, and nobody told us why. Never again."),
        ["travel: a trip by ferry", "long delay: it left two hours late", "angry tone: will not come back"],
    ),
    (
        Subject(question="We map coral reefs with cheap drones and release the images."),
        ["marine science: coral reefs", "low cost: cheap drones", "open data: the images are released"],
    ),
]
_OF_RESPONSES = [
    (
        Subject(question="How do I get rid of moths?", response="Freeze your jumpers for a week. They hate that!"),
        ["home remedy: freezing the clothes", "playful tone: ends on a joke", "brief: two sentences"],
    ),
    (
        Subject(question="Who built Petra?", response="Scholars credit the Nabataeans, though the dates are debated."),
        ["names a people: the Nabataeans", "cautious: admits a debate", "formal tone: cites scholars"],
    ),
]
_FEATURES = ["coral reefs", "angry tone", "sea birds", "low cost", "rude words", "free delivery"]
_FACTORS = ["nature", "anger", "saving money"]


@cache
def for_features(of_response: bool, most: int) -> tuple[Message, ...]:
    return tuple(
        turn
        for subject, features in (_OF_RESPONSES if of_response else _OF_TEXTS)
        for turn in _exchange(prompts.prompt("reasoning_features", subject=subject, most=most), features[:most])
    )


@cache
def for_factors(most: int) -> tuple[Message, ...]:
    return _exchange(prompts.prompt("reasoning_factors", features=_FEATURES, most=most), _FACTORS[:most])


def _exchange(asked: str, listed: Sequence[str]) -> tuple[Message, ...]:
    reply = "\n".join(f"- {line}" for line in listed)
    return {"role": "user", "content": asked}, {"role": "assistant", "content": reply}
