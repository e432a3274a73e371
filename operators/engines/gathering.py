"""Requests have several rows, and rows repeat. Compute each once, and give a request back as soon as it is whole."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

Row = TypeVar("Row")
Result = TypeVar("Result")


def gather(
    sizes: Sequence[int],
    rows: Sequence[Row],
    identity: Callable[[Row], Hashable],
    compute: Callable[[list[Row]], Iterator[tuple[int, Result]]],
) -> Iterator[tuple[int, list[Result]]]:
    """`sizes` cuts `rows` into requests. Equal rows get the very same result, so equal candidates tie exactly."""
    distinct: list[Row] = []
    places: dict[Hashable, int] = {}
    askers: list[set[int]] = []
    asked: list[list[int]] = [[] for _ in sizes]
    remaining = iter(rows)
    for index, size in enumerate(sizes):
        if not size:
            yield index, []
        for row in islice(remaining, size):
            place = places.setdefault(identity(row), len(distinct))
            if place == len(distinct):
                distinct.append(row)
                askers.append(set())
            askers[place].add(index)
            asked[index].append(place)
    results: dict[int, Result] = {}
    for place, results[place] in compute(distinct) if distinct else ():
        for index in sorted(askers[place]):
            if all(own in results for own in asked[index]):
                yield index, [results[own] for own in asked[index]]
