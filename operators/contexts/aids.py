"""The history as the conversation so far, alone or with an aid to remembering it.

An aid adds to the question and leaves the history as it is, so all of them share its computation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import polars as pl

from forwhom.operators import prompts
from forwhom.operators.contexts.context import History
from forwhom.operators.contexts.retrieved import Index, Retrieved
from forwhom.operators.engines.request import Profile
from forwhom.operators.errors import InputError
from forwhom.operators.rounds import Batch, Steps
from forwhom.operators.schema import MESSAGES


@dataclass(kw_only=True)
class Conversation(History):
    AS_TURNS = True


@dataclass(kw_only=True)
class Reminder(Conversation):
    text: str = "Please keep to the preferences that I have shown in our conversations."

    def steps(self) -> Steps:
        return Steps(finish=lambda batch: _surrounded(batch, pl.lit(""), pl.lit(f"\n\n{self.text}")))


@dataclass(kw_only=True)
class FewShot(Conversation):
    text: str = field(default_factory=lambda: prompts.prompt("few_shot"))  # worked examples

    def steps(self) -> Steps:
        return Steps(finish=lambda batch: _surrounded(batch, pl.lit(f"{self.text}\n\n"), pl.lit("")))


@dataclass(kw_only=True)
class Recall(Retrieved):
    """The whole conversation, and its best matches for the question quoted once more."""

    k: int = 5
    characters: int = 1000  # of each quote: unlike a history, a prompt is never cut to fit

    AS_TURNS = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.characters < 1:
            raise InputError(f"characters is {self.characters}. Give at least 1.")

    def _keep_best(self, batch: Batch, index: Index) -> Batch:
        quotes: Mapping[str, str] = {
            item_id: self._quoted(Profile(history=[profile["history"][at] for at in sorted(best)]))
            for item_id, profile, best in self._best(batch, index)
        }
        before = pl.col("item_id").replace_strict(quotes, default="", return_dtype=pl.String)
        return _surrounded(batch, before, pl.lit(""))

    def _quoted(self, found: Profile) -> str:
        return prompts.prompt("recall", turns=found.turns, characters=self.characters) + "\n\n"


def _surrounded(batch: Batch, before: pl.Expr, after: pl.Expr) -> Batch:
    turns = pl.col("prompt").list
    last = turns.last().struct
    asked = pl.struct(role=last.field("role"), content=before + last.field("content") + after)
    return batch.reworded(pl.concat_list(turns.head(turns.len() - 1), asked).cast(MESSAGES))
