"""PrefEval (Zhao et al., arXiv 2502.09597): one preference, then unrelated chat, then a question that it bears on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from statistics import fmean
from typing import Any

from forwhom.operators.errors import InputError
from forwhom.operators.sources import values
from forwhom.operators.sources.conversations import (
    CONTEXT_LENGTH,
    DISTANCE,
    EXPRESSION,
    Asked,
    ConversationSource,
    Transcript,
    check_choices,
    check_list,
    size_label,
    tokens_of,
    turns,
)
from forwhom.operators.sources.locate import DataFile, locate
from forwhom.operators.sources.records import Entry, Record
from forwhom.operators.sources.rows import Reader, Row

FORMS = {"explicit": "explicit_preference", "choice": "choice-based", "persona": "persona-driven"}  # to their folders
_OPTIONS, _FILLER = "mcq_options", "filtered_inter_turns"
_CHOICE_TURNS = ("query", "assistant_options", "user_selection", "assistant_acknowledgment")
# The authors have each tested model write this reply. A fixed one gives all models the same history.
_ACKNOWLEDGEMENT = "Understood. I will keep that in mind."


@dataclass(kw_only=True)
class PrefEval(ConversationSource):
    """It has no users, so each preference stands as one."""

    forms: list[str] = field(default_factory=lambda: list(FORMS))
    filler: list[int] = field(default_factory=lambda: [5])  # how many exchanges follow the preference
    topics: list[str] | None = None
    grading: str = "checks"
    note: str | None = "PrefEval has no users. Each of its preferences stands as one."

    FIELDS = ("preference", "question", "classification_task_options", "conversation")
    SEGMENTS = (EXPRESSION, CONTEXT_LENGTH, DISTANCE, "topic")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choices("forms", self.forms, FORMS)
        check_list("filler", self.filler)

    def records(self, reader: Reader) -> Iterator[Record]:
        files = locate(self.path, "*.json")
        filler = self._filler(reader, files)
        told = list(self._told(reader, files))
        evidence_tokens = fmean(tokens_of(evidence) for _, _, evidence in told)
        for exchanges in self.filler:
            after = filler[: 2 * exchanges]
            length = size_label(evidence_tokens + tokens_of(after))
            for asked, form, evidence in told:
                history = Transcript([*evidence, *after])
                axes = {EXPRESSION: form, CONTEXT_LENGTH: length}
                yield self.item(asked, f"{form}/{exchanges}", history.entries, history.evidence_at(0), **axes)

    def _filler(self, reader: Reader, files: list[DataFile]) -> list[Entry]:
        if len(found := [file for file in files if PurePosixPath(file.path).stem == _FILLER]) != 1:
            raise InputError(f"{self.path} has {len(found)} files named {_FILLER}.json. Give PrefEval's own folder.")
        filler = [turn for row in reader.rows(found[0].name, self.FIELDS) for turn in row.get("conversation", turns)]
        if not 0 <= min(self.filler) <= max(self.filler) <= len(filler) // 2:
            raise InputError(f"`filler` is {self.filler}. Give numbers of exchanges from 0 to {len(filler) // 2}.")
        return filler

    def _told(self, reader: Reader, files: list[DataFile]) -> Iterator[tuple[Asked, str, list[Entry]]]:
        """Each question, with each form of its preference. The files have no ids, and match by position."""
        by_folder = {(path.parent.name, path.stem): file for file in files if (path := PurePosixPath(file.path))}

        def rows(folder: str, topic: str) -> list[Row]:
            if (folder, topic) not in by_folder:
                raise InputError(f"{self.path} has no {folder}/{topic}.json. Give PrefEval's benchmark_dataset, whole.")
            return list(reader.rows(by_folder[folder, topic].name, self.FIELDS))

        # The authors' repository has a stray "travel_hotel copy".
        topics = sorted(topic for folder, topic in by_folder if folder == _OPTIONS and not topic.endswith(" copy"))
        if not topics:
            raise InputError(f"{self.path} has no folder {_OPTIONS}. Give PrefEval's benchmark_dataset, whole.")
        if self.topics is not None:
            check_choices("topics", self.topics, topics)
        for topic in self.topics or topics:
            questions = [_asked(row, topic, place) for place, row in enumerate(rows(_OPTIONS, topic))]
            for form in self.forms:
                own = rows(FORMS[form], topic)
                if [row.get("question", values.prompt) for row in own] != [asked.prompt for asked in questions]:
                    raise InputError(
                        f"{self.path}: {FORMS[form]}/{topic}.json and {_OPTIONS}/{topic}.json must have the same "
                        "questions in the same order. Take both from one version."
                    )
                yield from ((asked, form, _evidence(row, form)) for asked, row in zip(questions, own, strict=True))


def _asked(row: Row, topic: str, place: int) -> Asked:
    prompt, options = row.get("question", values.prompt), row.texts("classification_task_options")
    preference = row.get("preference", values.text)
    return Asked(row.where, f"{topic}/{place}", "", prompt, options, preference, {**row.segments(), "topic": topic})


def _evidence(row: Row, form: str) -> list[Entry]:
    if form == "explicit":
        return turns([{"user": row.get("preference", values.text), "assistant": _ACKNOWLEDGEMENT}])
    return row.get("conversation", _choice if form == "choice" else _persona)


def _choice(value: Any) -> list[Entry]:
    if not isinstance(value, dict) or not set(_CHOICE_TURNS) <= value.keys():
        raise values.BadValue(f"must be an object with {', '.join(_CHOICE_TURNS)}")
    roles = ("user", "assistant") * 2
    return [values.post(role, values.text(value[key])) for role, key in zip(roles, _CHOICE_TURNS, strict=True)]


def _persona(value: Any) -> list[Entry]:
    if not (isinstance(value, dict) and value and all(key.isdecimal() for key in value)):
        raise values.BadValue('must be an object of exchanges, under "0", "1" and so on')
    return turns([value[key] for key in sorted(value, key=int)])
