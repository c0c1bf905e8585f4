"""Ollama's Go template for a renderer, learnt from what the renderer makes of sample chats.

A message's place is its role, whether the chat has a system message, and whether it is the first or the last. Each
place gets the text that leads up to its message there.
"""

import re
from collections.abc import Iterator
from itertools import product

from tutelage.export.prompts import prompt_text
from tutelage.render import Renderer

Place = tuple[bool, ...]  # the answers to _QUESTIONS
_QUESTIONS = ('eq .Role "assistant"', "$system", "$first", "$last")
# The white space around a sample shows what the template trims.
_SAMPLE, _FOUND = "\tprobe{}\t ", re.compile(r"(\t?)probe([S\d])(\t ?|)")
_END = "(len (slice $text 1))"
_TRIM = "{{{{ range len $text }}}}{{{{ if gt (index $text {}) 32 }}}}{{{{ break }}}}{{{{ end }}}}{}{{{{ end }}}}"
_DROP_FIRST, _DROP_LAST = "{{ $text = slice $text 1 }}", f"{{{{ $text = slice $text 0 {_END} }}}}"
_LEFT = {"\t": "", "": _TRIM.format(0, _DROP_FIRST)}
_RIGHT = {
    "\t ": "",
    "\t": f"{{{{ if $text }}}}{{{{ if eq (index $text {_END}) 32 }}}}{_DROP_LAST}{{{{ end }}}}{{{{ end }}}}",
    "": _TRIM.format(_END, _DROP_LAST),
}


def go_template(renderer: Renderer, added_start: str, default_system: str | None) -> str | None:
    """None if a message's text depends on more than its place. Ollama itself writes `added_start`."""
    places: dict[Place, str] = {}
    for has_system, count in product((False, True), (1, 3, 5, 7)):
        chat = [{"role": ("user", "assistant")[at % 2], "content": _SAMPLE.format(at)} for at in range(count)]
        system = [{"role": "system", "content": _SAMPLE.format("S")}] * has_system
        pieces = list(_pieces(prompt_text(renderer, system + chat).removeprefix(added_start)))
        if [at for at, _ in pieces] != [*range(count), None]:
            return None
        for at, (_, code) in enumerate(pieces[:-1]):
            is_last = at == count - 1
            code += pieces[-1][1] * is_last
            # A final answer is one to go on with.
            for last in (False, True) if at % 2 else (is_last,):
                if places.setdefault((at % 2 == 1, has_system, at == 0, last), code) != code:
                    return None
    chosen = f"or .System {_quoted(default_system)}" if default_system else ".System"
    return (
        f"{{{{- $system := {chosen} }}}}{{{{ $first := true }}}}\n"
        '{{- range $at, $_ := .Messages }}{{ if ne .Role "system" }}\n'
        "{{- $last := eq (len (slice $.Messages $at)) 1 }}\n"
        f"{_choice(places, ())}\n"
        "{{- $first = false }}{{ end }}{{ end }}"
    ).replace("}}\n{{ ", "}}\n{{- ")


def _pieces(prompt: str) -> Iterator[tuple[int | None, str]]:
    """Each message's number with the code for all since the one before, and then the code for the rest."""
    code, start = "", 0
    for found in _FOUND.finditer(prompt):
        left, name, right = found.groups()
        value, trimming = "$system" if name == "S" else ".Content", _LEFT[left] + _RIGHT[right]
        code += _literal(prompt[start : found.start()])
        code += f"{{{{ $text := {value} }}}}{trimming}{{{{ $text }}}}" if trimming else f"{{{{ {value} }}}}"
        start = found.end()
        if name != "S":
            yield int(name), code
            code = ""
    yield None, code + _literal(prompt[start:])


def _choice(places: dict[Place, str], answers: Place) -> str:
    """Asks only the questions that make a difference."""
    codes = {code for place, code in places.items() if place[: len(answers)] == answers}
    if len(codes) < 2:
        return "".join(codes)
    yes, no = (_choice(places, (*answers, answer)) for answer in (True, False))
    if yes == no or not yes:
        return no
    return f"{{{{ if {_QUESTIONS[len(answers)]} }}}}\n{yes}\n{{{{ else }}}}\n{no}\n{{{{ end }}}}"


def _literal(text: str) -> str:
    return f"{{{{ {_quoted(text)} }}}}" if text else ""


def _quoted(text: str) -> str:
    """A Go string on one line and without inner quotes, either of which could end the Modelfile's."""

    def escaped(letter: str) -> str:
        is_plain = letter.isprintable() and letter not in '"\\{}'
        return letter if is_plain else r"\n" if letter == "\n" else f"\\U{ord(letter):08x}"

    return f'"{"".join(map(escaped, text))}"'
