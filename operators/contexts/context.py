"""What contexts share, and the three that need no selection."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from jinja2 import TemplateError, meta

from forwhom.operators.engines.request import Profile
from forwhom.operators.errors import InputError, suggest
from forwhom.operators.rounds import SHOWN_ENTRY, Steps
from forwhom.operators.templates import TEMPLATES, read_template

VARIABLES = ("persona", "history")


@dataclass(kw_only=True)
class Context:
    """A kind of context, as a dataclass of its settings."""

    NEEDS: ClassVar[str | None] = None  # the variable without which the context does not apply to a user
    AS_TURNS: ClassVar[bool] = False  # the history is the conversation so far
    UPPER_BOUND: ClassVar[bool] = False  # its cases have the answer key

    def steps(self) -> Steps:
        """They start from each case's whole profile, and may give it another."""
        return Steps()

    @property
    def source(self) -> str:
        return ""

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
        return read_template(self.template or str(Path(__file__).parent / "templates" / f"{self.NEEDS}.jinja"))


@dataclass(kw_only=True)
class Persona(TemplatedContext):
    NEEDS = "persona"


@dataclass(kw_only=True)
class History(TemplatedContext):
    NEEDS = "history"
