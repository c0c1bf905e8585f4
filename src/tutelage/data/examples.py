"""One row in normal form: `text`, or `messages` with any `tools` and the fields of a preference."""

from dataclasses import dataclass
from typing import Any

from tutelage.data.layout import PREDICT, PREDICT_CALLS, Layout
from tutelage.data.messages import TEXT_ONLY, Message, messages_in, read_messages, read_tools
from tutelage.data.tables import Row
from tutelage.data.values import RowError, as_list, as_text, as_truth, is_blank, to_canonical_json

Example = dict[str, Any]

_DROP_IT = "Fill it in, or leave the row out (Data.transform drops a row for which its function returns None)."


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    reference: str | None  # the answer that was withheld from `messages`
    row: Row
    where: str
    tool_calls: list[dict[str, Any]] | None = None  # those of the withheld answer
    continued: bool = False  # its one message is a text to continue, with no template
    answers: list[list[Message]] | None = None  # of a preference, the best first
    labels: list[bool] | None = None  # whether each of those is a good one, where that is known
    is_mapped: bool = False  # the user has named the reference's column


def read_example(layout: Layout, row: Row) -> Example:
    """The row as it stands: its answer may be empty or missing."""
    return _plain_exchange(layout, row) or _read_parts(layout, row)


def _read_parts(layout: Layout, row: Row) -> Example:
    parts = layout.parts
    if layout.media or layout.contexts:
        _refuse_dropped_values(layout, row)
    if "text" in parts:
        return {"text": _text(layout, "text", parts["text"].value(row))}
    messages = _prompt(layout, row) if "prompt" in parts else []
    example: Example = {"messages": messages}
    if "response" in parts:
        _add_response(layout, row, messages)
    if "reasoning" in parts and _ends_in_answer(messages) and not is_blank(reasoning := parts["reasoning"].value(row)):
        messages[-1]["reasoning_content"] = as_text(reasoning)
    if layout.shape == "pair":
        example |= _pair(layout, row, messages)
    elif layout.shape == "ranking":
        example |= _ranking(layout, row)
    elif layout.shape == "labelled":
        example["label"] = _label(layout, row)
    if "history" in parts:
        _add_history(parts["history"].value(row), example["messages"])
    if "system" in parts and not is_blank(system := parts["system"].value(row)):
        _add_system(as_text(system), example["messages"], replace="system" in layout.mapped)
    if "tools" in parts and (tools := read_tools(parts["tools"].value(row))):
        example["tools"] = tools
    return example


def read_complete(layout: Layout, row: Row) -> Example:
    """The row with all that its type of data needs."""
    if plain := _plain_exchange(layout, row):
        return plain
    example = _read_parts(layout, row)
    if layout.data_type == "sft" or layout.shape == "labelled":
        _require_answers(layout, example["messages"])
    elif layout.data_type == "prompts" and _ends_in_answer(messages := example["messages"]) and _is_empty(messages[-1]):
        messages.pop()
    return example


def has_prediction(row: Row) -> bool:
    return not is_blank(row.get(PREDICT)) or _predicted_calls(row) is not None


def read_for_training(layout: Layout, row: Row) -> Example:
    if PREDICT in layout.unused and layout.data_type == "sft" and has_prediction(row):
        role = "response" if "response" in layout.parts else "prompt"  # a chat holds its own answer
        if role not in layout.mapped:
            raise RowError(
                f"there is both an answer and a model's 'predict'. Say which to train on, with with_fields({role}="
                f"{layout.parts[role]}) or with_fields(response='predict'); in a command, --{role} or --response."
            )
    return read_complete(layout, row)


def read_prompt(layout: Layout, row: Row) -> Example:
    """The row without its final answer, which becomes `reference`."""
    example = read_example(layout, row)
    messages, reference, calls = example["messages"], None, None
    if "chosen" in example:
        reference, calls = example["chosen"][-1]["content"], example["chosen"][-1].get("tool_calls")
    elif "ranking" in example:
        reference = example["responses"][example["ranking"][0]]
    elif _ends_in_answer(messages):
        answer = messages.pop()
        if example.get("label", True):  # an answer marked as bad is nothing to grade against
            reference, calls = answer["content"], answer.get("tool_calls")
    if not messages:
        raise RowError(f"there is an answer but no prompt. {_DROP_IT}")
    return {
        "messages": messages,
        "tools": example.get("tools"),
        "reference": None if is_blank(reference) else reference,
        "tool_calls": calls,
    }


