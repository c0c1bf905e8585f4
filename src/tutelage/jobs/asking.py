"""From a prompt to an engine's requests, and from its searches back to completions."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tutelage.data import Conversation
from tutelage.engines.choosing import Chooser, Search
from tutelage.engines.requests import Completion, Request
from tutelage.errors import InputError
from tutelage.jobs.answers import CompletionReader
from tutelage.jobs.prompts import branch_of, rendered_prompt
from tutelage.network.forest import Branch
from tutelage.options import GenerateOptions
from tutelage.render import Rendered
from tutelage.render.messages import Tools

if TYPE_CHECKING:
    from tutelage.jobs.open_model import OpenModel


@dataclass(slots=True)
class Prompt:
    index: int
    chat: Conversation
    rendered: Rendered
    branch: Branch
    tools: Tools
    answers: dict[int, list[Completion]] = field(default_factory=dict)  # by the number of their request

    @property
    def size(self) -> int:
        return len(self.rendered.source or self.rendered.tokens)


class Asker:
    def __init__(self, model: "OpenModel", options: GenerateOptions, cap: int, parse_calls: bool = True) -> None:
        self._model, self._options, self._parse_calls = model, options, parse_calls
        if model.position_limit and options.min_tokens >= model.position_limit:
            raise InputError(
                f"min_tokens={options.min_tokens} leaves no room for a prompt in the model's "
                f"{model.position_limit:,} positions. Lower it."
            )
        self.max_tokens = options.max_tokens or cap + options.min_tokens
        self.requests_each = 1 if options.num_beams > 1 else options.n
        self.reader = CompletionReader(model.renderer, options)
        matcher = None if options.json_schema is None else model.vocabulary.matcher(options.json_schema)
        self.chooser = Chooser(options, self.reader.stop_ids, matcher)

    def render(self, index: int, chat: Conversation) -> Prompt:
        model, options = self._model, self._options
        # A decoder's answer shares the context with its prompt.
        room = max(options.min_tokens, min(self.max_tokens, model.context // 2)) if model.continues_prompts else 0
        rendered = rendered_prompt(model.renderer, chat, options, model.context - room if options.truncate else None)
        return self.prompt_of(index, chat, rendered)

    def prompt_of(self, index: int, chat: Conversation, rendered: Rendered) -> Prompt:
        options, positions = self._options, self._model.position_limit
        length = max(len(rendered.tokens) + max(1, options.min_tokens), len(rendered.source or ()))
        if positions and length > positions:
            answer = f", with min_tokens={options.min_tokens}," if options.min_tokens > 1 else ""
            raise InputError(
                f"the prompt{answer} needs {length:,} positions and the model has {positions:,}. "
                "Shorten it, or set truncate=True."
            )
        tools = (chat.tools or options.tools) if self._parse_calls else None
        return Prompt(index, chat, rendered, branch_of(rendered), tools)

    def requests(self, prompt: Prompt, seed: tuple[int, ...]) -> list[Request]:
        limit = self._model.position_limit
        most = min(self.max_tokens, limit - len(prompt.branch.tokens)) if limit else self.max_tokens
        return [
            self.reader.watch(Request(prompt.branch, most, (*seed, number), (prompt, number)), prompt.rendered)
            for number in range(self.requests_each)
        ]

    def completions(self, search: Search) -> list[Completion]:
        """Of a search that is over."""
        prompt = search.request.key[0]
        return [self.reader.read(each, prompt.rendered, prompt.tools) for _, each in search.results]
