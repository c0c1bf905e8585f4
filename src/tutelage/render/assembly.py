"""Completes a template with all that the renderer adds to it.

The additions are Jinja too, so the template saved with a model gives the same text in any program that reads it.
"""

import json
from collections.abc import Mapping
from typing import Any

from tutelage.errors import InputError
from tutelage.render.codec import Codec
from tutelage.render.kinds import packaged
from tutelage.render.messages import number_calls
from tutelage.render.template import ANSWER, FOLLOW_UP, QUESTION, REASONED, SYSTEM, Template, tool_chat

RESERVED = ("messages", "tools", "add_generation_prompt")


def with_folding(template: Template) -> Template:
    """Have the parts of a chat that `template` ignores or refuses written into the messages' text."""
    thinking = Template(template.source, {**template.variables, "enable_thinking": True})
    numbered = tool_chat()
    number_calls(numbered)
    shown = {
        "system": "Sprobe" in template.probe([SYSTEM, QUESTION], ask=True),
        "later system": "Sprobe" in template.probe([QUESTION, ANSWER, SYSTEM, FOLLOW_UP], ask=True),
        "tools": template.shows_tool_chat(numbered),
        "reasoning": "Rprobe" in thinking.probe([QUESTION, REASONED]),
    }
    missing = [part for part, is_shown in shown.items() if not is_shown]
    if not missing or "folded_parts" in template.source:
        return template
    return Template(assignment("folded_parts", missing) + packaged("fold") + "\n" + template.source, template.variables)


def with_usual_tokens(template: Template, codec: Codec, *, suffix: bool) -> Template:
    """Add the BOS (and with `suffix` the EOS) that the tokenizer puts around any text, unless it is there already."""
    source, text = template.source, template.render([QUESTION], ask=True)
    before, after = codec.decode(codec.usual_prefix), codec.decode(codec.usual_suffix)
    if not text.startswith(before):
        # SentencePiece gives a text's first word a space, but not always a word that follows a token.
        usual = codec.usual_prefix + codec.encode("a")
        if codec.encode(before + " a") == usual != codec.encode(before + "a") and not codec.control_pattern.match(text):
            before += " "
        source = "{{ " + _literal(before) + " }}{# the tokenizer's own start #}\n" + source
    if suffix and not text.endswith(after):
        source += "{{ " + _literal(after) + " }}"
    return Template(source, template.variables)


def with_defaults(template: Template, defaults: Mapping[str, Any]) -> Template:
    """Make `defaults` the values of the variables that a caller leaves out."""
    lines = ""
    for name, value in sorted(defaults.items()):
        if name in RESERVED or not name.isidentifier():
            raise InputError(f"template_kwargs cannot set {name!r}.")
        # Special tokens are always passed, so a default would never apply.
        line = assignment(name, value)
        lines += line if name.endswith("_token") else f"{{% if {name} is not defined %}}{line[:-1]}{{% endif %}}\n"
    if template.source.startswith(lines):
        return template
    return Template(lines + template.source, template.variables)


def assignment(name: str, value: Any) -> str:
    return f"{{% set {name} = {_literal(value)} %}}\n"


def _literal(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, str | int | float):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    raise InputError(f"template_kwargs are saved with the model, so they must be JSON values, not {value!r}.")
