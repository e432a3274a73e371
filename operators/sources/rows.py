"""Rows whose fields are found under the names that people give them, and whose errors say where they are."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatch
from pathlib import PurePosixPath
from typing import Any, TypeVar

from forwhom.operators.errors import InputError, suggest
from forwhom.operators.sources import values
from forwhom.operators.sources.file_types import raw_rows
from forwhom.operators.sources.locate import locate
from forwhom.operators.sources.records import NO_SEGMENTS, Segments
from forwhom.operators.sources.values import BadValue, fold, is_blank

T = TypeVar("T")

_USER_COLUMNS = {"user", "uid", "username", "worker", "workerid", "rater", "raterid", "annotator", "annotatorid"}
_LIKE_USER_ID = "a column like user_id"
_MAX_LAYOUTS = 1024


@dataclass(slots=True)
class Row:
    where: str
    raw: dict[str, Any]
    columns: Mapping[str, str]  # field -> this row's column
    segment_names: Sequence[str] = ()
    is_csv: bool = False

    def get(self, field: str, parse: Callable[[Any], T]) -> T:
        if (column := self.columns.get(field)) is None:
            raise self.no_column(field)
        try:
            return parse(self.raw[column])
        except BadValue as problem:
            raise self.error(field, str(problem)) from None

    def optional(self, field: str, parse: Callable[[Any], T]) -> T | None:
        column = self.columns.get(field)
        return None if column is None or is_blank(self.raw[column]) else self.get(field, parse)

    def texts(self, field: str) -> list[str]:
        return self.get(field, values.spelled_texts if self.is_csv else values.texts)

    def error(self, field: str, problem: str) -> InputError:
        return InputError(f"{self.where}: '{self.columns.get(field, field)}' {problem}.")

    def part(self, name: str, raw: dict[str, Any]) -> "Row":
        """An object inside this row, as a row."""
        return Row.of(f"{self.where}, {name}", raw)

    @classmethod
    def of(cls, where: str, raw: dict[str, Any]) -> "Row":
        return cls(where, raw, {key: key for key in raw})

    def user_id(self) -> str | None:
        """None where the file has no such column. A column that looks like it is not ignored in silence."""
        if "user_id" in self.columns:
            return self.get("user_id", values.identifier)
        if alike := self.columns.get(_LIKE_USER_ID):
            raise InputError(
                f"{self.where}: no column 'user_id'. If '{alike}' names the user, set `columns: {{user_id: {alike}}}`. "
                "If there are no users, set `columns: {user_id: null}`."
            )
        return None

    def segments(self) -> Segments:
        """From this row's columns. `a.b` is field b of the object in column a."""
        return {name: self._segment(name) for name in self.segment_names} if self.segment_names else NO_SEGMENTS

    def persona_segments(self) -> Segments:
        if not self.segment_names:
            return NO_SEGMENTS
        return {name: self._nested_segment("persona", name) for name in self.segment_names}

    def no_column(self, field: str) -> InputError:
        nearest = get_close_matches(field, self.raw.keys() - self.columns.values(), n=1, cutoff=0.4)
        guess, column = (f" Did you mean '{nearest[0]}'?", nearest[0]) if nearest else ("", "YOUR_COLUMN")
        return InputError(
            f"{self.where}: no column '{field}' among {', '.join(self.raw):.300}.{guess} "
            f"Add it, or set `columns: {{{field}: {column}}}`."
        )

    def _segment(self, name: str) -> str | None:
        if name in self.columns:
            return self.optional(name, values.label)
        field, _, path = name.partition(".")
        return self._nested_segment(field, path) if path else None

    def _nested_segment(self, field: str, path: str) -> str | None:
        value = self.optional(field, values.fields)
        for step in map(fold, path.split(".")):
            inner = value.items() if isinstance(value, dict) else ()
            value = next((each for key, each in inner if fold(str(key)) == step), None)
        try:
            return None if is_blank(value) else values.label(value)
        except BadValue as problem:
            raise self.error(f"{self.columns[field]}.{path}", str(problem)) from None


class Reader:
    """Reads all of one dataset's files, and remembers their columns to explain a setting that matched none."""

    def __init__(self, renamed: Mapping[str, str | None], segment_names: Sequence[str]) -> None:
        self.renamed = renamed
        self.segment_names = segment_names
        self.columns_seen: set[str] = set()

    def rows(self, location: str, fields: Iterable[str], pattern: str = "*") -> Iterator[Row]:
        fields = [*fields, *self.segment_names, *(name.partition(".")[0] for name in self.segment_names)]
        wanted = {fold(name) for field in fields for name in (field, self.renamed.get(field)) if name}
        layouts: dict[tuple[str, ...], dict[str, str]] = {}
        for file in locate(location, pattern):
            partition, is_csv = file.partition, file.type == "csv"
            for where, raw in raw_rows(file, lambda column: fold(column) in wanted):
                if partition:
                    raw = partition | raw
                if (columns := layouts.get(layout := tuple(raw))) is None:
                    if len(layouts) == _MAX_LAYOUTS:
                        layouts.clear()
                    columns = layouts[layout] = self._match(fields, layout, where)
                yield Row(where, raw, columns, self.segment_names, is_csv)
        if not layouts:
            raise InputError(f"{location} is empty: it has no rows. Check that the export finished.")

    def rows_of(self, folder: str, name: str, fields: Iterable[str]) -> Iterator[Row]:
        """One of several files that a format keeps side by side, whatever its type."""
        if any(not fnmatch(PurePosixPath(file.path).name, f"{name}.*") for file in locate(folder, f"{name}.*")):
            raise InputError(f"{folder}: this format has several files. Give the folder that holds them as `path`.")
        return self.rows(folder, fields, f"{name}.*")

    def check_renames(self, location: str) -> None:
        seen = set(map(fold, self.columns_seen))
        for field, column in self.renamed.items():
            if column is not None and fold(column) not in seen:
                raise InputError(
                    f"{location}: no column '{column}', which `columns` names for '{field}'. "
                    + suggest(column, self.columns_seen)
                )

    def _match(self, fields: Iterable[str], columns: Sequence[str], where: str) -> dict[str, str]:
        self.columns_seen.update(columns)
        matched = {}
        for field in fields:
            if (name := self.renamed.get(field, field)) is None:
                continue
            # A users or history file may have the standard name for a column that the main file renames.
            if column := _find(name, columns, where) or _find(field, columns, where):
                matched[field] = column
        if "user_id" not in self.renamed and (alike := [name for name in columns if fold(name) in _USER_COLUMNS]):
            matched[_LIKE_USER_ID] = alike[0]
        return matched


def _find(name: str, columns: Sequence[str], where: str) -> str | None:
    if name in columns:
        return name
    alike = [column for column in columns if fold(column) == fold(name)]
    if len(alike) > 1:
        raise InputError(f"{where}: both '{alike[0]}' and '{alike[1]}' could be '{name}'. Rename one.")
    return alike[0] if alike else None
