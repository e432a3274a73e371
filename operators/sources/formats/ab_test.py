"""Two systems' responses, for a cohort of simulated users to compare."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from forwhom.operators.digest import digest, position
from forwhom.operators.errors import InputError, suggest
from forwhom.operators.metrics.simulated import EFFECT, TEST
from forwhom.operators.sources import values
from forwhom.operators.sources.records import Item, Record
from forwhom.operators.sources.rows import Reader, Row
from forwhom.operators.sources.simulated import SimulatedSource, by_id, put_to, unanswered

ONLY_TEST = "all"


@dataclass(kw_only=True)
class AbTest(SimulatedSource):
    outcomes: str | None = None  # a table of `test` and `effect`: what real experiments measured, b minus a
    prompts_per_user: int | None = None  # of each test; by default all

    FIELDS = ("prompt", "a", "b", "test", "id")
    METRICS = (EFFECT,)
    SEGMENTS = (TEST,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompts_per_user is not None and self.prompts_per_user < 1:
            raise InputError(f"`prompts_per_user` is {self.prompts_per_user}. Give 1 or more, or leave it out.")

    def renamable(self) -> tuple[str, ...]:
        return (*super().renamable(), *["effect"] * bool(self.outcomes))

    def records(self, reader: Reader) -> Iterator[Record]:
        tests = defaultdict(list)
        for item in by_id(map(_comparison, reader.rows(self.path, self.FIELDS))).values():
            tests[str(item.segments[TEST])].append(item)
        for test, effect in self._real_effects(reader, list(tests)).items():
            tests[test] = [item._replace(rating=effect) for item in tests[test]]
        for user_id in self.cohort(reader):
            for items in tests.values():
                yield from (put_to(user_id, item) for item in self._shown(user_id, items))

    def _shown(self, user_id: str, items: list[Item]) -> list[Item]:
        if self.prompts_per_user is None:
            return items
        return heapq.nsmallest(self.prompts_per_user, items, key=lambda item: position(user_id, str(item.id)))

    def _real_effects(self, reader: Reader, tests: list[str]) -> dict[str, float]:
        effects: dict[str, float] = {}
        for row in reader.rows(self.outcomes, ("test", "effect")) if self.outcomes else ():
            if (test := _test(row)) not in tests:
                raise InputError(f"{row.where}: {self.path} has no test '{test}'. {suggest(test, tests):.300}")
            if test in effects:
                raise InputError(f"{row.where}: the test '{test}' has a second outcome. Give each test one.")
            effects[test] = row.get("effect", values.number)
        return effects


def _test(row: Row) -> str:
    return row.get("test", values.identifier) if "test" in row.columns else ONLY_TEST


def _comparison(row: Row) -> Item:
    test, prompt = _test(row), row.get("prompt", values.prompt)
    responses = [row.get("a", values.text), row.get("b", values.text)]
    own_id = row.optional("id", values.identifier) or digest(*(text for _, text in prompt), *responses)[:12]
    return unanswered(row, f"{test}/{own_id}", prompt, responses, {TEST: test})
