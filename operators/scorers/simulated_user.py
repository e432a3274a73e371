"""A language model that plays the user: it rates responses shown together, or picks a question's answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from string import ascii_uppercase
from typing import Any

import numpy as np
import polars as pl

from forwhom.operators import prompts
from forwhom.operators.asking import Case, Question, probabilities
from forwhom.operators.engines.request import Reply
from forwhom.operators.errors import InputError
from forwhom.operators.metrics.simulated import EFFECT, REAL_EFFECT, TEST
from forwhom.operators.rounds import Batch, Steps
from forwhom.operators.schema import COMPARISON, SEGMENT
from forwhom.operators.scorers.judge import Judge

_POINT = re.compile(r"(-?\d+)(?: \(.*\))?")


@dataclass(kw_only=True)
class SimulatedUser(Judge):
    """It asks in both orders as the judge does. Its scores are ratings, or each answer's probability."""

    scale: int = 9

    def __post_init__(self) -> None:
        if self.pointwise:
            raise InputError("A simulated user sees the responses together. To rate each alone, use kind: judge.")
        super().__post_init__()

    @cached_property
    def _source(self) -> str:
        if self.template is None:
            return prompts.bundled("simulated_rating")
        needed = ("question", "answers", "rated")
        return prompts.custom(self.template, (*needed, "letters", "labels", "reasoning"), needed)

    def steps(self) -> Steps:
        steps = super().steps()
        return replace(steps, measure=partial(self._measure, steps))

    def _ask_verdicts(self, case: Case) -> list[Question]:
        answers = [case["candidates"][place] for place in _shown_order(case)]
        orders = [answers, answers[::-1]] if self.both_orders else [answers]
        letters = ascii_uppercase[: len(answers)]
        if case["question"] == COMPARISON:
            task = self.task("Rating:", [str(rating + 1) for rating in range(self.scale)])
            asked = [{"answers": order, "letters": letters, "rated": letter} for order in orders for letter in letters]
            return self._question(case, task, asked)
        task, question = self.task("Answer:", letters), prompts.prompt("question", messages=case["prompt"])
        write = partial(prompts.prompt, "simulated_choice", question=question, labels=letters, reasoning=self.reasoning)
        return [Question(case["user_hash"], "", task, [write(answers=order) for order in orders], case["profile_id"])]

    def _mean_verdicts(self, case: Case, replies: Sequence[Reply]) -> dict[str, Any]:
        [reply] = replies
        if case["question"] == COMPARISON:
            # Each order's expected ratings stand where a judge has that order's probabilities.
            ratings = np.array(probabilities(reply)) @ np.arange(1, self.scale + 1)
            reply = replace(reply, values=ratings.tolist(), texts=[""] * (1 + self.both_orders))
        shown = _shown_order(case)
        found = super()._mean_verdicts({"candidates": [case["candidates"][place] for place in shown]}, [reply])
        return found | {"values": [found["values"][place] for place in np.argsort(shown)]}

    def _measure(self, judged: Steps, batch: Batch) -> pl.LazyFrame:
        """Only here, with the answer key, is it known which response is B."""
        ratings = pl.col("values").list
        b_is_first = pl.col("answer_key").struct.field("order").list.first() == 1
        effect = (ratings.first() - ratings.last()) * pl.when(b_is_first).then(1).otherwise(-1) / (self.scale - 1)
        effects = batch.cases.select("item_id", "status", metric=pl.lit(EFFECT), value=effect, target=REAL_EFFECT)
        if SEGMENT + TEST not in batch.cases.collect_schema():
            effects = effects.clear()
        return pl.concat([effects, *([judged.measure(batch)] if judged.measure else [])], how="diagonal")


def _shown_order(case: Case) -> list[int]:
    """The points of a scale go by their numbers. Other candidates stay in the order that their digests gave them."""
    places = list(range(len(case["candidates"])))
    points = [int(found[1]) for found in map(_POINT.fullmatch, case["candidates"]) if found]
    return sorted(places, key=points.__getitem__) if len(points) == len(places) else places
