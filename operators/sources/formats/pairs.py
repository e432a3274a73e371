"""A chosen response and one or more rejected ones."""

from collections.abc import Iterator
from dataclasses import dataclass

from forwhom.operators.errors import InputError
from forwhom.operators.sources import values
from forwhom.operators.sources.records import Item, Record
from forwhom.operators.sources.rows import Reader, Row
from forwhom.operators.sources.source import UserSource


@dataclass(kw_only=True)
class Pairs(UserSource):
    FIELDS = ("user_id", "prompt", "chosen", "rejected", "id", "persona", "history", "rubric_aspects", "narrative")

    def records(self, reader: Reader) -> Iterator[Record]:
        responses = _Responses()
        for row in reader.rows(self.path, self.FIELDS):
            yield Item(
                row.where,
                row.user_id(),
                row.get("prompt", values.prompt),
                responses.of(row),
                id=row.optional("id", values.identifier),
                persona=row.optional("persona", values.persona),
                history=row.optional("history", values.history) or (),
                segments=row.segments(),
                user_segments=row.persona_segments(),
                rubric=(rubric := row.optional("rubric_aspects", values.rubric)),
                narrative=row.optional("narrative", values.text) if rubric else None,
            )


class _Responses:
    """In a CSV file, a list under `rejected` is several responses, unless `chosen` shows that responses are lists."""

    def __init__(self) -> None:
        self._list_response: str | None = None  # where each reading was last called for
        self._one_of_n: str | None = None

    def of(self, row: Row) -> list[str]:
        chosen = row.get("chosen", values.text)
        if row.is_csv and values.spells_list(chosen):
            self._list_response, rejected = row.where, [row.get("rejected", values.text)]
        else:
            rejected = row.texts("rejected")
            if row.is_csv and rejected != [row.get("rejected", values.text)]:
                self._one_of_n = row.where
        if self._list_response and self._one_of_n:
            raise InputError(
                f"{self._one_of_n}: the list under 'rejected' could be several responses or one, since 'chosen' is "
                f"a list at {self._list_response}. Use JSON Lines or Parquet, which tell a list from a string."
            )
        return [chosen, *rejected]
