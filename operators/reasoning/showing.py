"""A finished study as the profiles that models are shown, and as details for the report."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import polars as pl

from forwhom.operators import prompts, status
from forwhom.operators.contexts.profiles import ProfileTable
from forwhom.operators.reasoning import details as kinds
from forwhom.operators.reasoning.memory import Interaction, Memory, Query, Study, Subject, cut
from forwhom.operators.reasoning.statistics import Factor, what_mattered
from forwhom.operators.rounds import NO_PROFILE, Batch

ANSWERS_SHOWN = 5
QUOTED = 40  # characters of a candidate, beyond those that it shares with another


def show(study: Study, extraction: str) -> Batch:
    """The factors stand where a persona does, so a user's items share them and they are never cut to fit."""
    table, template = ProfileTable(), prompts.bundled("reasoning_context")
    profile_ids, statuses, details = {}, {}, []
    factors = {id(memory): describe_factors(memory) for memory in study.live_memories}
    fullest: dict[str, Memory] = {}
    for query in study.queries:
        statuses[query.item_id] = query.status
        fullest[query.user_id] = max(fullest.get(query.user_id, query.memory), query.memory, key=_size)
        if query.status != status.OK:
            continue
        examples = [describe_interaction(one, query.memory) for one, _ in query.nearest]
        parts = [{"text": text} for text in (*examples, _describe_query(query))]
        profile_ids[query.item_id] = table.add(template, factors[id(query.memory)], parts)
        details += [{"user_id": query.user_id, "item_id": query.item_id} | row for row in _of_item(query, examples)]
    for user_id, memory in fullest.items():
        details += [{"user_id": user_id} | row for row in _of_user(memory, extraction) if memory.entries]
    item = pl.col("item_id")
    cases = study.cases.with_columns(
        profile_id=item.replace_strict(profile_ids, default=NO_PROFILE, return_dtype=pl.String),
        status=item.replace_strict(statuses, default=pl.col("status"), return_dtype=pl.String),
    )
    return Batch(cases, table.frame(), study.details).with_details(details)


def describe_factors(memory: Memory) -> str:
    return "\n".join(f"- {name}: {_statistics(factor)}" for name, factor in memory.factors.items())


def describe_interaction(interaction: Interaction, memory: Memory) -> str:
    features = [_features(subject, memory.factor_of) for subject in interaction.subjects]
    return prompts.prompt("reasoning_interaction", entry=interaction.entry, features=features, path=interaction.path)


def _statistics(factor: Factor) -> str:
    """Counts stand beside the shares, since one out of one looks certain."""
    parts = [f"seen {factor.coverage} time{'s' * (factor.coverage > 1)}"]
    if shares := list(factor.propensity.items())[:ANSWERS_SHOWN]:
        parts.append("my answer then: " + ", ".join(f"{cut(answer, 60)} ({share:.0%})" for answer, share in shares))
    if factor.judged:
        parts.append(f"it shaped my answer in {factor.influenced} of {factor.judged}")
    if factor.polarity:
        parts.append(", ".join(f"{way} {share:.0%}" for way, share in factor.polarity.items()))
    return "; ".join(parts)


def _features(subject: Subject, factor_of: Mapping[str, str]) -> str:
    return "; ".join(f"{one} [{factor_of[one]}]" if one in factor_of else one for one in subject.features)


def _describe_query(query: Query) -> str:
    """Candidates are named by how they start, since a judge shows them in both orders."""
    texts = sorted({subject.response for subject in query.subjects if subject.response is not None})
    shared = max((len(commonprefix(pair)) for pair in pairwise(texts)), default=0)  # noqa: RUF071
    subjects = [
        (None if one.response is None else cut(one.response, shared + QUOTED), _features(one, query.factor_of))
        for one in query.subjects
    ]
    return prompts.prompt("reasoning_query", subjects=subjects)


def _size(memory: Memory) -> tuple[int, list[str]]:
    return len(memory.entries), [one.id for one in memory.entries]


def _of_item(query: Query, examples: list[str]) -> Iterator[dict[str, Any]]:
    for place, subject in enumerate(query.subjects):
        candidate = None if subject.response is None else place
        for feature in subject.features:
            yield {"kind": kinds.FEATURE, "name": query.factor_of.get(feature), "candidate": candidate, "text": feature}
    for (one, similarity), text in zip(reversed(query.nearest), reversed(examples), strict=True):
        yield {"kind": kinds.EXAMPLE, "name": one.id, "value": similarity, "text": text}


def _of_user(memory: Memory, extraction: str) -> Iterator[dict[str, Any]]:
    interactions, is_usable = memory.interactions, memory.status == status.OK
    yield {"kind": kinds.MEMORY, "name": kinds.READ, "value": len(interactions)}
    yield {"kind": kinds.MEMORY, "name": kinds.UNREAD, "value": len(memory.entries) - len(interactions)}
    yield {"kind": kinds.MEMORY, "name": kinds.USABLE, "value": float(is_usable), "text": extraction}
    if not is_usable:
        return
    for name, factor in memory.factors.items():
        yield {"kind": kinds.FACTOR, "name": name, "value": factor.coverage, "text": _statistics(factor)}
        for kind, shares in ((kinds.PROPENSITY, factor.propensity), (kinds.POLARITY, factor.polarity)):
            yield from ({"kind": kind, "name": name, "value": share, "text": text} for text, share in shares.items())
        if factor.judged:
            yield {"kind": kinds.INFLUENCE, "name": name, "value": factor.influence}
    mattered = iter(what_mattered(memory.observations, memory.factor_of))
    for one in interactions:
        for side, (subject, telling) in enumerate(zip(one.subjects, mattered, strict=False)):
            for feature in subject.features:
                name, value = f"{one.id}-{side}", float(feature in telling)
                yield {"kind": kinds.PAST_FEATURE, "name": name, "value": value, "text": feature}
        if one.path:
            yield {"kind": kinds.PATH, "name": one.id, "text": one.path}
