"""Split a batch that does not fit in memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

Row = TypeVar("Row")
Result = TypeVar("Result")


def within_memory(compute: Callable[[list[Row]], Sequence[Result]], rows: list[Row]) -> list[Result | None]:
    """None for a row that does not fit even alone."""
    try:
        return list(compute(rows))
    except RuntimeError as error:
        # The CPU's allocator has no error type of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        if len(rows) == 1:
            return [None]
    half = len(rows) // 2
    return within_memory(compute, rows[:half]) + within_memory(compute, rows[half:])
