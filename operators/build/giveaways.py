"""Checks that need no model, on what would let a question be answered without the user's history."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from forwhom.operators.contexts.retrieved import WORD

OPTIONS = 4
QUOTED_WORDS = 5


def quotes(text: str, preference: str) -> bool:
    """Whether it repeats QUOTED_WORDS of the preference in a row, or all of a shorter one."""
    said, words = (WORD.findall(each.casefold()) for each in (text, preference))
    return SequenceMatcher(None, said, words, autojunk=False).find_longest_match().size >= min(QUOTED_WORDS, len(words))


def options_at_rank(fitting: Sequence[str], conflicting: Sequence[str], rank: int) -> list[str] | None:
    """A right option and its wrong ones, of which `rank` are shorter and the rest longer.

    None unless every rank could be had. Were it enough that this one could, a writer whose right options run long
    would leave only questions whose longest option is right.
    """
    rights = [text for text in fitting if text not in conflicting]
    wrongs = sorted((text for text in conflicting if text not in fitting), key=len)

    def at(rank: int) -> list[str] | None:
        for right in rights:
            shorter = [text for text in reversed(wrongs) if len(text) < len(right)][:rank]
            longer = [text for text in wrongs if len(text) > len(right)][: OPTIONS - 1 - rank]
            if len(options := [right, *shorter, *longer]) == OPTIONS:
                return options
        return None

    found = [at(each) for each in range(OPTIONS)]
    return found[rank] if all(found) else None
