"""Templates that write tool calls in each known form, and renderers for them."""

from functools import cache

from render.chats import assistant, user
from tiny import byte_tokenizer

from tutelage.render import Renderer

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
OFFERED = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": PROPERTIES}}}
    for name in ("weather", "web.search-2")
]

_VALUE = "{{ value if value is string else value | tojson }}"
_EACH = "{% for c in m.tool_calls %}{% set f = c.function %}"
_ARGUMENTS = "{% for key, value in f.arguments | items %}"
FORMS = {
    "list": '[CALLS] [{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}{{ ", " if not loop.last }}'
    "{% endfor %}]",
    "named": _EACH + "[CALLS]{{ f.name }}[ID]{{ c.id + '' }}[WITH]{{ f.arguments | tojson }}{% endfor %}",
    "wrapped": "<all>" + _EACH + "<one>{{ f.name }}: {{ f.arguments | tojson }}</one>{% endfor %}</all>",
    "bare": "{% set f = m.tool_calls[0].function %}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    "parameters": f"{_EACH}<call>\n<to={{{{ f.name }}}}>\n{_ARGUMENTS}<set={{{{ key }}}}>\n{_VALUE}\n</set>\n"
    "{% endfor %}</to>\n</call>\n{% endfor %}",
    "pairs": f"{_EACH}<call>{{{{ f.name }}}}{_ARGUMENTS}<k>{{{{ key }}}}</k><v>{_VALUE}</v>"
    "{% endfor %}</call>{% endfor %}",
    "python": "<call>" + _EACH + "{{ f.name }}(" + _ARGUMENTS + "{{ key }}={{ value | tojson }},{% endfor %})"
    "{% endfor %}</call>",
}
KNOWN = ["folded", *(form for form in FORMS if form != "python")]


@cache
def calling_renderer(form):
    tokenizer = byte_tokenizer()
    if form == "folded":
        return Renderer(tokenizer, "chatml")  # Its control tokens are spelled out.
    tokenizer.add_tokens(["<|turn|>", "[CALLS]", "[WITH]"], special_tokens=True)
    tokenizer.chat_template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}"
        f"{{% if m.tool_calls %}}{FORMS[form]}{{% endif %}}</s>{{% endfor %}}"
        "{{ '<|turn|>assistant:' if add_generation_prompt }}"
    )
    return Renderer(tokenizer, "own")


def a_call(name="weather", /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def generation(renderer, content, **fields):
    """A prompt, and the tokens of a model that answers it with exactly this turn."""
    prompt = renderer.prompt([user("Hello")], OFFERED)
    [example] = renderer.examples([user("Hello"), assistant(content, **fields)], OFFERED, limit=99_999)
    return prompt, example.tokens[len(prompt.tokens) :]


def written(renderer, content, *calls):
    return renderer.answer(*generation(renderer, content, tool_calls=list(calls)))[0]
