import json
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tutelage import InputError
from tutelage.data import Data, write_rows
from tutelage.data.examples import read_complete
from tutelage.data.layout import work_out
from tutelage.data.values import RowError

CELLS = st.sampled_from([None, 0, 4, "", " ", "a", " a", "[1]", '[{"role": "user", "content": "a"}]', ["a"]])


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.fixed_dictionaries(dict.fromkeys(["instruction", "input", "output"], CELLS)))
def test_the_shortcut_for_plain_rows_changes_nothing(row):
    def outcome(layout):
        try:
            return read_complete(layout, row)
        except RowError as error:
            return str(error)

    layout = work_out(list(row), {}, None, [dict.fromkeys(row, "a")])
    assert layout.plain_columns and outcome(layout) == outcome(replace(layout, plain_columns=None))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


Q, A, BAD, SYSTEM = say("user", "q"), say("assistant", "a"), say("assistant", "bad"), say("system", "s")
PAIR = {"messages": [Q], "chosen": [A], "rejected": [BAD]}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds"}}

SHAPES = [
    ({"text": "t", "label": 1}, "pretrain", {"text": "t"}),
    ({"content": "t"}, "pretrain", {"text": "t"}),
    ({"prompt": "q"}, "prompts", {"messages": [Q]}),
    ({"messages": [Q]}, "prompts", {"messages": [Q]}),
    ({"prompt": "q", "completion": "a"}, "sft", {"messages": [Q, A]}),
    ({"Prompt": "q", "Response": "a", "context": ""}, "sft", {"messages": [Q, A]}),
    ({"question": "q", "answer": "a", "label": 3}, "sft", {"messages": [Q, A]}),
    ({"problem": "q", "solution": "a", "answer": "1"}, "sft", {"messages": [Q, A]}),
    ({"prompt": [SYSTEM, Q], "completion": [A]}, "sft", {"messages": [SYSTEM, Q, A]}),
    ({"prompt": "q", "messages": [Q, A]}, "sft", {"messages": [Q, A]}),
    ({"prompt": "q", "response": {"role": "x"}}, "sft", {"messages": [Q, say("assistant", '{"role": "x"}')]}),
    (
        {"instruction": "i", "input": "x", "output": "a", "system": "s", "history": [["q", "bad"]], "text": "all"},
        "sft",
        {"messages": [SYSTEM, Q, BAD, say("user", "i\n\nx"), A]},
    ),
    (
        {
            "messages": [
                say("developer", [{"type": "text", "text": "s"}]),
                Q,
                say("assistant", None, tool_calls=[{"id": "c", "function": {"name": "add", "arguments": '{"x": 1}'}}]),
                say("tool", 2, tool_call_id="c"),
                say("assistant", "bad", weight=0),
                Q,
                say("assistant", "a", reasoning_content="r", tool_calls=None),
            ],
            "tools": [TOOL],
        },
        "sft",
        {
            "messages": [
                SYSTEM,
                Q,
                say("assistant", "", tool_calls=[{"id": "c", **CALL}]),
                say("tool", "2", tool_call_id="c"),
                say("assistant", "bad", weight=0),
                Q,
                say("assistant", "a", reasoning_content="r"),
            ],
            "tools": [TOOL],
        },
    ),
    (
        {
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
                {"from": "observation", "value": "2"},
                {"from": "gpt", "value": "a"},
            ],
            "system": "s",
            "tools": json.dumps([TOOL["function"]]),
        },
        "sft",
        {"messages": [SYSTEM, Q, say("assistant", "", tool_calls=[CALL]), say("tool", "2"), A], "tools": [TOOL]},
    ),
    ({"prompt": "q", "chosen": "a", "rejected": "bad"}, "preference", PAIR),
    ({"chosen": [Q, A], "rejected": [Q, BAD]}, "preference", PAIR),
    ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, BAD], "messages": [Q, A]}, "preference", PAIR),
    ({"conversations": [Q], "chosen": {"from": "gpt", "value": "a"}, "rejected": BAD}, "preference", PAIR),
    ({"instruction": "q", "output": ["a", "bad"]}, "preference", PAIR),
    (
        {"prompt": "q", "responses": ["bad", "a"], "ranking": [1, 0]},
        "preference",
        {"messages": [Q], "responses": ["bad", "a"], "ranking": [1, 0]},
    ),
    ({"messages": [Q, A], "label": False}, "preference", {"messages": [Q, A], "label": False}),
    ({"instruction": "q", "output": "a", "kto_tag": "TRUE"}, "preference", {"messages": [Q, A], "label": True}),
]


