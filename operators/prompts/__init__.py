"""The prompts that ship with forwhom, and reading a list from a reply."""

import re
from collections.abc import Collection
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import TemplateError, meta

from forwhom.operators.errors import InputError, suggest
from forwhom.operators.templates import TEMPLATES, compile_template, read_template

_BULLET = re.compile(r"(\s*)(?:[-*\u2022]|\d{1,2}[.)])\s+(.*)")
_REFUSAL = re.compile(r"\s*I(?:['\u2019]m| am)? (?:sorry|apologi|can['\u2019]t|cannot|unable)")


@cache
def bundled(name: str) -> str:
    return (files(__package__) / f"{name}.jinja").read_text(encoding="utf-8")


def render(source: str, **variables: Any) -> str:
    """In one pass, so that users' text which looks like a placeholder stays text."""
    try:
        return compile_template(source).render(**variables).strip()
    except (TemplateError, ArithmeticError, TypeError, ValueError) as error:
        raise InputError(f"template cannot be rendered: {error}.") from error


def prompt(name: str, /, **variables: Any) -> str:
    return render(bundled(name), **variables)


def custom(template: str, variables: Collection[str], needed: Collection[str]) -> str:
    """The source of a user's prompt, which must show the `needed` variables and may show the others."""
    source = read_template(template)
    try:
        used = meta.find_undeclared_variables(TEMPLATES.parse(source))
    except TemplateError as error:
        raise InputError(f"template cannot be read: {error}.") from error
    for name in sorted(used - set(variables)):
        raise InputError(f"template uses '{name}', which is not a variable. {suggest(name, variables)}")
    for name in sorted(set(needed) - used):
        raise InputError(f"template never uses `{name}`, so the model would not see it.")
    return source


def listed(text: str, most: int) -> list[str]:
    """The distinct outer entries of a bulleted or numbered list; failing one, the lines of any text but a refusal."""
    lines = text.replace("**", "").splitlines()
    bullets = [found for line in lines if (found := _BULLET.match(line))]
    outermost = min((len(found[1]) for found in bullets), default=0)
    entries = [found[2] for found in bullets if len(found[1]) <= outermost + 1]
    cleaned = (entry.strip() for entry in entries or ([] if _REFUSAL.match(text) else lines))
    return list(dict.fromkeys(entry for entry in cleaned if any(map(str.isalnum, entry))))[:most]