def read_preference(layout: Layout, row: Row) -> Example:
    """The row's prompt, with its `answers` and their `labels`."""
    example = read_complete(layout, row)
    if "chosen" in example:
        return example | {"answers": [example["chosen"], example["rejected"]], "labels": [True, False]}
    if "ranking" in example:
        texts = [example["responses"][index] for index in example["ranking"]]
        if len(set(texts)) < len(texts):
            raise RowError("two of the ranked responses are the same. Take one of them out, or leave the row out.")
        return example | {"answers": [[{"role": "assistant", "content": text}] for text in texts]}
    if not _ends_in_answer(example["messages"]):
        raise RowError(f"the chat does not end in the answer that its label is about. {_DROP_IT}")
    return example | {"answers": [[example["messages"].pop()]], "labels": [example["label"]]}


def prompt_key(layout: Layout | None, row: Row) -> int:
    """Equal, in one process, for rows with equal prompts. Where the prompt cannot be read, the row stands for it."""
    if layout:
        try:
            return measure(read_example(layout, row))[0]
        except RowError:
            pass
    return hash(to_canonical_json(row))


def measure(example: Example) -> tuple[int, int, int, int]:
    """Hashes of the prompt and of the whole example, then the lengths of the prompt and of its final answer."""
    if "text" in example:
        return (key := hash(example["text"])), key, len(example["text"]), 0
    key = prompt = length = answer_length = 0
    for message in example["messages"]:
        role, content = message["role"], message["content"]
        prompt, answer_length = key, len(content)
        key = hash((key, role, content) if len(message) == 2 else (key, to_canonical_json(message)))
        length += answer_length
    whole = key if len(example) == 1 else hash((key, to_canonical_json(example | {"messages": None})))
    if "chosen" in example:
        return key, whole, length, len(example["chosen"][-1]["content"])
    if "ranking" in example:
        return key, whole, length, len(example["responses"][example["ranking"][0]])
    if role == "assistant":
        return prompt or key, whole, length - answer_length, answer_length
    return key, whole, length, 0


def _refuse_dropped_values(layout: Layout, row: Row) -> None:
    for column in layout.media:
        if not is_blank(row.get(column)):
            raise RowError(f"{column!r} is not empty. {TEXT_ONLY}. If the text stands alone, delete that column.")
    for column in layout.contexts:
        if not is_blank(row.get(column)):
            role = "text" if layout.shape == "text" else "prompt"
            main = layout.parts[role].columns[0] if role in layout.parts else "..."
            raise RowError(
                f"the model would never see the column {column!r}. Include it, with {role}="
                f'"{{{column}}}\\n\\n{{{main}}}", or leave it out on purpose, with {role}="{main}" '
                f"(--{role} in a command)."
            )


def _predicted_calls(row: Row) -> Any:
    calls = row.get(PREDICT_CALLS)
    return None if is_blank(calls) or calls == "[]" else calls  # a CSV cell holds JSON text


def _ends_in_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _is_empty(message: Message) -> bool:
    return not message["content"].strip() and "tool_calls" not in message


def _require_answers(layout: Layout, messages: list[Message]) -> None:
    has_answer = False
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and message.get("weight") != 0:
            if _is_empty(message):
                is_response = "response" in layout.parts and index == len(messages) - 1
                place = layout.parts["response"] if is_response else f"message {index + 1}"
                raise RowError(f"the answer ({place}) is empty. {_DROP_IT}")
            has_answer = index > 0  # an opening greeting answers nothing
    if not has_answer:
        raise RowError(f"there is no answer to train on. {_DROP_IT}")


def _text(layout: Layout, role: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value):
        raise RowError(f"{layout.parts[role]} holds bytes. {TEXT_ONLY}.")
    # A list may be several answers or one answer in JSON, and only the user knows which.
    is_ambiguous = isinstance(value, list) or (isinstance(value, dict) and role != "response")
    if is_ambiguous and (role not in layout.mapped or (role == "response" and layout.distills)):
        raise RowError(
            f"{layout.parts[role]} holds {value!r:.60}, not one text. Pick the text out with Data.transform, or map "
            f"the column with {role}= to use it as JSON."
        )
    return as_text(value)


def _plain_exchange(layout: Layout, row: Row) -> Example | None:
    """A shortcut for the commonest row: a prompt and an answer in text that can be neither blank nor JSON."""
    if not layout.plain_columns:
        return None
    prompt, extra, response = layout.plain_columns
    question, more, answer = row.get(prompt), row.get(extra) if extra else "", row.get(response)
    if type(question) is not str or type(answer) is not str:
        return None
    if question.lstrip()[:1] in "[{" or answer.lstrip()[:1] in "[{":
        return None
    content = question if more == "" else _with_input(question, more)
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]}


