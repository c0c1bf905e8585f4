"""How a template writes an assistant's turn: where it starts and ends, and how reasoning is set off."""

from collections.abc import Sequence

from tutelage.errors import InputError
from tutelage.render.codec import Codec, shared_length
from tutelage.render.messages import Message, Tools, number_calls, reasoning_and_content
from tutelage.render.template import ANSWER, FOLLOW_UP, QUESTION, REASONED, TOOLS, Template, tool_chat


class AnswerFormat:
    """`known_stops` are the ids that the model stops at; the first serves if the template writes no end token."""

    def __init__(self, template: Template, codec: Codec, known_stops: Sequence[int]) -> None:
        self._template, self._codec = template, codec
        self._asked = template.render([QUESTION], ask=True)
        self._header, found, tail = template.render([QUESTION, ANSWER], ask=False).partition("Aprobe")
        if not found:
            raise InputError("The chat template does not write the assistant's messages.")
        self.opening, self.closing = self._reasoning_tags()

        chat = tool_chat()
        number_calls(chat)
        call = template.probe(chat[:2], TOOLS).partition("Cprobe")[2]
        end_id = self._find_end(tail, known_stops)
        self.stop_ids = list(dict.fromkeys([end_id, *self._find_call_end(call, [end_id, *known_stops]), *known_stops]))
        self._ends = {text: id_ for id_ in self.stop_ids for text, control in codec.controls.items() if control == id_}

        # What the template writes around an answer is not part of its text.
        turn = self._text_and_end([QUESTION], ANSWER, None, self._asked)[0]
        self._before_content, _, self._after_content = turn.partition("Aprobe")
        written = codec.decode(self.encode([QUESTION], ANSWER, None, self._asked)[:-1], continues=True)
        self.lead, _, self.trail = written.partition("Aprobe") if "Aprobe" in written else ("", "", "")
        calling = template.probe(chat[:2]).partition("Qprobe")[2][len(self._asked.partition("Qprobe")[2]) :]
        markup = codec.control_pattern.findall(" ".join([written, calling, self.opening, self.closing]))
        self._hidden_ids = codec.special_ids - {codec.controls[text] for text in markup}

    def encode(self, context: Sequence[Message], message: Message, tools: Tools, prompt: str) -> list[int]:
        """The tokens that answer `prompt`, the text of `context`, with `message`; the last is the end token."""
        text, end_id = self._text_and_end(context, message, tools, prompt)
        return [*self._codec.encode_after(prompt, text), end_id]

    def encode_alone(self, message: Message) -> list[int]:
        """The tokens of `message` as a text of its own, as a decoder writes it for an encoder."""
        text, end_id = self._text_and_end([QUESTION], message, None, self._asked)
        return [*self._codec.encode(text), end_id]

    def encode_unended(
        self, context: Sequence[Message], content: str, tools: Tools, prompt: str
    ) -> tuple[list[int], list[int]]:
        """Like `encode` up to the end of `content`: the tokens that the template puts before it, and its own."""
        message = {"role": "assistant", "content": content}
        text = self._text_and_end(context, message, tools, prompt)[0].removesuffix(self._after_content)
        ids = self._codec.encode_after(prompt, text)
        # A space belongs to the word after it, even where a tokenizer keeps the two apart.
        before = "" if reasoning_and_content(message)[0] else self._before_content.rstrip(" ")
        if text.rstrip(" ") == before and not text.endswith(content):
            return ids, []  # The template strips white space, and there was nothing else.
        shared = shared_length(ids, self._codec.encode_after(prompt, before)) if before else 0
        return ids[:shared], ids[shared:]

    def _text_and_end(self, context: Sequence[Message], message: Message, tools: Tools, prompt: str) -> tuple[str, int]:
        reasoning = reasoning_and_content(message)[0]
        if reasoning and prompt.rstrip().endswith(self.closing):
            raise InputError(
                "The answer has reasoning, but the template's thinking mode is off. "
                'Set template_kwargs={"enable_thinking": True}, or remove the reasoning.'
            )
        whole = self._template.render([*context, message], tools, ask=False)
        text = whole[len(prompt) :]
        if not whole.startswith(prompt) or reasoning not in text:
            text = self._rebuilt(message, prompt)
        for end, id_ in self._ends.items():
            if end in text:
                return text.rpartition(end)[0], id_
        return text.rstrip("\n"), self.stop_ids[0]

    def opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def decode(self, ids: Sequence[int], *, continues: bool) -> str:
        """The text of generated tokens, up to the first that stops."""
        end = next((index for index, id_ in enumerate(ids) if id_ in self.stop_ids), len(ids))
        return self._codec.decode([id_ for id_ in ids[:end] if id_ not in self._hidden_ids], continues=continues)

    def split(self, text: str, *, in_reasoning: bool) -> tuple[str, str | None]:
        """Split generated text into the answer and its reasoning."""
        if not in_reasoning and not text.lstrip().startswith(self.opening):
            return text, None
        reasoning, _, answer = text.lstrip().removeprefix(self.opening).partition(self.closing)
        return answer.lstrip("\n"), reasoning.strip() or None

    def _rebuilt(self, message: Message, prompt: str) -> str:
        """The answer's text, for templates whose finished chat does not continue their own prompt."""
        reasoning, content = reasoning_and_content(message)
        alone = self._template.render([QUESTION, message], ask=False)
        if alone.startswith(self._asked) and reasoning in alone[len(self._asked) :]:
            return alone[len(self._asked) :]  # Only earlier messages changed, such as where the system text goes.
        bare = {key: value for key, value in message.items() if key not in ("reasoning_content", "thinking")}
        alone = self._template.render([QUESTION, {**bare, "content": content}], ask=False)
        text = alone[shared_length(alone, self._header) :]
        if self.opens_reasoning(prompt):
            return f"{reasoning}\n{self.closing}\n\n{text}"
        return f"{self.opening}\n{reasoning}\n{self.closing}\n\n{text}" if reasoning else text

    def _reasoning_tags(self) -> tuple[str, str]:
        before, _, after = self._template.probe([QUESTION, REASONED]).partition("Rprobe")
        opening, closing = before[len(self._asked) :].strip(), after.partition("Aprobe")[0].strip()
        if before.startswith(self._asked) and opening and closing and "</think>" not in closing:
            return opening, closing
        return "<think>", "</think>"

    def _find_end(self, tail: str, known_stops: Sequence[int]) -> int:
        if written := self._control_ids(tail.strip().partition("\n")[0]) or self._control_ids(tail):
            return next((id_ for id_ in written if id_ in known_stops), written[0])
        # Some templates end a turn only by starting the next.
        between = self._template.probe([QUESTION, ANSWER, FOLLOW_UP]).partition("Aprobe")[2].partition("Fprobe")[0]
        return next((id_ for id_ in self._control_ids(between) if id_ in known_stops), known_stops[0])

    def _find_call_end(self, tail: str, stops: Sequence[int]) -> list[int]:
        written = [id_ for id_ in self._control_ids(tail) if id_ in self._codec.special_ids]
        return [] if set(written) & set(stops) else written[-1:]

    def _control_ids(self, text: str) -> list[int]:
        return [self._codec.controls[token] for token in self._codec.control_pattern.findall(text)]
