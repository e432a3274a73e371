"""A part of the report that only some runs have."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Section:
    template: str  # in assets/. It sees `section`, and `with_text`, without which it must quote no user's text.
    facts: Any = None
    figures: dict[str, str] = field(default_factory=dict)  # SVG by name, which MLflow gets too
