"""Errors that a user can fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad config, data or model. The message alone says where and how to fix it; the CLI exits with 2."""


class MissingSetting(InputError):
    """Its message is the name of a setting that only some configs need."""


def suggest(name: str, valid: Iterable[str]) -> str:
    """The sentence that follows an unknown name: the nearest valid one, then all of them."""
    choices = sorted(valid)
    nearest = get_close_matches(name, choices, n=1, cutoff=0.4)
    return (f"Did you mean '{nearest[0]}'? " if nearest else "") + f"Valid: {', '.join(choices)}."
