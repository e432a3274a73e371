"""The gold grade: how well an answer covers each aspect of its item's rubric. It is never a model under test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from forwhom.operators import prompts, status
from forwhom.operators.asking import Case, Question, case_round, probabilities
from forwhom.operators.engines.choice import language_engine
from forwhom.operators.engines.request import Message, Reply
from forwhom.operators.rounds import Steps
from forwhom.operators.scorers.judge import Labelling
from forwhom.operators.scorers.scorer import SCORE_COLUMNS, Scorer

GRADES = ("0", "1", "2")
VARIABLES = ("question", "answer", "aspect", "narrative", "reasoning")


@dataclass(kw_only=True)
class RubricGrader(Scorer, Labelling):
    """A candidate's value is its mean grade, from 0 to 1. Details of kind `aspect` keep the grades."""

    template: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._source

    @cached_property
    def _source(self) -> str:
        if self.template is None:
            return prompts.bundled("rubric")
        return prompts.custom(self.template, VARIABLES, ("answer", "aspect"))

    def steps(self) -> Steps:
        return Steps([case_round(language_engine(self), self._ask, _use, SCORE_COLUMNS, grades=True)])

    def question(self, user_hash: int, prompt: Sequence[Message], answer: str, key: Mapping[str, Any]) -> Question:
        """It depends on no other answer, model or context, so an answer is graded once, whoever picks it."""
        shown = {"question": prompts.prompt("question", messages=prompt), "narrative": key["narrative"]}
        write = partial(prompts.render, self._source, answer=answer, reasoning=self.reasoning, **shown)
        return Question(user_hash, "", self.task("Grade:", GRADES), [write(aspect=one) for one in key["rubric"]])

    def _ask(self, case: Case) -> list[Question]:
        key = case["answer_key"]
        answers = case["candidates"] if key["rubric"] else ()
        return [self.question(case["user_hash"], case["prompt"], answer, key) for answer in answers]


def grades(reply: Reply) -> list[int]:
    """0, 1 or 2 for each aspect."""
    return [int(np.argmax(row)) for row in probabilities(reply)]


def mean_grade(reply: Reply) -> float:
    return float(np.mean(grades(reply))) / (len(GRADES) - 1)


def expected_grade(reply: Reply) -> float:
    """As `mean_grade`, with each grade weighted by its probability."""
    return float(np.mean(np.array(probabilities(reply)) @ np.linspace(0, 1, len(GRADES))))


def _use(case: Case, replies: Sequence[Reply]) -> dict[str, Any]:
    if not case["answer_key"]["rubric"]:
        return {"status": status.NO_RUBRIC}
    details = [
        {"kind": "aspect", "name": aspect["aspect"], "candidate": candidate, "value": float(grade)}
        for candidate, reply in enumerate(replies)
        for aspect, grade in zip(case["answer_key"]["rubric"], grades(reply), strict=True)
    ]
    escaped = sum(reply.escaped for reply in replies)
    return {"values": [*map(mean_grade, replies)], "dropped": 0, "escaped": escaped, "details": details}
