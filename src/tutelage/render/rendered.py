"""The tokens of a prompt or an example, and what is needed to read the answer to it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Rendered:
    tokens: list[int]  # what the decoder reads
    source: list[int] | None  # what the encoder reads, if there is one
    trained: list[bool]  # for each of `tokens`, whether it is a target of the loss
    truncated: bool = False
    unknown_in_answer: int = 0  # <unk> tokens among the targets
    raw: bool = False  # no template was applied
    in_reasoning: bool = False  # the prompt opened a block of reasoning
    moved_space: bool = False  # the prompt's trailing space was left for the answer's first token

    def extend(self, ids: Sequence[int], *, trained: bool) -> None:
        self.tokens += ids
        self.trained += [trained] * len(ids)
