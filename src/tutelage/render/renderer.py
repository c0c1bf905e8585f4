"""The one place where messages become tokens, and generated tokens become an answer."""

import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tutelage.errors import InputError
from tutelage.render.base import ChatFormat
from tutelage.render.calls import CallFormat, learn_calls
from tutelage.render.messages import Chat, Message, Tools, is_empty, reasoning_and_content
from tutelage.render.rendered import Rendered
from tutelage.render.template import QUESTION
from tutelage.render.truncation import SHORTEST_MESSAGE, Shortener, without_middle


class Renderer(ChatFormat):
    """Renders chats with one tokenizer and one template."""

    def prompt(self, messages: Chat, tools: Tools = None, *, limit: int | None = None) -> Rendered:
        """The tokens from which the model writes the next assistant turn."""
        chat, tools = self._prepare(messages, tools)
        return self._fitted(chat, tools, *self._ask_checked(chat, tools), limit)

    def raw_prompt(self, text: str, *, limit: int | None = None, literal: bool = False) -> Rendered:
        """`text` without a template. Control tokens in it are real ones, as the caller is writing the format.

        With `literal` it is users' data, as in a plain prompt: they stay text, and a trailing space goes to the answer.
        """
        written, moved_space = self._raw_text(text, literal)
        if not (ids := self._codec.encode(written)):
            raise InputError("The prompt is empty.")
        ids = self._codec.with_usual_tokens(ids)
        truncated = limit is not None and len(ids) > limit
        if limit is not None and truncated:
            if limit < SHORTEST_MESSAGE:
                raise _cannot_fit(ids, limit)
            ids = without_middle(ids, limit)
        rendered = self._start(ids, truncated)
        rendered.raw, rendered.moved_space = True, moved_space
        return rendered

    def of_ids(self, ids: list[int]) -> Rendered:
        """A raw prompt that is already tokens."""
        rendered = self._start(ids, False)
        rendered.raw = True
        return rendered

    def continuation(
        self,
        messages: Chat,
        text: str,
        tools: Tools = None,
        *,
        raw: bool = False,
        literal: bool = False,
        limit: int | None = None,
    ) -> Rendered:
        """A prompt, then `text` as training would write that answer, without its end. Only `text` is `trained`.

        With `raw`, the one message goes through `raw_prompt`, which takes `literal`.
        """
        if raw:
            if [message["role"] for message in messages] != ["user"] or tools:
                raise InputError("raw=True takes one text, but this is a chat. Leave raw out.")
            asked, moved_space = self._raw_text(messages[0]["content"], literal)
        else:
            chat, tools = self._prepare(messages, tools)
            asked, prompt = self._ask_checked(chat, tools)

        content = self._codec.protect(text)
        lead: list[int] = []
        if self._decoder_prefix is not None:
            ids = self._codec.encode(content)
        elif raw:
            ids = self._codec.encode_after(asked, " " * moved_space + content)
        else:
            lead, ids = self._answers.encode_unended(chat, content, tools, asked)
        if not text or not ids:
            raise InputError("The continuation is empty.")

        room = None if limit is None else self._room(limit, len(lead) + len(ids))
        if room is not None and room <= 0:
            raise InputError(f"The continuation has {len(ids)} tokens, and does not fit in {limit} with its prompt.")
        if raw:
            rendered = self.raw_prompt(messages[0]["content"], limit=room, literal=literal)
        else:
            rendered = self._fitted(chat, tools, asked, prompt, room)
        rendered.extend(lead, trained=False)
        return self._with_targets(rendered, ids)

    def text(self, text: str) -> Rendered:
        """All of a user's text as targets, behind a token from which the first is predicted."""
        start = self.running_text().start
        if not (ids := self._codec.encode_piece(text, opens=True)):
            raise InputError("The text is empty.")
        rendered = self._start(start[:], False)
        rendered.raw = True
        return self._with_targets(rendered, ids)

    def examples(self, messages: Chat, tools: Tools = None, *, limit: int) -> list[Rendered]:
        """Training examples that together hold each answer once. Answers that cannot fit in `limit` are left out."""
        chat, tools = self._prepare(messages, tools)
        turns = [
            i for i, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not turns:
            raise InputError("The chat has no assistant message to train on.")
        if not (turns := [index for index in turns if not is_empty(chat[:index])]):  # A greeting is only context.
            raise InputError("The prompt is empty.")

        examples: list[Rendered] = []
        shortener = self._shortener(tools)
        context: list[Message] = []
        seen = 0
        truncated = left_out = False
        for turn in turns:
            context += chat[seen:turn]
            seen = turn
            text, prompt = self._ask(context, tools)
            if self._decoder_prefix is None:
                answer = self._answers.encode(context, chat[turn], tools, text)
            else:
                answer = self._answers.encode_alone(chat[turn])
            room = self._room(limit, len(answer))
            if len(prompt) > room:
                # Spare room lets the next turns join this example, where each would otherwise need its own.
                goal = room * 2 // 3 if turn != turns[-1] and self._decoder_prefix is None else room
                if not (fitted := shortener.fit(context, room, goal)):
                    left_out = True
                    continue
                context, truncated = fitted[0], True
                prompt = self._ask(fitted[1], tools)[1]
            self._add_turn(examples, prompt, answer, truncated)
        if left_out and examples:
            examples[-1].truncated = True
        return examples

    def rivals(self, messages: Chat, answers: Sequence[Chat], tools: Tools = None, *, limit: int) -> list[Rendered]:
        """An example for each answer, all with the same prompt, also where that is cut. Empty if one cannot fit."""
        prompt = [{**message, "weight": 0} for message in messages]

        def within(limits: list[int]) -> list[Rendered]:
            found = [
                self.examples([*prompt, *each], tools, limit=own) for each, own in zip(answers, limits, strict=True)
            ]
            if any(len(examples) > 1 for examples in found):
                raise InputError("an answer has several turns, which this model cannot read as one. Keep only one.")
            return [examples[0] for examples in found] if all(found) else []

        whole = within([limit] * len(answers))
        if self._decoder_prefix is not None or not any(each.truncated for each in whole):
            return whole
        lengths = [len(each.tokens) - each.trained.index(True) for each in whole]
        return within([limit - max(lengths) + length for length in lengths])

    def judged(self, messages: Chat, answers: Sequence[Chat], tools: Tools = None, *, limit: int) -> list[Rendered]:
        """As `rivals`, but each is the whole chat as the template writes it, which is what a reward model reads."""
        chat, tools = self._prepare(messages, tools)
        endings = [self._prepare(answer, None)[0] for answer in answers]

        def whole(chat: list[Message]) -> list[list[int]]:
            texts = (self._template.render([*chat, *ending], tools, ask=False) for ending in endings)
            return [self._codec.encode_chat(text, self._end) for text in texts]

        if truncated := max(map(len, found := whole(chat))) > limit:
            fitted = Shortener(self._codec, lambda chat: max(map(len, whole(chat)))).fit(chat, limit, limit)
            found = whole(fitted[1]) if fitted else []
        return [self._start(ids, truncated) for ids in found]

    def answer(self, prompt: Rendered, token_ids: Sequence[int]) -> tuple[str, str | None]:
        """The text of the tokens generated for `prompt`, and their reasoning if they have any."""
        return self._reader.read(prompt, token_ids)

    def tool_calls(self, text: str, tools: Tools) -> tuple[str, list[dict[str, Any]] | None]:
        """An answer's text without its tool calls, and those as a message holds them. Broken calls stay text."""
        return self._calls.split(text, tools) if tools and self._calls else (text, None)

    def settled(self, prompt: Rendered, token_ids: Sequence[int], tools: Tools = None) -> str:
        """The start of the answer's text (after `tool_calls`) that is certain, whatever tokens follow these."""
        text, ended = self._reader.settled(prompt, token_ids)
        return self._calls.split(text, tools, ended=ended)[0] if tools and self._calls else text

    def spelled(self, token: int) -> str:
        """One token's text, with the space that it has after another."""
        return self._answers.decode([token], continues=True) or self.tokenizer.decode([token])

    def is_reasoning(self, prompt: Rendered, token_ids: Sequence[int]) -> bool:
        """Whether the model is inside its block of reasoning after these tokens."""
        return self._reader.is_reasoning(prompt, token_ids)

    def reference(self, content: str, tool_calls: Tools = None) -> str:
        """What `answer` gives for a model that writes exactly this turn."""
        turn = {"role": "assistant", "content": reasoning_and_content({"content": content})[1]}
        if not tool_calls:
            return turn["content"]
        prompt = self.prompt([QUESTION])
        (example,) = self.examples([QUESTION, {**turn, "tool_calls": tool_calls}], limit=sys.maxsize)
        return self.answer(prompt, example.tokens[len(prompt.tokens) :])[0]

    @cached_property
    def _calls(self) -> CallFormat | None:
        return learn_calls(self.reference)

    def _ask_checked(self, chat: list[Message], tools: Tools) -> tuple[str, list[int]]:
        if is_empty(chat):
            raise InputError("The prompt is empty.")
        return self._ask(chat, tools)

    def _fitted(self, chat: list[Message], tools: Tools, text: str, ids: list[int], limit: int | None) -> Rendered:
        """The prompt for `chat`, which has this `text` and these `ids` while it is whole."""
        truncated = limit is not None and len(ids) > limit
        if limit is not None and truncated:
            if not (fitted := self._shortener(tools).fit(chat, limit, limit)):
                raise _cannot_fit(ids, limit)
            text, ids = self._ask(fitted[1], tools)
        rendered = self._start(ids, truncated)
        rendered.in_reasoning = self._decoder_prefix is None and self._answers.opens_reasoning(text)
        rendered.moved_space = self._moves_space and chat[-1]["content"].endswith(" ")
        return rendered

    def _raw_text(self, text: str, literal: bool) -> tuple[str, bool]:
        """What is encoded of a raw prompt, and whether a space was left for the answer."""
        if not literal:
            return text, False
        moved_space = self._decoder_prefix is None and text[1:].endswith(" ")
        return self._codec.protect(text[:-1] if moved_space else text), moved_space

    def _room(self, limit: int, answer: int) -> int:
        """The tokens that a prompt may have beside an answer of this length."""
        if self._decoder_prefix is None:
            return limit - answer
        return limit if len(self._decoder_prefix) + answer <= limit else 0

    def _shortener(self, tools: Tools) -> Shortener:
        return Shortener(self._codec, lambda chat: len(self._ask(chat, tools)[1]))

    def _start(self, prompt: list[int], truncated: bool) -> Rendered:
        if self._decoder_prefix is None:
            return Rendered(prompt, None, [False] * len(prompt), truncated)
        return Rendered(list(self._decoder_prefix), prompt, [False] * len(self._decoder_prefix), truncated)

    def _add_turn(self, examples: list[Rendered], prompt: list[int], answer: list[int], truncated: bool) -> None:
        """Extend the last example if `prompt` begins with it; else start another."""
        last = examples[-1] if examples and self._decoder_prefix is None else None
        if last and prompt[: len(last.tokens)] == last.tokens:
            last.extend(prompt[len(last.tokens) :], trained=False)
            last.truncated = truncated
        else:
            examples.append(last := self._start(prompt, truncated))
        self._with_targets(last, answer[:-1]).extend(answer[-1:], trained=True)  # The end token may be <unk> too.

    def _with_targets(self, rendered: Rendered, ids: list[int]) -> Rendered:
        rendered.extend(ids, trained=True)
        rendered.unknown_in_answer += ids.count(self._unknown_id)
        return rendered


def _cannot_fit(prompt: list[int], limit: int) -> InputError:
    return InputError(f"The prompt has {len(prompt)} tokens, and cutting its middle cannot fit it in {limit}.")
