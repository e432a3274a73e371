"""What every kind of `forwhom build` has."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import polars as pl
import yaml

from forwhom.operators import status
from forwhom.operators.contexts import Context
from forwhom.operators.rounds import Batch, Steps
from forwhom.operators.schema import SEGMENT
from forwhom.operators.sources import Dataset, Source

Row = dict[str, Any]
MODEL_LABELLED = "model-labelled"


@dataclass(frozen=True)
class Built:
    """A build's rows, once all shards have written theirs."""

    folder: str
    source: Source
    rows: Callable[[str], Iterator[Row]]  # streams one of its JSON Lines files


@dataclass(frozen=True)
class Conclusion:
    facts: dict[str, Any]  # for build.json and the API
    files: dict[str, str]  # by name; `card.md` is printed too


def settings_of(given: Any) -> dict[str, Any]:
    """A dataclass's fields, to make another kind from. `asdict` would flatten those that are dataclasses too."""
    return {setting.name: getattr(given, setting.name) for setting in fields(given)}


def first_problem(problems: Mapping[str, bool]) -> str:
    """As a case's status."""
    return next((reason for reason, holds in problems.items() if holds), status.OK)


def segments_of(case: Row) -> Row:
    return {name.removeprefix(SEGMENT): value for name, value in case.items() if name.startswith(SEGMENT)}


def starter_config(data: Mapping[str, Any]) -> str:
    """A build's run.yaml, to which users add their models."""
    config = {"data": data, "models": {"longest": {"kind": "length"}}, "contexts": ["none", "history", "other_user"]}
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True).replace("${", "\\${")


@dataclass(kw_only=True)
class Builder:
    """A dataclass of the build's settings. Its cases start from `context`, and have `answer_key` and the segments."""

    FORMATS: ClassVar[Mapping[str, type[Source]]]  # those that `data` may have; the first is the default

    def origin(self, data: Source) -> Source:
        """For a builder whose settings shape the items that it starts from."""
        return data

    def context(self) -> Context:
        return Context()

    def steps(self) -> Steps:
        """A case that is dropped gets the reason as its status."""
        raise NotImplementedError

    def rows(self, batch: Batch, table: Callable[[str], pl.LazyFrame], dataset: Dataset) -> Mapping[str, Iterable[Row]]:
        """One shard's part of each JSON Lines file, by its name. `table` gives its users, history and items."""
        raise NotImplementedError

    def conclude(self, built: Built) -> Conclusion:
        raise NotImplementedError
