import pytest

from tutelage import Data
from tutelage.errors import InputError

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]


def calls(**arguments):
    return [{"type": "function", "function": {"name": "weather", "arguments": arguments}}]


def answers(data):
    return [chat.messages[-1] for chat in data.conversations()]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_calls_are_trained_with_their_own_answers(suffix):
    one = {"predict": "", "finish_reason": "tool_calls", "predict_tool_calls": calls(city="Rome") + calls(days=2)}
    none = {"predict": "No.", "finish_reason": "stop", "predict_tool_calls": None}
    several = {
        "predict": ["Wait.", "Yes.", "", "", ""],
        "finish_reason": ["stop", "stop", "tool_calls", "stop", "length"],
        "predict_tool_calls": [calls(city="Oslo"), None, calls(), None, calls(city="Bern")],
    }
    empty = {"predict": "", "finish_reason": "stop", "predict_tool_calls": []}
    Data([{"prompt": "Rain?", "tools": TOOLS, **row} for row in (one, none, several, empty)]).save(f"rows.{suffix}")
    lessons = Data(f"rows.{suffix}").with_fields(response="predict")
    assert answers(lessons) == [
        {"role": "assistant", "content": "", "tool_calls": calls(city="Rome") + calls(days=2)},
        {"role": "assistant", "content": "No."},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls(city="Oslo")},
        {"role": "assistant", "content": "Yes."},
        {"role": "assistant", "content": "", "tool_calls": calls()},
    ]
    assert lessons.left_out == {"failed": 2, "cut_off": 1}
    assert all(chat.tools == TOOLS for chat in lessons.conversations())


def test_predicted_calls_replace_the_reference_only_when_asked():
    reference = {"role": "assistant", "content": "", "tool_calls": calls(city="Rome")}
    messages = [{"role": "user", "content": "Rain?"}, reference]
    data = Data([{"messages": messages, "predict": "", "predict_tool_calls": calls(city="Oslo")}])
    with pytest.raises(InputError, match="both an answer and"):
        answers(data)
    assert answers(data.with_fields(response="predict")) == [reference | {"tool_calls": calls(city="Oslo")}]
    assert answers(data.with_fields(prompt="messages")) == [reference]


def test_calls_that_do_not_match_the_answers_are_refused():
    row = {"prompt": "Rain?", "predict": ["a", "b"], "predict_tool_calls": [calls()]}
    with pytest.raises(InputError, match="one item for each answer"):
        Data([row]).with_fields(response="predict")
