"""Reads generated tokens: all of an answer, or what is certain of one that is still being written."""

from collections.abc import Sequence
from functools import cache

from tutelage.render.answers import AnswerFormat
from tutelage.render.rendered import Rendered


class AnswerReader:
    def __init__(self, answers: AnswerFormat, stop_texts: Sequence[str], *, encoder_decoder: bool) -> None:
        self._answers, self._stop_texts, self._encoder_decoder = answers, stop_texts, encoder_decoder
        self._piece = cache(lambda id_: answers.decode([id_], continues=True))

    def read(self, prompt: Rendered, ids: Sequence[int]) -> tuple[str, str | None]:
        """The answer and its reasoning."""
        text = self._text(prompt, ids)[0]
        return (text, None) if prompt.raw else self._parse(prompt, text)

    def settled(self, prompt: Rendered, ids: Sequence[int]) -> tuple[str, bool]:
        """The start of the answer that no further token can change, and whether the answer has ended."""
        text, ended = self._text(prompt, ids)
        if not ended:
            text = text.rstrip("\ufffd")  # The rest of a character may follow.
            for ending in self._stop_texts:
                text = without_begun_stop(text, [ending])
        if prompt.raw:
            return text, ended
        if ended:
            return self._parse(prompt, text)[0], True
        text = without_begun_stop(text, [self._answers.trail])
        if self._answers.opening.startswith(text.lstrip()):
            return "", False
        answer = self._answers.split(text, in_reasoning=prompt.in_reasoning)[0]
        return "" if self._answers.lead.startswith(answer) else answer.removeprefix(self._answers.lead), False

    def is_reasoning(self, prompt: Rendered, ids: Sequence[int]) -> bool:
        if prompt.raw:
            return False
        opening, closing = self._answers.opening, self._answers.closing
        # Joining remembered pieces is far cheaper than decoding, but can split characters outside ASCII.
        text = "".join(map(self._piece, ids)) if (opening + closing).isascii() else self._text(prompt, ids)[0]
        return (prompt.in_reasoning or text.lstrip().startswith(opening)) and closing not in text

    def _parse(self, prompt: Rendered, text: str) -> tuple[str, str | None]:
        answer, reasoning = self._answers.split(
            text.removesuffix(self._answers.trail), in_reasoning=prompt.in_reasoning
        )
        return answer.removeprefix(self._answers.lead), reasoning

    def _text(self, prompt: Rendered, ids: Sequence[int]) -> tuple[str, bool]:
        """What was written up to the end of the turn, and whether that end has come."""
        text = self._answers.decode(ids, continues=not self._encoder_decoder)
        ended = any(stop in ids for stop in self._answers.stop_ids)
        for stop in self._stop_texts:
            text, found, _ = text.partition(stop)
            ended = ended or bool(found)
        if self._encoder_decoder and not prompt.raw:
            return text.lstrip(" "), ended
        return text.removeprefix(" ") if prompt.moved_space else text, ended


def without_begun_stop(text: str, stops: Sequence[str]) -> str:
    """`text` without its longest tail that one of `stops` starts with."""
    begun = (size for stop in stops for size in range(1, len(stop) + 1) if text.endswith(stop[:size]))
    return text[: len(text) - max(begun, default=0)]
