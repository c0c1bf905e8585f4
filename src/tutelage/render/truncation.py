"""Shortens a prompt by taking from its middle. Messages are cut, not tokens, so the template stays whole."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

from tutelage.render.codec import BREAK, Codec
from tutelage.render.messages import Message

SHORTEST_MESSAGE = 8  # tokens; a head and a tail any shorter would say nothing


class Shortener:
    """Works on one chat. `measure` counts the tokens of the prompt that some messages make."""

    def __init__(self, codec: Codec, measure: Callable[[list[Message]], int]) -> None:
        self._codec, self._measure = codec, measure
        self._starts: dict[str, list[int]] = {}

    def fit(self, messages: list[Message], room: int, goal: int) -> tuple[list[Message], list[Message]] | None:
        """The messages that stay, whole and as cut to fit in `room` tokens; None if they cannot fit.

        Old turns go until the prompt is within `goal`. A very long message counts as half the room here, so that
        it loses its own middle before it pushes all other turns out.
        """
        if room <= 0:
            return None
        first, spans = _droppable(messages)
        count = 0
        if spans:
            capped = self._capped(messages, max(room // 2, SHORTEST_MESSAGE))
            count = bisect_left(range(len(spans)), True, key=lambda n: self._measure(_drop(capped, spans[:n])) <= goal)
        for dropped in (spans[:count], *([[first, *spans]] if first else [])):
            kept = _drop(messages, dropped)
            if (cut := self._cut_longest(kept, room)) is not None:
                return kept, cut
        return None

    def _cut_longest(self, messages: list[Message], room: int) -> list[Message] | None:
        lengths = [len(self._token_starts(message["content"])) for message in messages]
        cap = min(max(lengths), max(room, SHORTEST_MESSAGE))
        # Tokens can merge or split where a text was cut, so the result is measured again.
        while (excess := self._measure(cut := self._capped(messages, cap)) - room) > 0:
            if cap <= SHORTEST_MESSAGE:
                return None
            allowed = sum(min(length, cap) for length in lengths) - excess
            too_high = bisect_left(range(cap), True, key=lambda n: sum(min(n, size) for size in lengths) > allowed)
            cap = max(too_high - 1, SHORTEST_MESSAGE)
        return cut

    def _capped(self, messages: list[Message], cap: int) -> list[Message]:
        return [{**message, "content": self._without_middle(message["content"], cap)} for message in messages]

    def _without_middle(self, text: str, keep: int) -> str:
        starts = self._token_starts(text)
        if len(starts) <= keep:
            return text
        text = text.replace(BREAK, "")
        return self._codec.protect(text[: starts[keep - keep // 2]] + text[starts[-(keep // 2)] :])

    def _token_starts(self, text: str) -> list[int]:
        if text not in self._starts:
            # A space in the place of each break keeps a control token from counting as one token.
            starts = self._codec.token_starts(text.replace(BREAK, " "))
            breaks = [index for index, character in enumerate(text) if character == BREAK] if BREAK in text else []
            self._starts[text] = [start - bisect_left(breaks, start) for start in starts] if breaks else starts
        return self._starts[text]


def _droppable(messages: Sequence[Message]) -> tuple[range, list[range]]:
    """The first exchange, which goes last as it often sets the task, and the other spans that can go, oldest first.

    Those are whole exchanges, then the tool calls of the last exchange with their results, except the latest.
    """
    questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
    exchanges = [range(*pair) for pair in pairwise(questions)]
    steps = [i for i in range(max(questions, default=0), len(messages)) if messages[i]["role"] == "assistant"]
    return exchanges[0] if exchanges else range(0), exchanges[1:] + [range(*pair) for pair in pairwise(steps)]


def _drop(messages: list[Message], spans: Sequence[range]) -> list[Message]:
    gone = {index for span in spans for index in span}
    return [message for index, message in enumerate(messages) if index not in gone or message["role"] == "system"]


def without_middle(ids: list[int], limit: int) -> list[int]:
    """For text without a template."""
    return ids[: limit - limit // 2] + ids[len(ids) - limit // 2 :]
