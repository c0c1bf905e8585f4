"""A tokenizer with a completed template: what probing finds out about the two, their identity and their files."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tutelage.errors import InputError
from tutelage.render.answers import AnswerFormat
from tutelage.render.assembly import assignment, with_defaults, with_folding, with_usual_tokens
from tutelage.render.codec import Codec, add_tokens
from tutelage.render.kinds import BUILT_IN, CONTROL_TOKENS, packaged, template_source
from tutelage.render.messages import Chat, Message, Tools, number_calls, prepared, protected
from tutelage.render.reading import AnswerReader
from tutelage.render.running import RunningText
from tutelage.render.template import ANSWER, FOLLOW_UP, QUESTION, REASONED, SYSTEM, TOOLS, Template, tool_chat


class ChatFormat:
    """One tokenizer and one template.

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
        self.added_ids = add_tokens(tokenizer, needed) if training else []
        self._codec = Codec(tokenizer, self._source)
        self.controls = self._codec.controls
        self.stop_texts = [text for text in needed[-1:] if text not in self.controls]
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

    def running_text(self) -> RunningText:
        if self._decoder_prefix is not None:
            raise InputError(
                "An encoder-decoder model cannot learn or score a text on its own. Give prompts and answers, or "
                "choose a decoder-only model."
            )
        return RunningText(self._codec, self.tokenizer.bos_token_id, self._known_stops[0])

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
        self._reader = AnswerReader(self._answers, self.stop_texts, encoder_decoder=encoder_decoder)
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
