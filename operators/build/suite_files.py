"""The rows of a built suite, in the format `long_horizon`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import orjson
import polars as pl

from forwhom.operators import status
from forwhom.operators.asking import Case
from forwhom.operators.build.builder import MODEL_LABELLED, Row, segments_of
from forwhom.operators.build.suite_slots import CHANGED, EVENT, FILLER, GENERALIZED, PREFERENCE
from forwhom.operators.digest import position
from forwhom.operators.rounds import Batch
from forwhom.operators.schema import SEGMENT
from forwhom.operators.sources.conversations import EXPRESSIONS

SESSIONS, QUESTIONS, FILLERS, USERS, CHECKS = (
    f"{name}.jsonl" for name in ("sessions", "questions", "filler", "users", "checks")
)
OUTDATED, REPLY = "outdated", "_reply"
NOT_NEEDED, BASE_DROPPED = "not_needed", "its_source_was_not_kept"


class Wanted(NamedTuple):
    """For each user."""

    preferences: int
    changed: int  # among them
    generalized: int  # beside them


def part_of(case: Case) -> str:
    return case[SEGMENT + "part"]


def slot_of(case: Case) -> int:
    return int(case[SEGMENT + "slot"])


def texts_of(case: Case) -> dict[str, Any]:
    return orjson.loads(case.get("texts") or "{}")


def under_test(texts: Mapping[str, Any]) -> str:
    return texts.get("inferred") or texts.get("preference", "")


def rows(batch: Batch, users: pl.LazyFrame, wanted: Wanted) -> dict[str, list[Row]]:
    cases = batch.cases.sort("user_hash", "user_id", pl.col(SEGMENT + "slot").cast(int), "item_id").collect()
    personas = dict(users.select("user_id", "persona").collect().iter_rows())
    files: dict[str, list[Row]] = {name: [] for name in (SESSIONS, QUESTIONS, FILLERS, USERS, CHECKS)}
    for user_id, group in groupby(cases.iter_rows(named=True), lambda case: case["user_id"]):
        own = list(group)
        _choose(own, wanted)
        kept: dict[str, list[Case]] = defaultdict(list)
        for case in own:
            kept[part_of(case)] += [case] * (case["status"] == status.OK)
            files[CHECKS].append(
                {"id": case["item_id"], "part": part_of(case), "fate": case["status"]} | texts_of(case)
            )
        files[FILLERS] += [{"messages": _exchange(case, FILLER)} for case in kept[FILLER]]
        if stated := kept[PREFERENCE] + kept[CHANGED]:
            files[USERS].append({"user_id": user_id, "persona": personas[user_id]})
            files[SESSIONS] += _sessions(stated, kept[EVENT])
            files[QUESTIONS] += map(_question, stated + kept[GENERALIZED])
    return files


def _choose(own: Sequence[Case], wanted: Wanted) -> None:
    """Of one user's slots that passed, keep the first."""
    passed = [case for case in own if case["status"] == status.OK]
    changed, unchanged = ([case for case in passed if part_of(case) == part] for part in (CHANGED, PREFERENCE))
    stated = changed[: wanted.changed] + unchanged + changed[wanted.changed :]
    sources = {(slot_of(case), texts_of(case)["preference"]) for case in stated[: wanted.preferences]}
    inferred = []
    for case in passed:
        if part_of(case) == GENERALIZED:
            if (slot_of(case), texts_of(case)["preference"]) in sources:
                inferred.append(case)
            else:
                case["status"] = BASE_DROPPED
    for case in (*stated[wanted.preferences :], *inferred[wanted.generalized :]):
        case["status"] = NOT_NEEDED


def _exchange(case: Case, name: str) -> list[Row]:
    texts = texts_of(case)
    return [{"role": "user", "content": texts[name]}, {"role": "assistant", "content": texts[name + REPLY]}]


def _sessions(stated: Sequence[Case], events: Sequence[Case]) -> Iterator[Row]:
    """In an order drawn for the user. An outdated preference comes at some time before its replacement."""
    times = [(position(case["item_id"], "time"), "", case) for case in (*stated, *events)]
    times += [
        (time * position(case["item_id"], OUTDATED) >> 64, OUTDATED, case)
        for time, _, case in times
        if part_of(case) == CHANGED
    ]
    for turn, (_, name, case) in enumerate(sorted(times, key=lambda timed: timed[0])):
        session = {"user_id": case["user_id"], "turn": turn}
        if name or part_of(case) == EVENT:
            yield session | {"messages": _exchange(case, name or EVENT)}
            continue
        for expression in EXPRESSIONS:
            tags = {"preference_id": slot_of(case), "expression": expression}
            yield session | tags | {"messages": _exchange(case, expression)}


def _question(case: Case) -> Row:
    texts, part = texts_of(case), part_of(case)
    right, *wrong = texts["options"]
    return {name: value for name, value in segments_of(case).items() if name not in ("part", "slot")} | {
        "user_id": case["user_id"],
        "id": f"{part}-{slot_of(case)}",
        "question": texts["question"],
        "right": right,
        "wrong": wrong,
        "preference": under_test(texts),
        "preference_id": slot_of(case),
        "generalized": part == GENERALIZED,
        "changed": part == CHANGED,
        "labels": MODEL_LABELLED,
    }
