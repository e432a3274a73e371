"""What the formats share whose rows are put to every persona of a cohort."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forwhom.operators.errors import InputError, MissingSetting
from forwhom.operators.sources import values
from forwhom.operators.sources.records import Item, Message, Segments
from forwhom.operators.sources.rows import Reader, Row
from forwhom.operators.sources.source import UserSource

LABEL = "Simulated: a model answered in place of these users, and no person did."


@dataclass(kw_only=True)
class SimulatedSource(UserSource):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.users:
            raise MissingSetting("users")
        if not (self.note or "").startswith(LABEL):
            self.note = f"{LABEL} {self.note or ''}".strip()

    def cohort(self, reader: Reader) -> Iterator[str]:
        seen = set()
        for row in reader.rows(str(self.users), ["user_id"]):
            if (user_id := row.get("user_id", values.identifier)) not in seen:
                seen.add(user_id)
                yield user_id


def unanswered(row: Row, name: str, prompt: Sequence[Message], candidates: Sequence[str], within: Segments) -> Item:
    """No candidate is correct. `rating` holds a test's real effect, or NaN: without one, the item would be a tie."""
    return Item(row.where, None, prompt, candidates, 0, name, math.nan, segments={**row.segments(), **within})


def by_id(items: Iterator[Item]) -> dict[str, Item]:
    found: dict[str, Item] = {}
    for item in items:
        if (first := found.setdefault(str(item.id), item)) is not item:
            raise InputError(f"{item.where} repeats {first.where}, or its 'id'. Remove one, or give each its own id.")
    return found


def put_to(user_id: str, item: Item) -> Item:
    return item._replace(user_id=user_id, id=f"{user_id}/{item.id}")
