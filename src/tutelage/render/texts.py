"""A prompt and an answer as a classifier reads them where it has no chat template."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tutelage.render.codec import Codec
from tutelage.render.messages import Chat, Tools
from tutelage.render.rendered import Rendered
from tutelage.render.truncation import SHORTEST_MESSAGE, without_middle


class TextsRenderer:
    """`form` is "pair" for the tokenizer's own way to put two texts, "joined" for one text, or "answer" alone."""

    saved_kind, added_ids = None, ()

    def __init__(self, tokenizer: Any, form: str) -> None:
        self.tokenizer, self._form, self._codec = tokenizer, form, Codec(tokenizer, "")
        self._prefix, self._middle, self._suffix = self._codec.usual_prefix, [], self._codec.usual_suffix
        self._has_segments = False
        if form == "pair":
            pair, first, second = tokenizer("a", "b"), self._codec.encode("a"), self._codec.encode("b")
            rest = pair["input_ids"][len(self._prefix) + len(first) :]
            start = next(at for at in range(len(rest)) if rest[at : at + len(second)] == second)
            self._middle, self._suffix = rest[:start], rest[start + len(second) :]
            self._has_segments = 1 in pair.get("token_type_ids", ())

    def judged(self, messages: Chat, answers: Sequence[Chat], tools: Tools = None, *, limit: int) -> list[Rendered]:
        """As `Renderer.judged`. The second segment, if the model tells segments apart, is marked as `trained`."""
        asked = "" if self._form == "answer" else _text(messages, tools)
        prompt, endings = self._encode(asked), [self._encode(_text(answer)) for answer in answers]
        room = limit - sum(map(len, (self._prefix, self._middle, self._suffix))) - max(map(len, endings))
        if room < min(len(prompt), SHORTEST_MESSAGE):
            return []
        truncated = len(prompt) > room
        if truncated:
            prompt = without_middle(prompt, room)
        elif self._form == "joined":  # a word may run from the one into the other
            whole = [self._encode(asked + _text(answer)) for answer in answers]
            if max(map(len, whole)) <= room + max(map(len, endings)):
                prompt, endings = [], whole
        first = self._prefix + prompt + self._middle
        found = [Rendered(first.copy(), None, [False] * len(first), truncated) for _ in endings]
        for rendered, ending in zip(found, endings, strict=True):
            rendered.extend(ending + self._suffix, trained=self._has_segments)
        return found

    def match_thinking(self, data_has_reasoning: bool) -> None:
        """It reads only answers."""

    def identity(self) -> dict[str, Any]:
        return {"tokenizer": self._codec.fingerprint()}

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def _encode(self, text: str) -> list[int]:
        return self._codec.encode(self._codec.protect(text))


def _text(messages: Chat, tools: Tools = None) -> str:
    parts = [tools, *(message.get(field) for message in messages for field in ("content", "tool_calls"))]
    return "\n\n".join(
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts if part
    )
