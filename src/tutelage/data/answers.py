"""The answer that a row already has, to be scored."""

from tutelage.data.distillation import one_row_per_answer
from tutelage.data.examples import Example, read_example
from tutelage.data.layout import PREDICT, PREDICT_CALLS, Layout
from tutelage.data.messages import Message, read_messages
from tutelage.data.tables import Row
from tutelage.data.values import RowError

Answers = Message | list[Message] | None


def _prefers_predict(layout: Layout) -> bool:
    """A model's answer comes before the data's own, unless the user has named the answer's column."""
    return PREDICT in layout.unused and not layout.mapped & {"response", "chosen", "text"}


def notice(layout: Layout) -> str | None:
    """Says what is scored, where that may be a surprise."""
    if _prefers_predict(layout):
        return None if layout.data_type == "prompts" else f"Scoring the model's answers in {PREDICT!r}, not the data's."
    if layout.data_type == "prompts":
        return "These rows are only prompts, so those are scored. To score answers, name their column with response=."
    return f"Scoring the mapped column, not the model's answers in {PREDICT!r}." if PREDICT in layout.unused else None


def read_answered(layout: Layout, row: Row) -> Example:
    """The row in normal form, with its final turn moved to `answers`."""
    example = read_example(layout, row)
    messages = [*example.get("messages", ()), *example.get("chosen", ())]
    answers: Answers = None
    if "ranking" in example:
        answers = {"role": "assistant", "content": example["responses"][example["ranking"][0]]}
    elif messages and messages[-1]["role"] == "assistant":
        answers = messages.pop()
    has_answers = layout.data_type != "prompts" or _prefers_predict(layout)
    if _prefers_predict(layout) and row.get(PREDICT) is not None:
        answers = _predicted(row)
    if "text" not in example and (not messages or (answers is None and has_answers)):
        raise RowError(f"there is no {'answer to score' if messages else 'prompt'}. Fill it in, or leave the row out.")
    return example | {"messages": messages, "answers": answers if has_answers else None}


def _predicted(row: Row) -> Answers:
    columns = {"content": PREDICT, "reasoning_content": "predict_reasoning", "tool_calls": PREDICT_CALLS}
    if row[PREDICT] == []:
        raise RowError(f"{PREDICT!r} lists no answers. Fill it in, or leave the row out.")
    spread = one_row_per_answer(row, tuple(columns.values()))
    turns = read_messages([{"role": "assistant"} | {key: each.get(columns[key]) for key in columns} for each in spread])
    return turns[0] if spread[0] is row else turns
