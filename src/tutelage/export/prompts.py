"""The text of a renderer's prompts, and its template, for programs that render chats themselves."""

import re

from tutelage.render import Renderer
from tutelage.render.assembly import assignment
from tutelage.render.messages import Message

# llama.cpp's Jinja cannot filter a message's keys, as fold.jinja does, so there the ones to keep are named.
_FILTERED_MESSAGE = re.compile(r"dict\(message \| items \| rejectattr\(0, .*?else fold\.text\)", re.DOTALL)
_CALLS, _THOUGHT = (f'(message["{key}"] and "{key}" not in folded_keys)' for key in ("tool_calls", "reasoning_content"))
_TEXT = '"role": ("user" if homeless else role), "content": fold.system ~ fold.text'
_NAMED_MESSAGE = (
    f'(message if role == "tool" or ({_CALLS} and {_THOUGHT})'
    f' else ({{{_TEXT}, "tool_calls": message["tool_calls"]}} if {_CALLS}'
    f' else ({{{_TEXT}, "reasoning_content": message["reasoning_content"]}} if {_THOUGHT} else {{{_TEXT}}})))'
)
# Nor can it map a filter over a list.
_MAPPED_TOOLS = 'tools | map("tojson") | join("\\n")'
_TOOL_LINES = (
    "{% macro tool_lines(listed) %}{% for tool in listed %}"
    '{{ tool | tojson }}{{ "" if loop.last else "\\n" }}{% endfor %}{% endmacro %}\n'
)


def prompt_text(renderer: Renderer, chat: list[Message]) -> str:
    return renderer._template.render(chat, ask=True)


def jinja_template(renderer: Renderer) -> str:
    """With its variables fixed, as llama.cpp passes values of its own for special tokens and `enable_thinking`."""
    source = _FILTERED_MESSAGE.sub(_NAMED_MESSAGE, renderer._template.source)
    # llama.cpp would take folded reasoning for a thinking mode, and let any answer think before following a schema.
    source = source.replace('"reasoning" in folded_parts', "false")
    if _MAPPED_TOOLS in source:
        source = _TOOL_LINES + source.replace(_MAPPED_TOOLS, "tool_lines(tools)")
    fixed = {"bos_token": "", "eos_token": ""} | renderer._template.variables
    return "".join(assignment(name, value) for name, value in fixed.items() if name in source) + source + "\n"