def _with_input(text: str, extra: Any) -> str:
    if is_blank(extra):
        return text
    return f"{text}\n\n{as_text(extra)}" if text else as_text(extra)


def _prompt(layout: Layout, row: Row) -> list[Message]:
    parts = layout.parts
    value = parts["prompt"].value(row)
    if layout.shape == "chat":
        messages = read_messages(value)
    elif (found := messages_in(value)) is not None:
        messages = found
    else:
        text = _text(layout, "prompt", value)
        if "input" in parts:
            text = _with_input(text, parts["input"].value(row))
        messages = [] if is_blank(text) else [{"role": "user", "content": text}]
    if not messages:
        raise RowError(f"the prompt ({parts['prompt']}) is empty or missing. {_DROP_IT}")
    return messages


def _answer(layout: Layout, role: str, value: Any) -> list[Message]:
    is_sampled = role in layout.mapped and role == "response" and layout.distills
    found = None if is_sampled else messages_in(value)  # what a model wrote is text, however it looks
    return found or [{"role": "assistant", "content": value if type(value) is str else _text(layout, role, value)}]


def _add_response(layout: Layout, row: Row, messages: list[Message]) -> None:
    if _ends_in_answer(messages):
        if "response" not in layout.mapped:
            return
        messages.pop()
    answer = _answer(layout, "response", layout.parts["response"].value(row))
    if layout.mapped and layout.distills and (calls := _predicted_calls(row)):
        answer = read_messages([answer[0] | {"tool_calls": calls}])
    if answer[0]["role"] != "assistant":  # a whole chat, which repeats the prompt
        messages.clear()
    messages += answer


def _add_history(value: Any, messages: list[Message]) -> None:
    earlier = messages_in(value)
    if earlier is None:
        earlier = []
        for turn in as_list(value, "the history"):
            if not isinstance(turn, list | tuple) or len(turn) != 2:
                raise RowError(f"each turn of the history must be [prompt, answer], not {turn!r:.60}.")
            earlier += [
                {"role": "user", "content": as_text(turn[0])},
                {"role": "assistant", "content": as_text(turn[1])},
            ]
    start = int(bool(messages) and messages[0]["role"] == "system")
    messages[start:start] = earlier


def _add_system(system: str, messages: list[Message], replace: bool) -> None:
    if not messages or messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif replace:
        messages[0]["content"] = system
    elif system != messages[0]["content"]:
        messages[0]["content"] = f"{system}\n\n{messages[0]['content']}"


def _pair(layout: Layout, row: Row, prompt: list[Message]) -> Example:
    if "pair" in layout.parts:
        both = as_list(layout.parts["pair"].value(row), str(layout.parts["pair"]))
        if len(both) != 2:
            raise RowError(f"{layout.parts['pair']} must be [chosen, rejected], and it has {len(both)} items.")
        chosen, rejected = (_answer(layout, "pair", value) for value in both)
    else:
        chosen, rejected = (_answer(layout, role, layout.parts[role].value(row)) for role in ("chosen", "rejected"))
    if chosen[0]["role"] != "assistant":  # two whole chats, which repeat the prompt
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    if not prompt or chosen[0]["role"] != "assistant" or rejected[0]["role"] != "assistant":
        raise RowError("the two answers have no prompt in common. Name its column with prompt=, or repair the row.")
    for name, answer in (("chosen", chosen), ("rejected", rejected)):
        if _is_empty(answer[-1]):
            raise RowError(f"the {name} answer is empty. {_DROP_IT}")
    if chosen == rejected:
        raise RowError("the chosen and the rejected answer are the same. Leave the row out.")
    return {"messages": prompt, "chosen": chosen, "rejected": rejected}


def _ranking(layout: Layout, row: Row) -> Example:
    responses = [as_text(response) for response in as_list(layout.parts["responses"].value(row), "the responses")]
    ranking = as_list(layout.parts["ranking"].value(row), "the ranking")
    if len(responses) < 2 or any(map(is_blank, responses)):
        raise RowError("a ranking needs two or more responses, none of them empty. Repair or delete the row.")
    if any(type(place) is not int for place in ranking) or sorted(ranking) != list(range(len(responses))):
        raise RowError(
            f"the ranking {ranking!r:.60} must list each of the indices 0 to {len(responses) - 1} once, best first."
        )
    return {"responses": responses, "ranking": ranking}


def _label(layout: Layout, row: Row) -> bool:
    value = layout.parts["label"].value(row)
    verdict = {"1": True, "0": False}.get(str(value), as_truth(value))
    if verdict is None:
        raise RowError(f"{layout.parts['label']} must be true or false, not {value!r:.40}. {_DROP_IT}")
    return verdict
