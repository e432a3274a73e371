"""Stream the rows of a JSON Lines, JSON, CSV or Parquet file as they stand, each with its place in the file."""

import csv
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import IO, Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from forwhom.operators.errors import InputError
from forwhom.operators.sources.limits import MAX_JSON_ARRAY_SIZE, MAX_ROW_SIZE
from forwhom.operators.sources.locate import DataFile

RawRows = Iterator[tuple[str, dict[str, Any]]]
IsWanted = Callable[[str], bool]

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_BETWEEN_ROWS = re.compile(r"\s*([\[,\]])\s*")


def raw_rows(file: DataFile, is_wanted: IsWanted) -> RawRows:
    """`is_wanted` knows the columns that will be read: it finds a CSV file's header and spares Parquet's others."""
    with _explained(file), file.open() as stream:
        if file.type == "parquet":
            yield from _parquet_rows(stream, file.name, is_wanted)
        elif file.type == "csv":
            yield from _csv_rows(io.TextIOWrapper(stream, "utf-8-sig"), file.name, is_wanted)
        else:
            yield from _json_rows(io.TextIOWrapper(stream, "utf-8-sig"), file.name)


def json_document(file: DataFile, shape: str = "{...}") -> dict[str, Any]:
    """A file that is one JSON object, on any number of lines."""
    with _explained(file):
        value = _parse_json(file.read().decode("utf-8-sig"), file.name, 1, f"Write one object, like {shape}.")
    if not isinstance(value, dict):
        raise InputError(f"{file.name} is not one JSON object, like {shape}.")
    return value


@contextmanager
def _explained(file: DataFile) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        nearby = error.object[max(error.start - 30, 0) : error.end + 10]
        raise InputError(f"{file.name} is not UTF-8 text, near {nearby!r}. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise unreadable(file, error) from error


def unreadable(file: DataFile, error: Exception) -> InputError:
    return InputError(f"{file.name} cannot be read: {error}. Check that it is whole and rightly named.")


def too_large(where: str) -> InputError:
    return InputError(f"{where}: the row has over {MAX_ROW_SIZE:,} characters, which is the limit. Shorten it.")


def _lines(text: IO[str], name: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_SIZE + 1), ""), first):
        if len(line) > MAX_ROW_SIZE:
            raise too_large(f"{name}, line {number}")
        yield line


def _json_rows(text: IO[str], name: str) -> RawRows:
    line_number = 1
    while (start := text.read(1)).isspace():
        line_number += start == "\n"
    if start == "[":
        yield from _json_array_rows("\n" * (line_number - 1) + start + text.read(MAX_JSON_ARRAY_SIZE), text, name)
        return
    lines = _lines(text, name, line_number)
    for number, line in enumerate(chain([start + next(lines, "")], lines), line_number):
        if line and not line.isspace():
            yield _json_object(f"{name}, line {number}", _parse_json(line.rstrip(), name, number))


def _json_array_rows(start: str, text: IO[str], name: str) -> RawRows:
    rows = _streamed(start, text, name) if len(start) > MAX_JSON_ARRAY_SIZE else _parse_json(start, name, 1)
    for number, value in enumerate(rows, 1):
        yield _json_object(f"{name}, row {number}", value)


def _streamed(held: str, text: IO[str], name: str) -> Iterator[Any]:
    """The values of an array that is too large to parse whole. A row's worth of text is always held ahead."""
    decode, at, more = json.JSONDecoder().raw_decode, 0, True
    for number in count(1):
        if more and len(held) - at < MAX_ROW_SIZE:
            read = text.read(2 * MAX_ROW_SIZE)
            held, at, more = held[at:] + read, 0, bool(read)
        try:
            if not (mark := _BETWEEN_ROWS.match(held, at)) or (mark[1] == "[") != (number == 1):
                raise ValueError("a comma or the closing bracket is missing")
            if mark[1] == "]":
                if (held[mark.end() :] + text.read(MAX_ROW_SIZE)).strip():
                    raise ValueError("text follows the closing bracket")
                return
            value, at = decode(held, mark.end())
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, row {number}: broken JSON ({getattr(error, 'msg', error)}), "
                f"or a row of over {MAX_ROW_SIZE:,} characters."
            ) from error
        yield value


def _parse_json(
    content: str, name: str, first_line: int, fix: str = "Write one object a line, or one array of objects."
) -> Any:
    try:
        return orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {first_line + error.lineno - 1}, column {error.colno}: broken JSON ({error.msg}) near "
            f"{content[max(error.pos - 20, 0) : error.pos + 20]!r}. {fix}"
        ) from error


def _json_object(where: str, value: Any) -> tuple[str, dict[str, Any]]:
    if not isinstance(value, dict):
        raise InputError(f'{where}: a row must be a JSON object, such as {{"prompt": ...}}, not {value!r:.40}.')
    return where, value


def _csv_rows(text: IO[str], name: str, is_wanted: IsWanted) -> RawRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
    lines = _lines(text, name)
    head = list(islice(lines, _LINES_ABOVE_HEADER + 1))
    if not head:
        return
    above, delimiter = _find_header(head, is_wanted)
    padded = head[above].count(f"{delimiter} ") == head[above].count(delimiter)  # or else a leading space is data
    reader = csv.reader(chain(head[above:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    where = f"{name}, line {above + 1}"
    try:
        header = next(reader)
        if repeated := [column for column in header if header.count(column) > 1 and is_wanted(column)]:
            raise InputError(f"{where}: two columns are named '{repeated[0]}'. Rename one.")
        named = len(header) - next((blanks for blanks, column in enumerate(reversed(header)) if column.strip()), 0)
        while True:
            where = f"{name}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if cells == header or not any(map(str.strip, cells)):
                continue
            if len(cells) < named or any(cells[named:]):
                raise InputError(
                    f"{where}: {len(cells)} cells under a header of {named}. Give every row all of its cells, "
                    f"and put text that holds {delimiter!r} or a line break in double quotes."
                )
            yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(f"{where}: broken CSV ({error}). Close each quote, and double those in a cell.") from error


def _find_header(lines: list[str], is_wanted: IsWanted) -> tuple[int, str]:
    """The line and delimiter that give the most known columns. Failing any, the first line that has cells."""

    def fit(guess: tuple[int, str]) -> tuple[int, bool]:
        cells = next(csv.reader([lines[guess[0]]], delimiter=guess[1]))
        return sum(map(is_wanted, set(cells))), len(cells) > 1

    return max(((number, delimiter) for number in range(len(lines)) for delimiter in _DELIMITERS), key=fit)


def _parquet_rows(stream: IO[bytes], name: str, is_wanted: IsWanted) -> RawRows:
    file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    columns = file.schema_arrow.names
    unread = dict.fromkeys(column for column in columns if not is_wanted(column))  # messages still name them
    batches = file.iter_batches(256, columns=[column for column in columns if column not in unread], use_threads=False)
    rows = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
    for number, values in enumerate(rows, 1):
        yield f"{name}, row {number}", values | unread
