"""A compiled chat template, and the sample chats that reveal what it does."""

from collections.abc import Mapping, Sequence
from typing import Any

from tutelage.errors import InputError
from tutelage.render.codec import BREAK
from tutelage.render.messages import Message, Tools

QUESTION: Message = {"role": "user", "content": "Qprobe"}
ANSWER: Message = {"role": "assistant", "content": "Aprobe"}
FOLLOW_UP: Message = {"role": "user", "content": "Fprobe"}
SYSTEM: Message = {"role": "system", "content": "Sprobe"}
REASONED: Message = {**ANSWER, "reasoning_content": "Rprobe", "thinking": "Rprobe"}
TOOLS: list[dict[str, Any]] = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Tprobe",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "A word"}},
                "required": ["word"],
            },
        },
    }
]


def tool_chat() -> list[Message]:
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"word": "Cprobe"}}}
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Oprobe"}]


_ESCAPED_BREAK = ascii(BREAK)[1:-1]


class Template:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        # transformers' own sandbox and filters, so that a saved template behaves the same there.
        from jinja2 import TemplateSyntaxError
        from transformers.utils.chat_template_utils import _compile_jinja_template

        self.source = source
        self.variables = {"documents": None, **variables}
        try:
            self._compiled = _compile_jinja_template(source)
        except TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid Jinja: {error.message} (line {error.lineno})") from error
        self._compiled.globals = dict(self._compiled.globals)  # each rendering copies them, slowly from a ChainMap

    def render(self, messages: Sequence[Message], tools: Tools = None, *, ask: bool) -> str:
        """The chat's text. With `ask`, it ends where the assistant is to go on."""
        simple = not tools and _is_simple(messages)  # lets fold.jinja skip its work
        try:
            text = self._compiled.render(
                self.variables, messages=messages, tools=tools, add_generation_prompt=ask, simple_chat=simple
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"The chat template cannot render this chat: {error}") from error
        return text.replace(_ESCAPED_BREAK, BREAK)  # as `repr` and ASCII JSON write it

    def probe(self, messages: Sequence[Message], tools: Tools = None, *, ask: bool = False) -> str:
        """Like `render`, but empty if the template refuses the chat."""
        try:
            return self.render(messages, tools, ask=ask)
        except InputError:
            return ""

    def shows_tool_chat(self, chat: Sequence[Message]) -> bool:
        text = self.probe(chat, TOOLS, ask=True)
        return all(word in text for word in ("Tprobe", "Cprobe", "Oprobe"))


def _is_simple(messages: Sequence[Message]) -> bool:
    for index, message in enumerate(messages):
        if len(message) > 2 or message["role"] == "tool" or (index and message["role"] == "system"):
            return False
    return True