@pytest.mark.parametrize(("row", "data_type", "normal"), SHAPES)
def test_shapes_and_their_normal_form(row, data_type, normal):
    data = Data([row])
    assert (data.data_type, list(data.understood()), data[0]) == (data_type, [normal], row)
    assert json.loads(json.dumps(data.describe()))["example"] == normal
    for name in ("normal.jsonl", "normal.csv"):
        write_rows(data.understood(), name)
        assert (Data(name).data_type, list(Data(name).understood())) == (data_type, [normal])


@pytest.mark.parametrize(
    ("row", "messages", "reference"),
    [
        ({"question": "q", "answer": 0}, [Q], "0"),
        ({"question": "q", "answer": ""}, [Q], None),
        ({"question": "q", "answer": "a", "predict": "p"}, [Q], "a"),
        ({"messages": [Q, BAD, Q, A]}, [Q, BAD, Q], "a"),
        ({"messages": [Q, BAD, Q]}, [Q, BAD, Q], None),
        ({"messages": [Q], "answer": "a"}, [Q], "a"),
        ({"prompt": "q", "chosen": "a", "rejected": "bad"}, [Q], "a"),
        ({"prompt": "q", "responses": ["bad", "a"], "ranking": [1, 0]}, [Q], "a"),
        ({"messages": [Q, BAD], "label": False}, [Q], None),
    ],
)
def test_prompts_withhold_the_final_answer(row, messages, reference):
    (talk,) = Data([row]).prompts()
    assert (talk.messages, talk.reference, talk.row) == (messages, reference, row)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"prompt": "q", "response": "a"}, {"prompt": "q", "response": " "}, r"the answer \('response'\) is empty"),
        ({"prompt": "q", "response": "a"}, {"prompt": "q", "response": float("nan")}, "is empty"),
        ({"prompt": "q", "response": "a"}, {"promt": "q", "response": "a"}, "the prompt .* is empty or missing"),
        ({"prompt": "q", "response": "a"}, {"prompt": "q", "response": ["a", "b"]}, "not one text"),
        ({"prompt": "q", "response": "a"}, {"prompt": "q", "response": "a", "input": "x"}, "never see .*'input'"),
        ({"prompt": "q", "response": "a"}, {"prompt": "q", "response": "a", "images": ["a.png"]}, "only text"),
        ({"messages": [Q, A]}, {"messages": [say("user", [{"type": "image_url"}]), A]}, "only text"),
        ({"messages": [Q, A]}, {"messages": [Q, say("asistant", "a")]}, "Did you mean 'assistant'"),
        ({"messages": [Q, A]}, {"messages": [Q, {"role": "assistant", "text": "a"}]}, "no 'content'"),
        ({"messages": [Q, A]}, {"messages": [Q, say("assistant", ""), Q, A]}, r"\(message 2\) is empty"),
        ({"messages": [Q, A]}, {"messages": [Q, A | {"weight": 0}]}, "no answer to train on"),
        ({"messages": [Q, A]}, {"messages": "hello"}, "must be JSON"),
        ({"messages": [Q, A]}, {"messages": [Q, A | {"tool_calls": [{"name": "f", "arguments": "{"}]}]}, "arguments"),
        (PAIR, PAIR | {"rejected": "a"}, "are the same"),
        (PAIR, PAIR | {"rejected": None}, "rejected answer is empty"),
        (SHAPES[-3][0], SHAPES[-3][0] | {"ranking": [1, 2]}, "indices 0 to 1"),
        ({"messages": [Q, A], "label": True}, {"messages": [Q, A], "label": "maybe"}, "true or false"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(good, bad, message):
    write_rows([good, bad], "rows.jsonl")
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        Data("rows.jsonl").describe()


@pytest.mark.parametrize(
    ("row", "message", "cure"),
    [
        ({"a": "q", "b": "a"}, "The columns are 'a', 'b'", {"prompt": "a", "response": "b"}),
        ({"prompt": "q", "summary": "a"}, "only prompts", {"response": "summary"}),
        ({"prompt": "q", "predict": "a"}, 'response="predict"', {"response": "predict"}),
        ({"text": "q", "label": "a"}, "plain text", {"prompt": "text", "response": "label"}),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, "preferences", {"response": "chosen"}),
        ({"prompt": "q", "chosen": [Q, A], "rejected": [Q, BAD]}, "preferences", {"response": "chosen"}),
        ({"question": "q", "context": "c", "answer": "a"}, "never see", {"prompt": "question"}),
        ({"question": "q", "prompt": "p", "answer": "a"}, "could be the prompt", {"prompt": "question"}),
        ({"question": "q", "answer": "a", "predict": "p"}, "response='answer'", {"response": "answer"}),
        ({"messages": [Q, A], "predict": "p"}, "prompt='messages'", {"prompt": "messages"}),
    ],
)
def test_training_refuses_to_guess_and_the_cure_works(row, message, cure):
    data = Data([row])
    with pytest.raises(InputError, match=message):
        list(data.conversations())
    assert [talk.messages for talk in data.with_fields(**cure).conversations()] == [[Q, A]]


