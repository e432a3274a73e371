"""What contexts share, and the three that need no selection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from jinja2 import TemplateError, meta

from forwhom.operators.engines.request import Profile
from forwhom.operators.errors import InputError, suggest
from forwhom.operators.rounds import SHOWN_ENTRY, Steps
from forwhom.operators.templates import TEMPLATES, read_template

VARIABLES = ("persona", "history")
_BUNDLED = Path(__file__).parent / "templates"


@dataclass(kw_only=True)
class Context:
    """A kind of context, as a dataclass of its settings."""

    NEEDS: ClassVar[str | None] = None  # the variable without which the context does not apply to a user
    AS_TURNS: ClassVar[bool] = False  # the history is the conversation so far, unless a template is given
    UPPER_BOUND: ClassVar[bool] = False  # its cases have the answer key

    def steps(self) -> Steps:
        """They start from each case's whole profile, and may give it another."""
        return Steps()

    @property
    def source(self) -> str:
        return ""

    def source_for(self, history: Sequence[Mapping[str, Any]]) -> str:
        return self.source

    def as_turns(self, conversations: bool) -> bool:
        """Whether a history is shown as chat turns, given whether the dataset's histories are conversations."""
        return False

    @cached_property
    def shows(self) -> set[str]:
        """What the template reads. No scorer is given the rest."""
        return meta.find_undeclared_variables(TEMPLATES.parse(self.source))


@dataclass(kw_only=True)
class TemplatedContext(Context):
    template: str | None = None  # a Jinja file, or the template itself

    def __post_init__(self) -> None:
        try:
            for name in self.shows - set(VARIABLES):
                raise InputError(f"template uses '{name}', which is not a variable. {suggest(name, VARIABLES)}")
            entry = {field.name: "text" for field in SHOWN_ENTRY.fields} | {"rating": 1.0}
            _ = Profile(self.source, "text", [entry]).text, Profile(self.source, "text").text
        except (TemplateError, ArithmeticError, TypeError) as error:
            raise InputError(f"template cannot be rendered: {error}.") from error
        if self.NEEDS not in self.shows:
            raise InputError(f"template never uses `{self.NEEDS}`, so the model would not see it.")

    @cached_property
    def source(self) -> str:
        return read_template(self.template or str(_BUNDLED / f"{self.NEEDS}.jinja"))


@dataclass(kw_only=True)
class Persona(TemplatedContext):
    NEEDS = "persona"


@dataclass(kw_only=True)
class History(TemplatedContext):
    NEEDS = "history"

    def source_for(self, history: Sequence[Mapping[str, Any]]) -> str:
        """Answered questions have a template of their own: any edit to history.jinja would void stored caches."""
        if self.template is None and history and history[0]["response"] is not None and history[0]["rating"] is None:
            return read_template(str(_BUNDLED / "answers.jinja"))
        return self.source

    def as_turns(self, conversations: bool) -> bool:
        # Contexts that derive from this one pick from the history or digest it, and what is left is no conversation.
        return self.template is None and (self.AS_TURNS or (conversations and type(self) is History))
