"""A dataset's shards in a run's work folder, and the batches that are made of them."""

from dataclasses import dataclass, replace

import polars as pl

from forwhom.operators import status
from forwhom.operators.contexts import Context
from forwhom.operators.contexts.profiles import open_batch
from forwhom.operators.rounds import CASE_COLUMNS, Batch
from forwhom.operators.schema import DETAIL, OPEN
from forwhom.operators.sources import Dataset
from forwhom.operators.storage import Folder


@dataclass(frozen=True)
class Shard:
    """Some whole users of one dataset: the unit of all work that needs no model."""

    dataset_name: str
    dataset: Dataset
    folder: Folder
    index: int

    def table(self, name: str) -> pl.LazyFrame:
        return self.folder.scan(f"{name}/{self.index}.parquet")

    def save(self, name: str, table: pl.DataFrame) -> None:
        self.folder.write_table(f"{name}/{self.index}.parquet", table)

    def whole_profiles(self, context: Context, is_control: bool) -> Batch:
        """The batch that a context starts from. Here the answer key is left behind."""
        donors = self.table(f"donors-{context.NEEDS}").collect() if is_control else None
        users = self._with_donors("users", donors)
        histories = self._with_donors("history", donors)
        histories = histories if "history" in context.shows else histories.clear()
        cases = self._cases("history_id", *["answer_key"] * context.UPPER_BOUND)
        return open_batch(context, cases, users.collect(), histories.collect(), donors)

    def _cases(self, *more: str) -> pl.LazyFrame:
        return self.table("items").select(*CASE_COLUMNS, *more, question=pl.lit(self.dataset.question))

    def with_keys(self, batch: Batch, *columns: str | pl.Expr) -> Batch:
        """For grading alone: with columns of the items that no model under test may see."""
        keys = self.table("items").select("item_id", *columns)
        return replace(batch, cases=batch.cases.join(keys, on="item_id", how="left", maintain_order="left"))

    def _with_donors(self, name: str, donors: pl.DataFrame | None) -> pl.LazyFrame:
        tables = [self.table(name)]
        if donors is not None:
            for (index,), lent in donors.group_by(shard_of(pl.col("donor_hash"), self.dataset)):
                if index != self.index:
                    elsewhere = replace(self, index=index).table(name)
                    tables.append(elsewhere.filter(pl.col("user_id").is_in(lent["donor_id"].to_list())))
        return pl.concat(tables)

    def save_batch(self, view: str, batch: Batch) -> None:
        reworded = ("prompt", "content_id") if "reworded" in batch.cases.collect_schema() else ()
        cases = batch.cases.select("item_id", "profile_id", "status", *reworded)
        self.save(f"cases-{_file_name(view)}", cases.collect())
        self.save(f"details-{_file_name(view)}", pl.concat([DETAIL.to_frame().lazy(), *batch.details]).collect())
        self.save(f"profiles-{_file_name(view)}", batch.profiles.collect())

    def batch(self, view: str, answers: bool = False) -> Batch:
        """The batch that a scorer starts from. Open questions are only for one that `answers`."""
        told = self.table(f"cases-{_file_name(view)}")
        cases = self._cases().drop(set(told.collect_schema()) - {"item_id"}, strict=False).join(told, on="item_id")
        if self.dataset.question == OPEN and not answers:
            cases = cases.with_columns(status=pl.lit(status.NOT_ASKED))
        return Batch(cases, self.table(f"profiles-{_file_name(view)}"))

    def context_details(self, view: str) -> pl.LazyFrame:
        return self.table(f"details-{_file_name(view)}")


def shard_of(user_hash: pl.Expr, dataset: Dataset) -> pl.Expr:
    return (user_hash // (1 << 32) // (1 << (32 - dataset.shard_bits))).alias("shard")


def _file_name(view: str) -> str:
    return view.encode().hex()
