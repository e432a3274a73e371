"""Draw a cohort. A record's priority comes from the seed and its id alone, so no order of files or rows matters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl
import xxhash

from forwhom.operators.digest import position
from forwhom.operators.errors import InputError, suggest
from forwhom.operators.personas.persona import Part
from forwhom.operators.sources import values

MAX_STRATA = 1000  # each keeps up to a cohort's worth of ids until all are counted
SEPARATOR = "\0"  # between the labels that name a stratum
_EXAMPLES = 30

# Numbers only: a text that is kept would keep its whole batch's buffer. The priority stands for the id.
_PLACES = pl.Schema({"stratum": pl.UInt64(), "priority": pl.UInt64(), "part": pl.Int32(), "row": pl.Int64()})
_RANK = pl.col("priority").rank("dense").over("stratum")  # records with one id share a rank


@dataclass(frozen=True)
class Draw:
    size: int
    seed: int = 0
    where: Mapping[str, Sequence[str]] = field(default_factory=dict)  # any of a field's labels, for every field
    stratify: Sequence[str] = ()
    balanced: bool = False  # as many from each stratum, and not in proportion to it

    def __post_init__(self) -> None:
        if self.size < 1:
            raise InputError(f"size is {self.size}. Give 1 or more.")
        if not 0 <= self.seed < 2**64:
            raise InputError(f"seed is {self.seed}. Give a whole number of 0 or more.")
        if self.balanced and not self.stratify:
            raise InputError("A balanced cohort needs a field to stratify by.")

    @classmethod
    def of(cls, size: int, seed: int, where: Mapping[str, Any] | None, stratify: Any, balanced: bool) -> "Draw":
        """From settings as people write them: one label or field needs no list, and 7 is the label "7"."""
        try:
            filters = {name: list(map(values.label, as_list(wanted))) for name, wanted in (where or {}).items()}
        except values.BadValue:
            raise InputError(f"The filters are {where}. Give each field a label, or a list of them.") from None
        return cls(size, seed, filters, as_list(stratify), balanced)

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys([*self.where, *self.stratify]))


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | set) else [given]


class Shortlist:
    """The records that could still be drawn, of those seen so far. Shortlists merge in any order."""

    def __init__(self, draw: Draw) -> None:
        self.draw = draw
        self.records = 0
        self.strata: Counter[str] = Counter()  # of the records that pass the filters and have every stratum field
        self._labels: dict[str, set[str]] = {name: set() for name in draw.fields}  # the wanted ones, and a few more
        self._places = _PLACES.to_frame()

    @classmethod
    def of(cls, draw: Draw, number: int, part: Part) -> "Shortlist":
        shortlist = cls(draw)
        for ids, columns in part.columns(draw.fields):
            shortlist._add(number, ids, dict(zip(draw.fields, columns, strict=True)))
        return shortlist

    def _add(self, part: int, ids: list[str], columns: Mapping[str, pl.Series]) -> None:
        draw = self.draw
        passes = pl.repeat(True, len(ids), eager=True)
        for name, column in columns.items():
            self._note(name, set(column.drop_nulls().unique()))
            passes &= column.is_in(list(draw.where[name])) if name in draw.where else column.is_not_null()
        labels = [pl.lit(columns[name]) for name in draw.stratify]
        rows = (
            pl.DataFrame({"user_id": ids})
            .with_row_index("row")
            .with_columns(stratum=pl.concat_str(labels, separator=SEPARATOR) if labels else pl.lit(""))
            .filter(passes)
        )
        priorities = [xxhash.xxh3_64_intdigest(user_id.encode(), draw.seed) for user_id in rows["user_id"].to_list()]
        strata = dict(rows["stratum"].value_counts().iter_rows())
        rows = rows.with_columns(
            pl.col("row").cast(pl.Int64) + self.records,
            pl.col("stratum").replace_strict(list(strata), pl.Series(map(position, strata), dtype=pl.UInt64)),
            priority=pl.Series(priorities, dtype=pl.UInt64),
            part=part,
        )
        self.records += len(ids)
        self._keep(rows.select(*_PLACES).cast(_PLACES), strata)

    def merge(self, other: "Shortlist") -> None:
        self.records += other.records
        for name, labels in other._labels.items():
            self._note(name, labels)
        self._keep(other._places, other.strata)

    def _note(self, name: str, labels: set[str]) -> None:
        labels = labels | self._labels[name]
        self._labels[name] = {*sorted(labels)[:_EXAMPLES], *labels.intersection(self.draw.where.get(name, ()))}

    def _keep(self, places: pl.DataFrame, strata: Mapping[str, int]) -> None:
        self.strata.update(strata)
        if len(self.strata) > MAX_STRATA:
            raise InputError(f"There are over {MAX_STRATA:,} strata, which is the limit. Stratify by coarser fields.")
        # A list of full length admits only what beats its last, which soon is almost nothing.
        bars = self._places.group_by("stratum").agg(bar=pl.max("priority"), held=pl.n_unique("priority"))
        places = places.join(bars.filter(held=self.draw.size), on="stratum", how="left")
        places = places.filter((pl.col("priority") <= pl.col("bar")).fill_null(True)).select(*_PLACES)
        self._places = pl.concat([self._places, places]).filter(self.draw.size >= _RANK)

    def drawn(self) -> pl.DataFrame:
        """The priority, part, row and stratum of each drawn record, and of its stratum's others with its id.

        Strata take turns as parties do under a divisor method. So the size is exact, a short stratum's places go to
        the others, and a cohort holds every smaller one. The seeded offset lets a tiny stratum have its chance.
        """
        self._check()
        draw = self.draw
        strata = pl.DataFrame(
            [
                (name, position(name), 1 if draw.balanced else count, position(str(draw.seed), name) / 2**64)
                for name, count in self.strata.items()
            ],
            {"name": pl.String, "stratum": pl.UInt64, "weight": pl.Int64, "offset": pl.Float64},
            orient="row",
        )
        # A stratum's shortlist is a random sample of its ids, with all their records, so it tells how many repeat.
        distinct = 1 if draw.balanced else (pl.n_unique("priority") / pl.len()).over("stratum")
        turn = (_RANK - pl.col("offset")) / (pl.col("weight") * distinct)
        queue = self._places.join(strata, on="stratum").with_columns(turn=turn)
        first = queue.sort("turn", "priority")["priority"].unique(maintain_order=True).head(draw.size)
        if len(first) < draw.size:
            raise InputError(
                f"Only {len(first):,} distinct personas of {self.records:,} records can be drawn, and size is "
                f"{draw.size:,}. Lower it, or loosen the filters. A record that lacks a filter's or a stratum's "
                "field is left out."
            )
        return queue.filter(pl.col("priority").is_in(first.implode())).select("priority", "part", "row", stratum="name")

    def _check(self) -> None:
        if not self.records:
            raise InputError("The population is empty: its files have no rows. Check that the export finished.")
        for name, labels in self._labels.items():
            if not labels:
                raise InputError(f"No record has a value for the field '{name}'. Check its spelling.")
            for label in self.draw.where.get(name, ()):
                if label not in labels:
                    raise InputError(f"No record has '{label}' as its {name}. {suggest(label, labels)}")