def test_plain_text_has_no_prompts():
    with pytest.raises(InputError, match="prompt='text'"):
        Data([{"text": "t"}]).prompts()


def test_a_declared_type_is_followed_or_refused():
    assert Data([{"messages": [Q, A], "label": True}], "sft").data_type == "sft"
    assert Data([{"messages": [Q, A], "label": 1}], "preference").describe()["shape"] == "labelled"
    assert Data([{"instruction": "q", "output": "a", "text": "t"}], "pretrain").describe()["example"] == {"text": "t"}
    assert Data([{"prompt": "q", "response": ""}], "prompts").describe()["example"] == {"messages": [Q]}
    with pytest.raises(InputError, match="does not fit"):
        Data([{"text": "t"}], "preference").describe()
    with pytest.raises(InputError, match="not one of"):
        Data([{"text": "t"}], "dpo")


@pytest.mark.parametrize(
    ("path", "rows", "data_type", "shape"),
    [
        ("formats/alpaca_en_demo.json", 236, "sft", "instruction"),
        ("formats/glaive_toolcall_en_demo.json", 76, "sft", "chat"),
        ("formats/toy_chat_fine_tuning.jsonl", 5, "sft", "chat"),
        ("formats/dpo_en_demo.json", 41, "preference", "pair"),
        ("formats/kto_en_demo.json", 60, "preference", "labelled"),
        ("formats/c4_demo.jsonl", 75, "pretrain", "text"),
        ("formats/wiki_demo.txt", 5, "pretrain", "text"),
        ("preference/pairs.jsonl", 1840, "preference", "pair"),
        ("preference/rankings.jsonl", 50, "preference", "ranking"),
        ("gsm8k", 2000, "sft", "instruction"),
        ("math/MATH", 21, "sft", "instruction"),
        ("math/math500.jsonl", 500, "sft", "instruction"),
    ],
)
def test_real_files(test_data, path, rows, data_type, shape):
    data = Data(test_data / path)
    description = data.describe()
    assert (description["rows"], description["data_type"], description["shape"]) == (rows, data_type, shape)
    write_rows(data.understood(), "normal.parquet")
    assert list(Data("normal.parquet").understood()) == list(data.understood())


def test_real_csv_equals_its_json_lines(test_data):
    mapping = {"prompt": "Summarize:\n{dialogue}", "response": "summary"}
    table, lines = (Data(test_data / "dialogsum" / name, **mapping) for name in ("validation.csv", "dev.jsonl"))
    assert list(table.understood()) == list(lines.understood())
