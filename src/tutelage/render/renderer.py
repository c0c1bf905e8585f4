"""The one place where messages become tokens, and generated tokens become an answer."""

import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tutelage.errors import InputError
from tutelage.render.answers import AnswerFormat
from tutelage.render.assembly import assignment, with_defaults, with_folding, with_usual_tokens
from tutelage.render.codec import Codec
from tutelage.render.kinds import BUILT_IN, CONTROL_TOKENS, packaged, template_source
from tutelage.render.messages import Message, Tools, number_calls, prepared, protected, reasoning_and_content
from tutelage.render.template import ANSWER, FOLLOW_UP, QUESTION, REASONED, SYSTEM, TOOLS, Template, tool_chat
from tutelage.render.truncation import SHORTEST_MESSAGE, Shortener, without_middle

Chat = Sequence[Mapping[str, Any]]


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


class Renderer:
    """Renders chats with one tokenizer and one template.

    `decoder_prefix` is what the decoder of an encoder-decoder model starts with, and None for other models.
    `stop_ids` are the model's own. With `training`, the tokenizer gets the control tokens that a built-in template
    needs; without, missing ones are spelled out, and the text that then ends a turn is in `stop_texts`.
    """

    def __init__(
        self,
        tokenizer: Any,
        kind: str,
        *,
        template_kwargs: dict[str, Any] | None = None,
        decoder_prefix: Sequence[int] | None = None,
        stop_ids: Sequence[int] = (),
        training: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.template_kwargs = dict(template_kwargs or {})
        self.saved_kind = kind if kind in BUILT_IN else "own"
        self._decoder_prefix = None if decoder_prefix is None else list(decoder_prefix)
        self._source = template_source(tokenizer, kind)
        needed = CONTROL_TOKENS.get(kind, ()) if decoder_prefix is None else ()
        self.added_ids = _add_tokens(tokenizer, needed) if training else []
        self._codec = Codec(tokenizer, self._source)
        self.stop_texts = [text for text in needed[-1:] if text not in self._codec.controls]
        self._known_stops = [id_ for id_ in (tokenizer.eos_token_id, *stop_ids) if id_ is not None]
        if not self._known_stops:
            raise InputError("The model has no end-of-text token, so it cannot be used to write answers.")
        self._build()

    def match_thinking(self, data_has_reasoning: bool) -> None:
        """Turn the template's thinking mode on or off to suit the training data, unless the user has chosen."""
        if self.reads("enable_thinking") and "enable_thinking" not in self.template_kwargs:
            self.template_kwargs["enable_thinking"] = data_has_reasoning
            self._build()

    def reads(self, variable: str) -> bool:
        return variable in self._source

    def keeps_line_breaks(self) -> bool:
        return "\n" in self._codec.decode(self._codec.encode("a\nb"))

    def identity(self) -> dict[str, Any]:
        return {
            "tokenizer": self._codec.fingerprint(),
            "template": hashlib.sha256(self._template.source.encode()).hexdigest(),
            "template_kwargs": json.loads(json.dumps(self.template_kwargs)),  # as it reads back from a manifest
            "end_id": self.end_id,
        }

    def save(self, folder: Path) -> None:
        """Save the tokenizer with the complete template, and with the token that ends a turn as its EOS."""
        tokenizer, source = self.tokenizer, self._template.source
        own = tokenizer.chat_template, tokenizer.eos_token
        if self._end != tokenizer.eos_token and "eos_token" in source:
            source = assignment("eos_token", tokenizer.eos_token or "") + source
        tokenizer.chat_template, tokenizer.eos_token = source + "\n", self._end
        try:
            tokenizer.save_pretrained(folder)
        finally:
            tokenizer.chat_template, tokenizer.eos_token = own

    def prompt(self, messages: Chat, tools: Tools = None, *, limit: int | None = None) -> Rendered:
        """The tokens from which the model writes the next assistant turn."""
        chat, tools = self._prepare(messages, tools)
        if _is_empty(chat):
            raise InputError("The prompt is empty.")
        text, ids = self._ask(chat, tools)
        truncated = limit is not None and len(ids) > limit
        if limit is not None and truncated:
            if not (fitted := self._shortener(tools).fit(chat, limit, limit)):
                raise InputError(f"The prompt has {len(ids)} tokens, and cutting its middle cannot fit it in {limit}.")
            text, ids = self._ask(fitted[1], tools)
        rendered = self._start(ids, truncated)
        rendered.in_reasoning = self._decoder_prefix is None and self._answers.opens_reasoning(text)
        rendered.moved_space = self._moves_space and chat[-1]["content"].endswith(" ")
        return rendered

    def raw_prompt(self, text: str, *, limit: int | None = None) -> Rendered:
        """`text` without a template. Control tokens in it are real ones, as the caller is writing the format."""
        ids = self._codec.encode(text)
        if not ids:
            raise InputError("The prompt is empty.")
        prefix, suffix = self._codec.usual_prefix, self._codec.usual_suffix
        if ids[: len(prefix)] != prefix:
            ids = prefix + ids
        if suffix and ids[-len(suffix) :] != suffix:
            ids = ids + suffix
        truncated = limit is not None and len(ids) > limit
        if limit is not None and truncated:
            if limit < SHORTEST_MESSAGE:
                raise InputError(f"The prompt has {len(ids)} tokens, and cutting its middle cannot fit it in {limit}.")
            ids = without_middle(ids, limit)
        rendered = self._start(ids, truncated)
        rendered.raw = True
        return rendered

    def examples(self, messages: Chat, tools: Tools = None, *, limit: int) -> list[Rendered]:
        """Training examples that together hold each answer once. Answers that cannot fit in `limit` are left out."""
        chat, tools = self._prepare(messages, tools)
        turns = [
            i for i, message in enumerate(messages) if message["role"] == "assistant" and message.get("weight") != 0
        ]
        if not turns:
            raise InputError("The chat has no assistant message to train on.")
        if not (turns := [index for index in turns if not _is_empty(chat[:index])]):  # A greeting is only context.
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
                room = limit - len(answer)
            else:
                answer = self._answers.encode_alone(chat[turn])
                room = limit if len(self._decoder_prefix) + len(answer) <= limit else 0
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

    def answer(self, prompt: Rendered, token_ids: Sequence[int]) -> tuple[str, str | None]:
        """The text of the tokens generated for `prompt`, and their reasoning if they have any."""
        text = self._answers.decode(token_ids, continues=self._decoder_prefix is None)
        if prompt.raw:
            return text, None
        for stop in self.stop_texts:
            text = text.partition(stop)[0]
        if self._decoder_prefix is not None:
            text = text.lstrip(" ")
        elif prompt.moved_space:
            text = text.removeprefix(" ")
        return self._answers.parse(text, in_reasoning=prompt.in_reasoning)

    def reference(self, content: str, tool_calls: Tools = None) -> str:
        """What `answer` gives for a model that writes exactly this turn."""
        turn = {"role": "assistant", "content": reasoning_and_content({"content": content})[1]}
        if not tool_calls:
            return turn["content"]
        prompt = self.prompt([QUESTION])
        (example,) = self.examples([QUESTION, {**turn, "tool_calls": tool_calls}], limit=sys.maxsize)
        return self.answer(prompt, example.tokens[len(prompt.tokens) :])[0]

    def _build(self) -> None:
        codec, encoder_decoder = self._codec, self._decoder_prefix is not None
        variables = self.tokenizer.special_tokens_map
        source = self._source
        Template(source, variables)  # A syntax error is reported with the line numbers of the user's own text.
        if encoder_decoder and self.saved_kind != "own":
            source = assignment("encoder_decoder", True) + assignment("eos_token", "") + source
        template = with_folding(Template(source, {**variables, **self.template_kwargs}))
        if encoder_decoder or self.saved_kind != "own":
            template = with_usual_tokens(template, codec, suffix=encoder_decoder)
        self._template = template = with_defaults(template, self.template_kwargs)
        if "Qprobe" not in template.render([QUESTION], ask=True):
            raise InputError("The chat template does not write the user's messages.")

        answers = with_folding(Template(packaged("plain"), variables)) if encoder_decoder else template
        self._answers = AnswerFormat(answers, codec, self._known_stops)
        self.stop_ids = self._answers.stop_ids
        self.end_id = self.stop_ids[0]
        self._end = self.tokenizer.convert_ids_to_tokens(self.end_id)
        self._unknown_id = self.tokenizer.unk_token_id

        calls = tool_chat()
        self._needs_call_ids = not template.shows_tool_chat(calls)
        number_calls(calls)
        calls[1]["content"] = "Aprobe"
        calling = template.probe(calls, TOOLS, ask=True)
        chatting = template.probe([SYSTEM, QUESTION, ANSWER, FOLLOW_UP], ask=True)
        self._shows_text_with_calls = "Aprobe" in calling
        self._shows_history = "Aprobe" in template.probe([QUESTION, ANSWER, FOLLOW_UP], ask=True)
        self._moves_space = template.probe([{"role": "user", "content": "Qprobe "}], ask=True).endswith("Qprobe")
        written = " ".join([self._source, calling, chatting, template.probe([QUESTION, REASONED])])
        self.control_ids = sorted(
            {self.end_id, *map(codec.controls.__getitem__, codec.control_pattern.findall(written))}
        )

    def _prepare(self, messages: Chat, tools: Tools) -> tuple[list[Message], Tools]:
        chat = [prepared(message, self._codec.protect) for message in messages]
        if self._needs_call_ids:
            number_calls(chat)
        if not self._shows_text_with_calls and any("tool_calls" in m and m["content"].strip() for m in chat):
            raise InputError(
                "The chat template would drop the text of an assistant message that also calls a tool. "
                "Remove that text, or choose another template_type."
            )
        if not self._shows_history and any(message["role"] == "assistant" for message in chat[:-1]):
            raise InputError("The chat template would drop the earlier turns. Choose another template_type.")
        return chat, protected(tools, self._codec.protect) if tools else None

    def _ask(self, chat: list[Message], tools: Tools) -> tuple[str, list[int]]:
        text = self._template.render(chat, tools, ask=True)
        if not (ids := self._codec.encode_chat(text, self._end)):
            raise InputError("The prompt is empty.")
        return text, ids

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
            last.trained += [False] * (len(prompt) - len(last.tokens))
            last.tokens = prompt
            last.truncated = truncated
        else:
            examples.append(last := self._start(prompt, truncated))
        last.tokens += answer
        last.trained += [True] * len(answer)
        last.unknown_in_answer += answer[:-1].count(self._unknown_id)


def _is_empty(chat: Sequence[Message]) -> bool:
    return not any(message["content"].strip() or "tool_calls" in message for message in chat)


def _add_tokens(tokenizer: Any, tokens: Sequence[str]) -> list[int]:
    """Make `tokens` special, and return the ids of those that are new to the vocabulary."""
    from tokenizers import AddedToken

    size, added = len(tokenizer), tokenizer.get_added_vocab()
    if missing := [AddedToken(text, special=True, normalized=False) for text in tokens if text not in added]:
        tokenizer.add_tokens(missing, special_tokens=True)
    return list(range(size, len(tokenizer)))
