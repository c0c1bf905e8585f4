"""A row as a dialogue that one model carries on from both sides."""

from dataclasses import replace

from tutelage.data.distillation import one_row_per_answer
from tutelage.data.examples import has_prediction, read_example, read_prompt
from tutelage.data.layout import PREDICT, PREDICT_CALLS, SAMPLED, Layout
from tutelage.data.messages import Message, read_messages
from tutelage.data.tables import Row
from tutelage.data.values import RowError, as_text, is_blank

ASKING = "You are the user. Ask one follow-up question."
ANSWERING = "You are the assistant. Reply clearly."
OPENING = "How can I help?"

_LASTING = ("system", "history", "tools")


def chat_of(layout: Layout, row: Row) -> list[Message]:
    """Every message of the row. A model's answer comes before the row's own."""
    if "text" in layout.parts:
        raise RowError("this is plain text, not a dialogue. Name the prompt's column with prompt=.")
    has_turn = any(not is_blank(part.value(row)) for role, part in layout.parts.items() if role not in _LASTING)
    if "history" in layout.parts and not has_turn and not has_prediction(row):
        earlier = {role: part for role, part in layout.parts.items() if role in _LASTING}
        return read_example(replace(layout, parts=earlier, shape="chat", plain_columns=None), row)["messages"]
    if not has_prediction(row):
        example = read_example(layout, row)
        if "ranking" in example:
            example["chosen"] = [{"role": "assistant", "content": example["responses"][example["ranking"][0]]}]
        messages = example["messages"] + example.get("chosen", [])
        return messages if messages[-1]["content"] or "tool_calls" in messages[-1] else messages[:-1]
    if one_row_per_answer(row, (PREDICT,))[0] is not row:
        raise RowError(f"{PREDICT!r} holds several answers. Make a row of each with with_fields(response='predict').")
    answer = {"role": "assistant", "content": as_text(row.get(PREDICT)), "tool_calls": row.get(PREDICT_CALLS)}
    return read_prompt(layout, row)["messages"] + read_messages([answer])


def column_for(layout: Layout, role: str, usual: str) -> str:
    """The role's own column, if the user has named one."""
    part = layout.parts.get(role)
    is_own = role in _LASTING or (role in layout.mapped and layout.shape != "chat")
    return part.column if part and part.column and is_own else usual


def _taken_apart(layout: Layout, row: Row) -> tuple[Row, list[str]]:
    """The row without its current turn, and what the two sides have said in turn."""
    messages = chat_of(layout, row)
    spent = {column for role, part in layout.parts.items() if role not in _LASTING for column in part.columns}
    spent -= {column for role in _LASTING if role in layout.parts for column in layout.parts[role].columns}
    rest = {column: value for column, value in row.items() if column not in spent and column not in SAMPLED}
    if messages and messages[0]["role"] == "system":
        rest[column_for(layout, "system", "system")] = messages.pop(0)["content"]
    for index, message in enumerate(messages):
        if message["role"] != ("user", "assistant")[index % 2] or "tool_calls" in message:
            raise RowError("a history holds only the user and the assistant in turn, with no tools. Leave the row out.")
    if len(messages) % 2 or not messages:
        raise RowError("the prompt has no answer yet. Run inference first, or leave the row out with transform.")
    return rest, [message["content"] for message in messages]


def _with_history(layout: Layout, row: Row, texts: list[str]) -> Row:
    return row | {column_for(layout, "history", "history"): [texts[at : at + 2] for at in range(0, len(texts), 2)]}


def moved_to_history(layout: Layout, row: Row) -> Row:
    return _with_history(layout, *_taken_apart(layout, row))


def switched(layout: Layout, row: Row, system: str, opening: str | None) -> Row:
    """The last answer as the next prompt. The sides change places by gaining an `opening`, or by losing it."""
    rest, texts = _taken_apart(layout, row)
    *earlier, prompt = texts[1:] if opening is None else [opening, *texts]
    current = {column_for(layout, "prompt", "instruction"): prompt, column_for(layout, "system", "system"): system}
    return _with_history(layout, rest, earlier) | current
