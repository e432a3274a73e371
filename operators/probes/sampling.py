"""A pool of answers for each item: sampled from the policy, or read from the user's file."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import polars as pl

from forwhom.operators.asking import Case, Question, case_round
from forwhom.operators.engines.choice import language_engine
from forwhom.operators.engines.request import Reply, Task
from forwhom.operators.errors import InputError
from forwhom.operators.probes.settings import BestOfN, Policy
from forwhom.operators.rounds import Steps
from forwhom.operators.schema import MESSAGES
from forwhom.operators.sources import values
from forwhom.operators.sources.rows import Reader, Row

TEXTS = pl.List(pl.String)
SEEDS_APART = 100_003  # more than any pool's size, so that no two seeds share a sample

_FIELDS = ("id", "user_id", "prompt", "samples", "response")
_GIVEN = pl.Schema({"id": pl.String(), "user_id": pl.String(), "prompt": MESSAGES, "texts": TEXTS})
_ROWS_IN_A_FILE = 2048


def sampling_steps(policy: Policy, settings: BestOfN, n: int) -> Steps:
    """They leave each case with `texts`. A sample has its own seed, so a larger pool starts with the smaller one."""
    task = partial(Task, max_new_tokens=policy.max_new_tokens, temperature=settings.temperature, top_p=settings.top_p)
    tasks = [task(seed=SEEDS_APART * settings.seed + sample) for sample in range(n)]

    def ask(case: Case) -> list[Question]:
        return [Question(case["user_hash"], case["prompt"], one, profile_id=case["profile_id"]) for one in tasks]

    def use(case: Case, replies: Sequence[Reply]) -> dict[str, Any]:
        return {"texts": [text for reply in replies for text in reply.texts or ()]}

    return Steps([case_round(language_engine(policy), ask, use, {"texts": TEXTS})])


def stage_samples(settings: BestOfN, folder: Path) -> int:
    """Copy the user's file to Parquet, a few rows at a time. Returns the number of answers in it."""
    rows, answers = _given(settings), 0
    for part in count():
        if not (some := list(islice(rows, _ROWS_IN_A_FILE))):
            break
        answers += sum(len(row["texts"]) for row in some)
        pl.DataFrame(some, _GIVEN).write_parquet(folder / f"{part:08}.parquet", mkdir=True)
    return answers


def _given(settings: BestOfN) -> Iterator[dict[str, Any]]:
    reader = Reader(settings.columns, ())
    for row in reader.rows(str(settings.samples), _FIELDS):
        is_single = "response" in row.columns and "samples" not in row.columns
        yield {**_which_item(row), "texts": row.texts("response" if is_single else "samples")}
    reader.check_renames(str(settings.samples))


def _which_item(row: Row) -> dict[str, Any]:
    if "id" in row.columns:
        return {"id": row.get("id", values.identifier)}
    if "prompt" not in row.columns:
        raise InputError(f"{row.where}: nothing says which item this answers. Give `id`, or `user_id` and `prompt`.")
    turns = [{"role": role, "content": content} for role, content in row.get("prompt", values.prompt)]
    return {"user_id": row.user_id(), "prompt": turns}


def given_pools(items: pl.LazyFrame, given: pl.LazyFrame) -> pl.DataFrame:
    """Each item's `texts`, in the file's order. A prompt without a user stands for all who have it."""
    wording = pl.struct("prompt").struct.json_encode()
    ids = items.select("item_id", "user_id", wording)
    rows = given.with_row_index("row").with_columns(wording)
    by_prompt = rows.filter(pl.col("id").is_null())
    matches = [
        rows.with_columns(item_id="id").join(ids, on="item_id"),
        by_prompt.join(ids, on=["user_id", "prompt"]),
        by_prompt.filter(pl.col("user_id").is_null()).join(ids, on="prompt"),
    ]
    found = pl.concat(match.select("item_id", "row", "texts") for match in matches)
    pools = found.sort("row").group_by("item_id").agg("row", pl.col("texts").explode())
    return pools.collect()
