"""Which column plays which part: the user's mapping first, then the names that common formats use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tutelage.data import templates
from tutelage.data.messages import messages_in, read_messages
from tutelage.data.tables import Row
from tutelage.data.templates import Template, find_column, listed
from tutelage.data.values import RowError, as_truth
from tutelage.errors import InputError

DataType = Literal["pretrain", "sft", "preference", "prompts"]

PREDICT = "predict"
PREDICT_CALLS = "predict_tool_calls"
# What inference adds to a row.
SAMPLED = (PREDICT, PREDICT_CALLS, "predict_reasoning", "predict_logprobs", "predict_error", "finish_reason", "logprob")
_CHATS = ("messages", "conversations", "conversation")
_ANSWERS_BY_PROMPT = {
    "instruction": ("output",),
    "prompt": ("completion", "response"),
    "question": ("answer",),
    "problem": ("solution",),
}
ANSWERS = [answer for answers in _ANSWERS_BY_PROMPT.values() for answer in answers]
USUAL_NAMES = frozenset({*_ANSWERS_BY_PROMPT, *ANSWERS, "chosen", "rejected"})
_CONTEXTS = ("context", "passage", "input")
_MEDIA = re.compile(r"(image|audio|video)(s|_url|_path)?", re.IGNORECASE)


@dataclass(slots=True)
class Layout:
    data_type: DataType = "prompts"
    shape: str = "instruction"
    parts: dict[str, Template] = field(default_factory=dict)  # by role: prompt, response, history, label, ...
    mapped: frozenset[str] = frozenset()  # the roles that the user chose
    unused: list[str] = field(default_factory=list)
    # Unused columns that must be empty, since leaving out their values would change what a row means.
    contexts: list[str] = field(default_factory=list)
    media: list[str] = field(default_factory=list)
    plain_columns: tuple[str, str | None, str] | None = None  # of the prompt, input and answer, if there is no more

    @property
    def distills(self) -> bool:
        return "response" in self.mapped and "response" in self.parts and PREDICT in self.parts["response"].columns


def how_to_map(columns: Sequence[str]) -> str:
    return (
        f"The columns are {listed(columns)}. Say which to use with prompt= and response= (--prompt and --response in "
        'a command), each a column\'s name or a template such as "Summarize: {column}". For plain text, use text=.'
    )


def work_out(columns: Sequence[str], fields: dict[str, str], declared: DataType | None, sample: list[Row]) -> Layout:
    """`sample` is the first rows, for the shapes that differ only in their values."""
    if "text" in fields and len(fields) > 1:
        raise InputError("text= is for plain text, and goes with no other field. Use either it or prompt=.")
    if "response" in fields and fields.keys() & {"chosen", "rejected"}:
        raise InputError("response= names one answer, and chosen= with rejected= a pair. Use one or the other.")
    parts = {role: templates.parse(role, source, columns) for role, source in fields.items()}
    layout = Layout(parts=parts, mapped=frozenset(fields))
    _RoleFinder(layout, columns, declared, sample).complete()
    if "input" in fields and layout.shape == "chat":
        raise InputError("input= adds to a prompt that is text, and these prompts are chats. Leave it out.")
    if "label" in fields and layout.shape != "labelled":
        raise InputError("label= marks one answer as good or bad, and these rows do not read so. Leave it out.")
    if declared == "prompts" and layout.data_type != "pretrain":
        layout.data_type = declared
    elif declared == "sft" and layout.data_type == "prompts":
        layout.data_type = declared  # each row's missing answer is then reported with its place
    elif declared not in (None, layout.data_type):
        raise InputError(
            f"data_type={declared!r} does not fit rows that read as {layout.data_type!r}. Leave it out, or map the "
            f"fields that it needs. The columns are {listed(columns)}."
        )
    return layout


class _RoleFinder:
    """Fills in the roles that the mapping left open."""

    def __init__(self, layout: Layout, columns: Sequence[str], declared: DataType | None, sample: list[Row]) -> None:
        self.layout, self.parts = layout, layout.parts
        self.columns, self.declared, self.sample = columns, declared, sample

    def complete(self) -> None:
        layout, parts = self.layout, self.parts
        if self.declared == "pretrain" and not parts:
            self.take("text", "text", "content")
        if "text" not in parts:
            self.find_prompt()
            self.find_answers()
        if not parts:
            self.take("text", "text", "content")
        if "text" in parts:
            layout.data_type, layout.shape = "pretrain", "text"
        elif "prompt" in parts or "chosen" in parts:
            self.take("system", "system", "system_prompt")
            self.take("history", "history")
            self.take("tools", "tools", "functions")
            self.refuse_leak()
        else:
            raise InputError(f"cannot tell which column is the prompt. {how_to_map(self.columns)}")
        layout.unused = self.free()
        layout.media = [column for column in layout.unused if self.holds_media(column)]
        if not layout.mapped & {"prompt", "text"}:
            layout.contexts = self.present(*_CONTEXTS)
        whole = {role: part.column for role, part in parts.items() if part.column}
        is_plain = parts.keys() == whole.keys() and whole.keys() - {"input"} == {"prompt", "response"}
        if is_plain and layout.shape == "instruction" and not (layout.distills or layout.media or layout.contexts):
            layout.plain_columns = whole["prompt"], whole.get("input"), whole["response"]

    def free(self) -> list[str]:
        taken = {column for part in self.parts.values() for column in part.columns}
        return [column for column in self.columns if column not in taken]

    def present(self, *names: str) -> list[str]:
        free = self.free()
        return [column for name in names if (column := find_column(name, free))]

    def take(self, role: str, *names: str) -> bool:
        if role not in self.parts and (found := self.present(*names)):
            self.parts[role] = Template((found[0],))
        return role in self.parts

    def take_only(self, role: str, *names: str) -> bool:
        if role not in self.parts and len(found := self.present(*names)) > 1:
            raise InputError(f"each of {listed(found)} could be the {role}. {how_to_map(self.columns)}")
        return self.take(role, *names)

    def prompt_name(self) -> str:
        columns = self.parts["prompt"].columns if "prompt" in self.parts else ()
        return next((name for name in (*_CHATS, *_ANSWERS_BY_PROMPT) if find_column(name, columns)), "")

    def find_prompt(self) -> None:
        if not self.take("prompt", *_CHATS):
            self.take_only("prompt", *_ANSWERS_BY_PROMPT)
        if "prompt" not in self.parts and self.input_stands_alone() and self.take("input", "input"):
            self.parts["prompt"] = self.parts.pop("input")
        if self.prompt_name() == "instruction" and "prompt" not in self.layout.mapped:
            self.take("input", "input")
        # Under a mapping, a column called "conversation" may as well be a transcript to summarize.
        if "prompt" in self.layout.mapped:
            is_chat = any(_safely(messages_in, value) for value in self.values("prompt"))
        else:
            is_chat = self.prompt_name() in _CHATS
        if is_chat:
            self.layout.shape = "chat"

    def input_stands_alone(self) -> bool:
        """Alpaca's rows may lack `instruction`. Beside an unknown column, `input` may as well be that one's context."""
        if self.present("text", "content", "chosen"):
            return False
        known = self.present("input", "output", "system", "id", *SAMPLED)
        return (
            bool(self.parts.keys() & {"input", "history"})
            or bool(self.present("history"))
            or len(known) == len(self.free())
        )

    def find_answers(self) -> None:
        layout, parts = self.layout, self.parts
        if "response" not in parts and (layout.mapped & {"chosen", "rejected"} or self.present("chosen", "rejected")):
            if not (self.take("chosen", "chosen") and self.take("rejected", "rejected")):
                raise InputError(f"a pair needs both chosen= and rejected=. The columns are {listed(self.columns)}.")
            layout.data_type, layout.shape = "preference", "pair"
        elif "prompt" not in parts:
            return
        elif "response" not in parts and len(self.present("responses", "ranking")) == 2:
            self.take("responses", "responses")
            self.take("ranking", "ranking")
            layout.data_type, layout.shape = "preference", "ranking"
        elif self.find_response() or self.chats_end_in_answers():
            layout.data_type = "sft"
            if self.outputs_are_pairs():
                parts["pair"] = parts.pop("response")
                layout.data_type, layout.shape = "preference", "pair"
            elif self.declared != "sft" and not layout.distills and self.find_label():
                layout.data_type, layout.shape = "preference", "labelled"

    def find_response(self) -> bool:
        if self.layout.shape == "chat" and self.chats_end_in_answers():
            return "response" in self.parts
        usual = _ANSWERS_BY_PROMPT.get(self.prompt_name(), ())
        return self.take_only("response", *usual) or self.take_only("response", *ANSWERS)

    def find_label(self) -> bool:
        labels = [row.get(column) for column in self.present("label") for row in self.sample]
        is_verdict = self.declared == "preference" or any(as_truth(label) is not None for label in labels)
        return self.take("label", "kto_tag") or (is_verdict and self.take("label", "label"))

    def values(self, role: str) -> list[Any]:
        return [self.parts[role].value(row) for row in self.sample]

    def chats_end_in_answers(self) -> bool:
        if self.layout.shape != "chat":
            return False
        chats = (_safely(read_messages, value) for value in self.values("prompt"))
        return any(chat and chat[-1]["role"] == "assistant" for chat in chats)

    def outputs_are_pairs(self) -> bool:
        if "response" in self.layout.mapped:
            if self.declared != "preference" or self.layout.distills or self.present("label", "kto_tag"):
                return False
        elif str(self.parts.get("response")).casefold() != "'output'":
            return False
        return all(isinstance(value, list) and not _safely(messages_in, value) for value in self.values("response")[:1])

    def holds_media(self, column: str) -> bool:
        value = self.sample[0].get(column) if self.sample else None
        is_encoded = isinstance(value, dict) and value.keys() == {"bytes", "path"}
        return bool(_MEDIA.fullmatch(column.strip())) or is_encoded or type(value).__module__.startswith("PIL.")

    def refuse_leak(self) -> None:
        shown = {column for role in ("prompt", "system") if role in self.parts for column in self.parts[role].columns}
        usual = {column for name in ANSWERS if (column := find_column(name, self.columns))}
        answers = [set(self.parts[role].columns) for role in ("response", "chosen", "rejected") if role in self.parts]
        leaked = [column for answer in answers if answer <= shown for column in answer]
        if not self.layout.mapped & {"response", "chosen"}:
            leaked += usual & shown
        # Even beside a mapped answer, as with a worked solution, \boxed{answer} is meant as an instruction.
        for part in (self.parts[role] for role in ("prompt", "system") if role in self.parts):
            pairs = zip(part.literals, part.columns, strict=False)
            leaked += [column for before, column in pairs if before.endswith("\\boxed") and column in usual]
        if leaked:
            raise InputError(
                f"the prompt would show the reference answer, since {{{min(leaked)}}} is replaced by that column. "
                "Take it out (for LaTeX, write \\boxed{}), or name another column as the answer with response=."
            )


def _safely(read: Any, value: Any) -> Any:
    """A broken row is reported when it is used, with its place; here it only gives no evidence."""
    try:
        return read(value)
    except RowError:
        return None
