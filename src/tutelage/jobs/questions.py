"""What a benchmark asks of each row, and what it withholds as the reference."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from tutelage.data import Conversation, Data, as_data
from tutelage.data.templates import find_column
from tutelage.data.values import RowError, as_text, is_blank, structured
from tutelage.errors import InputError, did_you_mean, located
from tutelage.jobs.splits import chosen_rows, read_like
from tutelage.options import BenchmarkOptions
from tutelage.progress import say
from tutelage.tasks import Task
from tutelage.tasks.maths import MATHS
from tutelage.tasks.maths.results import final_answer, reference_answer
from tutelage.tasks.maths.styles import STYLES, Shot, Style, own_shots

_ASKED = "asked by the function"
_SEPARATOR = "\n\n"


@dataclass
class Questions:
    data: Data
    options: BenchmarkOptions
    style: Style | None
    examples: list[Conversation]  # the user's shots
    built_in: list[Shot]

    @classmethod
    def of(cls, source: Any, options: BenchmarkOptions, is_maths: bool = False) -> "Questions":
        whole = _mapped(as_data(source), options)
        data, given = chosen_rows(whole, options), options.shots
        is_written_out = callable(options.prompt) or "{" in data.fields.get("prompt", "")
        style = STYLES[options.style or "cot"] if is_maths and (options.style or not is_written_out) else None
        if style and style.raw and (options.system or options.tools or len(next(data.prompts()).messages) > 1):
            raise InputError(
                f"style={options.style!r} uses no template, so it has no place for a system message, tools or earlier "
                "turns. Leave them out, or choose the style cot."
            )
        count = (style.shots if style else 0) if given is None else given
        if not isinstance(count, int):
            own = _mapped(read_like(given, as_data(source)), options)
            return cls(data, options, style, list(own.part("train").prompts()), [])
        if count < 0 or isinstance(count, bool):
            raise InputError(f"shots cannot be {count!r}. Give a number from 0, or rows.")
        if style and count <= len(own_shots()):
            if count:
                say(f"The {count} examples are Tutelage's own, model-written. For a paper's, give them as shots.")
            return cls(data, options, style, [], own_shots()[:count])
        examples = list(islice(whole.part("train").prompts(), count)) if count and whole.has_split("train") else []
        if len(examples) < count:
            raise InputError(
                f"{whole.data_name} has no train split of {count} rows to take shots from. Give them as rows."
            )
        return cls(data, options, style, examples, [])

    @property
    def stop(self) -> tuple[str, ...]:
        return self.style.stop if self.style else ()

    def asked(
        self,
        as_text: bool,
        solution: Callable[[Conversation], str] | None = None,
        ending: Callable[[Conversation], str] = lambda _: "",
    ) -> Iterator[Conversation]:
        """Examples are earlier turns of the chat or, `as_text`, paragraphs before the prompt. `ending` follows each."""
        solve = solution or (_worked if self.style else _solution)
        shots = self.built_in + [(_text_of(each) + ending(each), solve(each)) for each in self.examples]
        turns = [
            {"role": role, "content": text}
            for shot in shots
            for role, text in zip(("user", "assistant"), shot, strict=True)
        ]
        paragraphs = "".join(problem + spaced(problem, answer) + _SEPARATOR for problem, answer in shots)
        for chat in self.data.prompts():
            chat.row.pop(_ASKED, None)
            *earlier, last = chat.messages
            last = last | {"content": last["content"] + ending(chat)}
            if self.style:
                last = last | {"content": self.style.prompt(last["content"], shots)}
                chat.continued = self.style.raw
            elif as_text:
                last = last | {"content": paragraphs + last["content"]}
            else:
                start = sum(each["role"] == "system" for each in earlier[:1])
                earlier[start:start] = turns
            yield replace(chat, messages=[*earlier, last])


def spaced(prompt: str, answer: str) -> str:
    """An answer as it follows a prompt in running text."""
    return answer if prompt[-1:].isspace() or answer[:1].isspace() else f" {answer}"


def references_of(chat: Conversation, task: Task, columns: list[str] | None = None) -> list[str]:
    """Empty only where the answer is a tool call."""
    row = chat.row
    with located(chat.where):
        for name in columns or ():
            if not find_column(name, list(row)):
                raise InputError(f"references names {name!r}, which is no column.{did_you_mean(name, row)}")
        listed = [each for name in columns or () for each in listed_in(row[find_column(name, list(row)) or name])]
        if not columns:
            column = None if chat.is_mapped else find_column(task.answer_column or "", list(row))
            own = row[column] if task.answer_column and column and not is_blank(row[column]) else chat.reference
            listed = [", ".join(map(as_text, own)) if isinstance(own, list) else own]
            if is_blank(own) and (column := find_column("references", list(row))):
                listed = listed_in(row[column])
        texts = [as_text(each) for each in listed if not is_blank(each)]
        if not texts and not chat.tool_calls:
            raise InputError(f"there is no reference answer, which {task.name} needs. Name its column with response=.")
        for text in texts:
            if not text.isascii() and re.search("[\ud800-\udfff]", text):
                raise InputError("the answer is not valid Unicode: it holds half of a surrogate pair. Repair it.")
            task.check_reference(text)
    return texts


def listed_in(value: Any) -> list[Any]:
    """A spreadsheet's cell holds a list of texts as JSON."""
    with suppress(RowError):
        if isinstance(found := structured(value, ""), list) and all(isinstance(each, str) for each in found):
            return found
    return value if isinstance(value, list) else [value]


def _mapped(data: Data, options: BenchmarkOptions) -> Data:
    write = options.prompt
    if not callable(write):
        return data.with_fields(prompt=write) if write else data

    def with_prompt(row: dict[str, Any]) -> dict[str, Any]:
        try:
            return row | {_ASKED: write(dict(row))}
        except Exception as error:
            raise InputError(f"The prompt function raised {type(error).__name__}: {error}, on {row!r:.100}.") from error

    return data.transform(with_prompt).with_fields(prompt=_ASKED)


def _worked(chat: Conversation) -> str:
    """A solution that ends in a result, as the model's is to."""
    solution, (reference, *_) = _solution(chat), references_of(replace(chat, is_mapped=False), MATHS)
    return (
        solution
        if final_answer(solution)
        else rf"{solution} So the answer is $\boxed{{{reference_answer(reference)}}}$."
    )


def _text_of(chat: Conversation) -> str:
    if sum(each["role"] == "user" for each in chat.messages) > 1:
        raise InputError(f"{chat.where}: an example must be one prompt and its answer. Leave out the earlier turns.")
    return chat.messages[-1]["content"]


def _solution(chat: Conversation) -> str:
    if chat.reference is None:
        raise InputError(f"{chat.where}: this example has no answer. Fill it in, or leave it out of the shots.")
    return chat.reference
