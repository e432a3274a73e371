"""Turn requests into token ids that fit the model, with users' text kept as text."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from forwhom.operators import status
from forwhom.operators.engines.escaping import Escaper
from forwhom.operators.engines.layouts import ChatLayout, PairLayout, PromptLayout, Row
from forwhom.operators.engines.request import Profile, Reply, Request
from forwhom.operators.engines.settings import Readout
from forwhom.operators.engines.tokenizing import tokenize

CHARACTERS_PER_TOKEN = 6  # more than text usually has


@dataclass(frozen=True)
class Encoded:
    reply: Reply  # all but the values
    rows: list[Row] = field(default_factory=list)  # one per candidate; none unless the status is ok


class Encoder:
    def __init__(
        self, tokenizer: Any, max_tokens: int, readout: Readout = "reward", thinking_tokens: int | None = None
    ) -> None:
        """With `thinking_tokens`, prompts open a thought and leave room for it."""
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens
        self.thinking_room = min(thinking_tokens or 0, max_tokens // 2)
        self.escaper = Escaper(tokenizer)
        self.layout: ChatLayout | PairLayout
        if readout == "language":
            self.layout = PromptLayout(tokenizer, thinking=thinking_tokens is not None)
        elif readout != "reward" or tokenizer.chat_template:
            self.layout = ChatLayout(tokenizer, locate_response=readout != "reward")
        else:
            self.layout = PairLayout(tokenizer)

    def windows(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Encoded]]]:
        """Runs of encoded requests, each with the index of its first."""
        yield 0, self.encode(requests)

    def encode(self, requests: Sequence[Request]) -> list[Encoded]:
        keeping = cache(self._keeping)

        @cache
        def tokens(profile: Profile, entries: int) -> int:
            return len(tokenize(self.tokenizer, [keeping(profile, entries)[0].text])[0])

        def fitting(profile: Profile, room: int, at_most: int) -> int:
            return bisect_right(range(1, at_most + 1), room, key=partial(tokens, profile))

        # A history far past the limit is cut once here, not tokenized whole with every candidate.
        kept = [
            fitting(profile, self.max_tokens, len(profile.history))
            if len(keeping(profile, len(profile.history))[0].text) > CHARACTERS_PER_TOKEN * self.max_tokens
            else len(profile.history)
            for profile in (request.profile for request in requests)
        ]
        encoded = self._encode(requests, kept, keeping)

        def excess(index: int) -> int:
            return self._excess(requests[index], encoded[index])

        over = [index for index, count in enumerate(kept) if count and excess(index) > 0]
        for index in over:
            profile = requests[index].profile
            room = tokens(profile, kept[index]) - excess(index)
            kept[index] = fitting(profile, room, kept[index] - 1)
        # Tokens can merge differently in place than apart, so the estimate is checked on the real ids.
        while over:
            shorter = self._encode([requests[index] for index in over], [kept[index] for index in over], keeping)
            for index, result in zip(over, shorter, strict=True):
                encoded[index] = result
                kept[index] -= 1
            over = [index for index in over if kept[index] >= 0 and excess(index) > 0]
        too_long = Encoded(Reply(status=status.TOO_LONG))
        return [too_long if excess(index) > 0 else result for index, result in enumerate(encoded)]

    def _encode(
        self, requests: Sequence[Request], kept: list[int], keeping: Callable[[Profile, int], tuple[Profile, int]]
    ) -> list[Encoded]:
        safe, replies = [], []
        for request, entries in zip(requests, kept, strict=True):
            shown, escaped = self.escaper.request(request, keeping(request.profile, entries))
            safe.append(shown)
            replies.append(Reply(dropped=len(request.profile.history) - entries, escaped=escaped))
        return [
            Encoded(reply, rows)
            if rows and all(len(row.ids) for row in rows)
            else Encoded(replace(reply, status=status.REFUSED))
            for reply, rows in zip(replies, self.layout.rows(safe), strict=True)
        ]

    def _keeping(self, profile: Profile, entries: int) -> tuple[Profile, int]:
        """The profile with its last entries, rendered and escaped, and the number of escapes."""
        return self.escaper.profile(profile.keeping(entries))

    def _excess(self, request: Request, encoded: Encoded) -> int:
        thought = self.thinking_room if request.task.max_new_tokens else 0
        return _longest(encoded) + request.task.room + thought - self.max_tokens if encoded.rows else 0


def _longest(encoded: Encoded) -> int:
    return max((len(row.ids) for row in encoded.rows), default=0)
