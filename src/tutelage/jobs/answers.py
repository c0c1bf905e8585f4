"""From an answer's tokens to its text: where a stop text ends it, and what of it can be shown early."""

from collections.abc import Sequence
from functools import partial

from tutelage.engines.requests import Completion, Request
from tutelage.options import GenerateOptions
from tutelage.render import Rendered, Renderer
from tutelage.render.messages import Tools
from tutelage.render.reading import without_begun_stop


class CompletionReader:
    """A stop text counts in the answer, not in its reasoning, and only where it ends after the first `min_tokens`."""

    def __init__(self, renderer: Renderer, options: GenerateOptions) -> None:
        self._renderer, self._options = renderer, options
        controls = renderer.controls  # an answer's text may not show these
        self.stop_ids = {*renderer.stop_ids, *(controls[text] for text in options.stop if text in controls)}
        # A token is at least a byte, and decoding may drop the first one's leading space.
        self._tail = max((len(text.encode()) + 1 for text in (*options.stop, *renderer.stop_texts)), default=0)

    def watch(self, request: Request, prompt: Rendered) -> Request:
        if self._tail:
            request.meets_stop_text = partial(self._meets_stop_text, prompt)
        if prompt.in_reasoning:
            request.is_reasoning = partial(self._renderer.is_reasoning, prompt)
        return request

    def read(self, completion: Completion, prompt: Rendered, tools: Tools) -> Completion:
        text, completion.reasoning = self._renderer.answer(prompt, completion.token_ids)
        text = self._before_stop(text, prompt, completion.token_ids)
        completion.text, completion.tool_calls = self._renderer.tool_calls(text, tools)
        return completion

    def settled(self, prompt: Rendered, token_ids: list[int], tools: Tools) -> str:
        """What the text of an unfinished answer is sure to begin with."""
        return without_begun_stop(self._renderer.settled(prompt, token_ids, tools), self._options.stop)

    def _meets_stop_text(self, prompt: Rendered, token_ids: list[int]) -> bool:
        tail = self._renderer.tokenizer.decode(token_ids[-self._tail :])
        if any(text in tail for text in self._renderer.stop_texts):
            return True
        if len(token_ids) <= self._options.min_tokens or not any(text in tail for text in self._options.stop):
            return False
        text = self._renderer.answer(prompt, token_ids)[0]
        return self._before_stop(text, prompt, token_ids) != text

    def _before_stop(self, text: str, prompt: Rendered, token_ids: list[int]) -> str:
        stops, least = self._options.stop, self._options.min_tokens
        safe = len(self._renderer.answer(prompt, token_ids[:least])[0].rstrip("\ufffd")) if stops and least else 0
        return before_stop(text, stops, safe)


def before_stop(text: str, stops: Sequence[str], safe: int = 0) -> str:
    """A stop text counts where it ends after the first `safe` characters."""
    found = (text.find(stop, max(0, safe - len(stop) + 1)) for stop in stops)
    return text[: min((index for index in found if index >= 0), default=None)]
